#include <format>

#include "base/error.h"
#include "base/os/streams.h"
#include "base/text.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/compat_flags.h"
#include "cli/terminal_chat.h"
#include "cli/user_input.h"
#include "frontend/service_flags.h"

namespace runnel {
namespace {

// Q8_0 takes under 400 MB at this size, and small models lose the most accuracy at 4 bits.
constexpr std::string_view default_model = "LiquidAI/LFM2.5-350M-GGUF:Q8_0";

void append_paragraph(std::string& text, const std::string& paragraph) {
    text += text.empty() || paragraph.empty() ? paragraph : "\n\n" + paragraph;
}

}  // namespace

int execute_run_command(const Arguments& arguments) {
    Flags flags("run", std::format("Respond to a prompt, or chat in the terminal. Piped text precedes the prompt.\n"
                                   "The default model is {}.",
                                   default_model));
    std::optional<std::string> prompt;
    std::optional<std::string> file_text;
    std::string system_prompt;
    Message message;
    const auto store_prompt = [&](const std::string& text) {
        if (prompt) throw_error("the prompt is specified twice");
        if (text.ends_with(".gguf") && std::filesystem::exists(text)) throw_error("{0} is a model; use -m {0}", text);
        prompt = text;
    };
    const auto store_file = [&](const std::string& path) {
        append_paragraph(file_text ? *file_text : file_text.emplace(), read_prompt_file(path));
    };
    const auto store_system_file = [&](const std::string& path) { system_prompt = read_prompt_file(path); };
    flags.add_callback("PROMPT", "user prompt; without it or piped input, starts an interactive chat", store_prompt);
    flags.add_callback("-p, --prompt TEXT", "", store_prompt);
    flags.add_callback("-f, --file FILE", "text file to prepend to the prompt, instead of piped input; may be repeated",
                       store_file);
    Flag& system_text =
        flags.add_option("-sys, --system, --system-prompt TEXT", system_prompt, "system prompt").reject_repeats();
    flags.add_callback("-sysf, --system-prompt-file FILE", "read the system prompt from FILE", store_system_file)
        .reject_repeats()
        .exclude_flag(system_text);
    flags.add_callback("--image FILE", "input image (JPEG, PNG, WebP, GIF or BMP); may be repeated",
                       [&](const std::string& path) { message.images.push_back(read_image_file(path)); });
    ServiceFlags service_flags(flags);
    service_flags.get_model_flags().set_default_repository(std::string(default_model));
    const CompatFlags compat_flags(flags);
    flags.parse(arguments);

    const bool is_piped = !file_text && !os::is_terminal(stdin);
    const bool is_interactive = !is_piped && !file_text && !prompt;
    message.text = is_piped ? read_piped_prompt() : file_text.value_or("");
    append_paragraph(message.text, prompt.value_or(""));
    if (!utf8::is_valid(message.text) || !utf8::is_valid(system_prompt))
        throw_error("the prompt or --system is not valid UTF-8");
    if (!is_interactive && trim(message.text).empty() && message.images.empty()) {
        throw_error("the prompt is empty; pass it as an argument or on standard input, or use a terminal to chat");
    }

    ServiceOptions options = service_flags.resolve_options();
    options.log_activity = false;
    compat_flags.log_notice();
    const Service service(options);
    service.get_info().require_generator();
    ChatSession session(service, system_prompt);
    if (is_interactive) {
        run_terminal_chat(session, std::move(message.images));
    } else if (session.send_message(std::move(message)) && (options.schema || !options.grammar.empty())) {
        throw_error("output truncated before {} was complete; raise -n or -c",
                    options.schema ? "the JSON" : "the grammar");
    }
    return 0;
}

}  // namespace runnel
