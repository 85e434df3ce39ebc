#include "cli/calibration_text.h"

#include <algorithm>
#include <format>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/json_node.h"
#include "base/text.h"
#include "models/model_check.h"
#include "service/prompt.h"
#include "wire/openai/requests.h"

namespace runnel {
namespace {

constexpr size_t text_sequence_tokens = 512;
constexpr size_t chat_sequence_tokens = 2048;  // longer, to keep each response with its prompt
constexpr size_t max_corpus_bytes = size_t{256} << 20;
constexpr int64_t recommended_tokens = 16'384;

/// Calibration splits long documents and omits images; scoring needs each document unchanged.
enum class CorpusUse { Calibration, Scoring };

/// Tokenizes documents. For calibration, splits a long document into several sequences.
class SequenceBuilder {
public:
    SequenceBuilder(const Checkpoint& model, CorpusUse use)
        : model_(model), use_(use), tokenizer_(model.metadata), needs_bos_(check_model(model).needs_bos) {}

    void add_text(std::string_view text) {
        add_tokens(tokenizer_.encode_literal(text), text_sequence_tokens, tokenizer_.should_add_bos());
    }

    /// Renders the prompt fields of the chat completion `request` with the chat template.
    void add_chat(const Json& request) {
        if (!template_) template_ = load_chat_template(model_.metadata, tokenizer_);
        ChatRequest chat;
        openai::read_prompt_fields(JsonNode(&request, ""), true, chat);
        const auto has_images = [](const Message& message) { return !message.images.empty(); };
        if (use_ == CorpusUse::Scoring && std::ranges::any_of(chat.conversation.messages, has_images)) {
            throw_error("a chat with an image cannot be scored");
        }
        chat.conversation.add_generation_prompt = chat.conversation.prefill = false;
        chat.conversation.preserve_reasoning = true;
        const ChatPrompt prompt = template_->render(chat.conversation);
        add_tokens(tokenizer_.encode(prompt.text, prompt.literal_ranges), chat_sequence_tokens,
                   tokenizer_.get_bos() && (needs_bos_ || tokenizer_.should_add_bos()));
    }

    TokenSequences sequences;

private:
    void add_tokens(std::span<const TokenId> tokens, size_t max_length, bool add_bos) {
        if (add_bos && !tokens.empty() && tokens.front() == tokenizer_.get_bos()) tokens = tokens.subspan(1);
        if (use_ == CorpusUse::Scoring) max_length = tokens.size() + 1;
        while (!tokens.empty()) {
            std::vector<TokenId>& sequence = sequences.emplace_back(add_bos ? 1 : 0, tokenizer_.get_bos().value_or(0));
            const size_t count = std::min(max_length - sequence.size(), tokens.size());
            sequence.insert(sequence.end(), tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(count));
            tokens = tokens.subspan(count);
        }
    }

    const Checkpoint& model_;
    CorpusUse use_;
    Tokenizer tokenizer_;
    bool needs_bos_;
    std::optional<ChatTemplate> template_;
};

std::string_view get_first_line(std::string_view text) {
    return text.substr(0, text.find('\n'));
}

/// Throws Error for a multi-line JSON document, which would otherwise be used as raw calibration text.
void reject_json_document(const std::filesystem::path& path, std::string_view text) {
    text = trim(text);
    if (!(text.starts_with('[') || text.starts_with('{')) || !text.contains('\n') || !Json::accept(text)) return;
    throw_error("{} is one multi-line JSON value; expected one record per line (convert it with `jq -c '.[]'`)",
                path.string());
}

bool is_json_lines(const std::filesystem::path& path, std::string_view text) {
    const Json first = Json::parse(get_first_line(trim(text)), nullptr, false);
    return path.extension() == ".jsonl" || first.is_object() ||
           (first.is_array() && !first.empty() && first.front().is_object());
}

/// Adds each JSONL record to `builder`. Consecutive single messages form one chat, which ends before a system message,
/// or before a user message once the chat exceeds long_chat_bytes.
void add_json_lines(const std::filesystem::path& path, std::string_view text, SequenceBuilder& builder) {
    constexpr size_t long_chat_bytes = 4096;
    Json messages = Json::array();
    size_t chat_bytes = 0;
    int line_number = 0;
    int chat_start_line = 0;
    bool is_flushing = false;
    const auto flush_chat = [&] {
        is_flushing = true;
        if (!messages.empty()) builder.add_chat({{"messages", std::exchange(messages, Json::array())}});
        is_flushing = false;
        chat_bytes = 0;
    };
    try {
        for (std::string_view line; !text.empty(); text.remove_prefix(std::min(line.size() + 1, text.size()))) {
            line = get_first_line(text);
            ++line_number;
            if (trim(line).empty()) continue;
            Json value = parse_json(line, "the line");
            const JsonNode node(&value, "");
            if (const JsonNode role = node.find("role")) {
                if (role == "system" || (role == "user" && chat_bytes > long_chat_bytes)) flush_chat();
                if (messages.empty()) chat_start_line = line_number;
                messages.push_back(std::move(value));
                chat_bytes += line.size();
            } else if (node.is_array() || node.find("messages")) {
                builder.add_chat(node.is_array() ? Json{{"messages", value}} : value);
            } else if (node.find("text")) {
                builder.add_text(node["text"].as<std::string>());
            } else {
                throw_error("expected an object with a messages, role or text field, or an array of messages");
            }
        }
        flush_chat();
    } catch (const Error& error) {
        if (is_flushing)
            throw_error("{}, the chat that starts at line {}: {}", path.string(), chat_start_line, error.what());
        throw_error("{}, line {}: {}", path.string(), line_number, error.what());
    }
}

TokenSequences read_sequences(const std::filesystem::path& path, const Checkpoint& model, CorpusUse use) {
    const std::string text = read_text_file(path, max_corpus_bytes);
    reject_json_document(path, text);
    SequenceBuilder builder(model, use);
    if (is_json_lines(path, text)) {
        add_json_lines(path, text, builder);
    } else if (!trim(text).empty()) {
        builder.add_text(text);
    }
    return std::move(builder.sequences);
}

int64_t count_tokens(const TokenSequences& sequences) {
    int64_t count = 0;
    for (const auto& sequence : sequences) count += std::ssize(sequence);
    return count;
}

/// Selects evenly spaced sequences with at most `max_tokens` tokens in total.
TokenSequences subsample_sequences(TokenSequences sequences, int64_t max_tokens) {
    const int64_t total_tokens = count_tokens(sequences);
    TokenSequences selected;
    for (int64_t scanned_count = 0, selected_count = 0; auto& sequence : sequences) {
        scanned_count += std::ssize(sequence);
        if (selected_count * total_tokens >= scanned_count * max_tokens) continue;
        sequence.resize(std::min<int64_t>(std::ssize(sequence), max_tokens - selected_count));
        selected_count += std::ssize(sequence);
        selected.push_back(std::move(sequence));
    }
    return selected;
}

}  // namespace

TokenSequences read_calibration_text(const std::filesystem::path& path, const Checkpoint& model, int max_tokens,
                                     const LogSink& log) {
    TokenSequences all_sequences = read_sequences(path, model, CorpusUse::Calibration);
    const int64_t total_tokens = count_tokens(all_sequences);
    if (total_tokens < min_calibration_tokens) {
        throw_error("{} has {} tokens; calibration needs at least {}, and is best with {} or more", path.string(),
                    total_tokens, min_calibration_tokens, recommended_tokens);
    }
    TokenSequences sequences = subsample_sequences(std::move(all_sequences), max_tokens);
    const int64_t selected_count = count_tokens(sequences);
    log(std::format("calibrating on {} of the {} tokens in {}", selected_count, total_tokens, path.string()));
    if (selected_count < recommended_tokens)
        log(std::format("warning: calibration is less effective with fewer than {} tokens", recommended_tokens));
    return sequences;
}

std::vector<TokenId> read_corpus_tokens(const std::filesystem::path& path, const Checkpoint& model) {
    std::vector<TokenId> tokens;
    for (const auto& sequence : read_sequences(path, model, CorpusUse::Scoring)) tokens.append_range(sequence);
    return tokens;
}

}  // namespace runnel
