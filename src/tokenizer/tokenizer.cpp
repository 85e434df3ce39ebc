#include "tokenizer/tokenizer.h"

#include <algorithm>

#include "base/error.h"
#include "formats/metadata.h"
#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/vocabulary.h"

namespace runnel {
namespace {

using StringList = std::vector<std::string_view>;

SplitRule read_split_rule(const Metadata& metadata) {
    const auto model = metadata.get<std::string>("tokenizer.ggml.model");
    if (model != "gpt2") throw_error("tokenizer.ggml.model: expected 'gpt2' (byte-level BPE), got '{}'", model);

    const auto name = metadata.find<std::string>("tokenizer.ggml.pre").value_or("default");
    if (name == "gpt-2") return SplitRule::Gpt2;
    if (name == "smollm") return SplitRule::SmolLm;
    // Converters that do not recognize LFM2's vocabularies write another name, or none.
    const bool is_lfm2 = metadata.find<std::string>("general.architecture").value_or("").starts_with("lfm2");
    if (is_lfm2 || name == "lfm2" || name == "llama-bpe" || name == "llama3") return SplitRule::Lfm2;
    throw_error("tokenizer.ggml.pre: expected 'lfm2', 'llama-bpe', 'smollm' or 'gpt-2', got '{}'", name);
}

std::optional<TokenId> read_token_id(const Metadata& metadata, std::string_view key, const Vocabulary& vocabulary) {
    const auto id = metadata.find<int64_t>(key);
    if (!id || *id == -1 || *id == UINT32_MAX) return std::nullopt;  // both values mean "no token"
    if (*id < 0 || *id >= vocabulary.size())
        throw_error("{}: expected an id below {}, got {}", key, vocabulary.size(), *id);
    return static_cast<TokenId>(*id);
}

}  // namespace

struct Tokenizer::Tables {
    Tables(const Metadata& metadata, SplitRule rule)
        : vocabulary(metadata.get<StringList>("tokenizer.ggml.tokens"),
                     metadata.find<std::vector<int64_t>>("tokenizer.ggml.token_type").value_or(std::vector<int64_t>())),
          added_tokens(vocabulary),
          pre_tokenizer(rule),
          bpe(vocabulary, metadata.get<StringList>("tokenizer.ggml.merges"),
              metadata.find<bool>("tokenizer.ggml.ignore_merges").value_or(rule == SplitRule::Lfm2)) {}

    Vocabulary vocabulary;
    AddedTokens added_tokens;
    PreTokenizer pre_tokenizer;
    Bpe bpe;
};

// If ignore_merges or add_bos_token is missing, the default is that of llama.cpp, which such files target.
Tokenizer::Tokenizer(const Metadata& metadata) {
    const SplitRule rule = read_split_rule(metadata);
    tables_ = std::make_shared<Tables>(metadata, rule);
    const Vocabulary& vocabulary = tables_->vocabulary;
    bos_ = read_token_id(metadata, "tokenizer.ggml.bos_token_id", vocabulary);
    eos_ = read_token_id(metadata, "tokenizer.ggml.eos_token_id", vocabulary);
    should_add_bos_ = bos_ && metadata.find<bool>("tokenizer.ggml.add_bos_token").value_or(rule == SplitRule::Lfm2);
    for (TokenId token = 0; token < vocabulary.size(); ++token)
        max_piece_bytes_ = std::max(max_piece_bytes_, vocabulary.get_piece(token).size());

    const auto add_eog_token = [&](std::optional<TokenId> token) {
        if (token && !is_eog(*token)) eog_tokens_.push_back(*token);
    };
    add_eog_token(eos_);
    add_eog_token(read_token_id(metadata, "tokenizer.ggml.eot_token_id", vocabulary));
    for (const char* text : {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"})
        add_eog_token(find_token(text));
}

int Tokenizer::size() const {
    return tables_->vocabulary.size();
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, std::span<const ByteRange> literal_ranges) const {
    std::vector<TokenId> tokens;
    Bpe::Scratch scratch;
    const std::function encode_word = [&](std::string_view word) { tables_->bpe.encode(word, scratch, tokens); };

    size_t encoded_end = 0;
    for (size_t offset = 0; offset < text.size();) {
        while (!literal_ranges.empty() && literal_ranges.front().end <= std::max(offset, literal_ranges.front().begin))
            literal_ranges = literal_ranges.subspan(1);
        const size_t next_literal =
            literal_ranges.empty() ? text.size() : std::max(offset, literal_ranges.front().begin);
        const auto added_token = tables_->added_tokens.match_longest_prefix(text.substr(offset), next_literal - offset);
        if (!added_token) {
            ++offset;
            continue;
        }
        tables_->pre_tokenizer.split(text.substr(encoded_end, offset - encoded_end), encode_word);
        tokens.push_back(*added_token);
        encoded_end = offset += get_piece(*added_token).size();
    }
    tables_->pre_tokenizer.split(text.substr(encoded_end), encode_word);
    return tokens;
}

std::vector<TokenId> Tokenizer::encode_literal(std::string_view text) const {
    const ByteRange full_range{0, text.size()};
    return encode(text, {&full_range, 1});
}

std::string_view Tokenizer::get_piece(TokenId token) const {
    return is_unused(token) ? std::string_view() : tables_->vocabulary.get_piece(token);
}

std::string Tokenizer::decode(std::span<const TokenId> tokens) const {
    std::string text;
    for (const TokenId token : tokens) text += get_piece(token);
    return text;
}

std::optional<TokenId> Tokenizer::find_token(std::string_view text) const {
    const auto token = tables_->added_tokens.match_longest_prefix(text, text.size());
    return token && tables_->vocabulary.get_piece(*token) == text ? token : tables_->vocabulary.find_normal_token(text);
}

bool Tokenizer::is_control(TokenId token) const {
    return tables_->vocabulary.get_kind(token) == TokenKind::Control;
}

bool Tokenizer::is_unused(TokenId token) const {
    return tables_->vocabulary.get_kind(token) == TokenKind::Unused;
}

void Tokenizer::add_bos(std::vector<TokenId>& tokens) const {
    if (should_add_bos() && (tokens.empty() || tokens.front() != get_bos())) tokens.insert(tokens.begin(), *get_bos());
}

}  // namespace runnel
