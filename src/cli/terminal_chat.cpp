#include "cli/terminal_chat.h"

#include <algorithm>
#include <cctype>
#include <csignal>
#include <format>
#include <mutex>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/memory_budget.h"
#include "base/os/os.h"
#include "base/os/streams.h"
#include "base/text.h"
#include "cli/line_editor.h"
#include "cli/user_input.h"
#include "frontend/console.h"
#include "server/signal_watcher.h"

namespace runnel {
namespace {

constexpr std::string_view block_delimiter = R"(""")";

constexpr std::string_view chat_help =
    "/image FILE   attach an image to the next message\n"
    "/clear        clear the chat history\n"
    "/exit         exit the chat\n"
    "\"\"\"           begin and end a multi-line message, or one that starts with /\n";

/// Converts each SIGINT into a stop request for the current generation.
class InterruptHandler {
public:
    std::stop_token make_stop_token() {
        const std::scoped_lock lock(mutex_);
        source_ = {};
        return source_.get_token();
    }

private:
    std::mutex mutex_;
    std::stop_source source_;
    SignalWatcher watcher_{{SIGINT}, [this] {
                               const std::scoped_lock lock(mutex_);
                               source_.request_stop();
                           }};
};

struct ChatInput {
    std::string text;         ///< empty after Ctrl-C
    bool is_literal = false;  ///< quoted or pasted, so never parsed as a command
};

/// Reads one line, one paste or one triple-quoted block. Returns nullopt at the end of the input.
std::optional<ChatInput> read_chat_input(LineEditor& editor) {
    std::string buffer;
    for (std::string line;;) {
        const LineEditor::ReadStatus status = editor.read_line(buffer.empty() ? "> " : ". ", line);
        if (status == LineEditor::ReadStatus::EndOfInput) return std::nullopt;
        if (status == LineEditor::ReadStatus::Interrupted) return ChatInput();
        if (buffer.empty() && trim(line).contains('\n')) return ChatInput{std::string(trim_end(line)), true};
        buffer += line + "\n";
        std::string_view text = trim(buffer);
        if (!text.starts_with(block_delimiter)) return ChatInput{std::string(text)};
        text.remove_prefix(block_delimiter.size());
        if (text.ends_with(block_delimiter))
            return ChatInput{std::string(trim(text.substr(0, text.size() - block_delimiter.size()))), true};
    }
}

/// Returns the first word if it is "/" followed by letters or "?", else "". A message may thus start with /etc/hosts.
std::string_view parse_slash_command(const ChatInput& input) {
    const std::string_view word = std::string_view(input.text).substr(0, input.text.find_first_of(" \t"));
    if (input.is_literal || !word.starts_with('/')) return "";
    const auto is_letter = [](unsigned char c) { return std::isalpha(c) != 0 || c == '?'; };
    return std::ranges::all_of(word.substr(1), is_letter) ? word : "";
}

/// Removes the shell quoting that terminals add to a drag-and-dropped path. A backslash before a letter or digit is
/// kept as a Windows path separator.
std::filesystem::path unquote_path(std::string_view text) {
    if (std::error_code ignored_error; std::filesystem::exists(text, ignored_error)) return text;
    std::string path;
    char quote = 0;
    for (size_t i = 0; i < text.size(); ++i) {
        const char c = text[i];
        const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
        if (quote == 0 && c == '\\' && (next == ' ' || std::ispunct(next) != 0)) {
            path += text[++i];
        } else if (quote == 0 ? c == '\'' || c == '"' : c == quote) {
            quote = quote == 0 ? c : '\0';
        } else {
            path += c;
        }
    }
    return path.starts_with("~/") ? os::get_home_directory() / path.substr(2) : std::filesystem::path(path);
}

}  // namespace

void run_terminal_chat(ChatSession& session, std::vector<ImageInput> images) {
    InterruptHandler interrupts;
    LineEditor editor;
    log_line(std::format("Ctrl-C stops generation, {} exits, and /help lists the commands.", LineEditor::eof_keys));
    while (const std::optional<ChatInput> input = read_chat_input(editor)) {
        if (input->text.empty()) continue;
        const std::string_view command = parse_slash_command(*input);
        if (command == "/exit" || command == "/quit") return;
        try {
            if (command.empty()) {
                session.send_message({.text = input->text, .images = std::exchange(images, {})},
                                     interrupts.make_stop_token());
                log_line("");
            } else if (command == "/clear") {
                session.clear_history();
                images.clear();
            } else if (command == "/image") {
                const std::string_view file = trim(std::string_view(input->text).substr(command.size()));
                if (file.empty()) throw_error("/image needs a file");
                images.push_back(read_image_file(unquote_path(file)));
            } else {
                if (command != "/help" && command != "/?")
                    log_line(std::format("error: unknown command {}; the commands are:", command));
                os::write_text(stderr, chat_help);
            }
        } catch (const MemoryBudgetExceeded& error) {
            log_line(std::format("error: {}; use /clear to clear the chat history", error.what()));
        } catch (const Error& error) {
            log_line(std::format("error: {}", error.what()));
        }
    }
}

}  // namespace runnel
