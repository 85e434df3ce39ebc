#include "models/retrieval_settings.h"

#include <algorithm>

#include "base/error.h"
#include "models/weight_loader.h"

namespace runnel {
namespace {

namespace keys = retrieval_keys;

// The sequence lengths that the models were trained on. Their configs all state 128000 positions instead.
constexpr int max_retriever_tokens = 512;
constexpr int max_encoder_tokens = 8192;

ColbertSettings read_colbert_settings(const Metadata& metadata) {
    ColbertSettings colbert;
    colbert.query_prefix = metadata.find<std::string>(keys::query_prefix).value_or(colbert.query_prefix);
    colbert.document_prefix = metadata.find<std::string>(keys::document_prefix).value_or(colbert.document_prefix);
    colbert.query_token_count =
        read_bounded_int(metadata, keys::query_tokens, 1, max_encoder_tokens, colbert.query_token_count);
    colbert.pads_queries = metadata.find<bool>(keys::pads_queries).value_or(colbert.pads_queries);
    colbert.padding_token = metadata.find<std::string>(keys::padding_token);
    colbert.attends_to_padding = metadata.find<bool>(keys::attends_to_padding).value_or(colbert.attends_to_padding);
    if (const auto words = metadata.find<std::vector<std::string_view>>(keys::skipped_words)) {
        colbert.skipped_words.assign(words->begin(), words->end());
    } else {
        constexpr std::string_view punctuation = R"(!"#$%&'()*+,-./:;<=>?@[\]^_`{|}~)";
        for (const char mark : punctuation) colbert.skipped_words.emplace_back(1, mark);
    }
    return colbert;
}

std::map<std::string, std::string> read_named_prompts(const Metadata& metadata) {
    using Strings = std::vector<std::string_view>;
    const Strings names = metadata.find<Strings>(keys::prompt_names).value_or(Strings());
    const Strings texts = metadata.find<Strings>(keys::prompts).value_or(Strings());
    if (texts.size() != names.size())
        throw_error("{} has {} entries; expected {}", keys::prompts, texts.size(), names.size());
    std::map<std::string, std::string> prompts;
    for (size_t i = 0; i < names.size(); ++i) prompts.emplace(names[i], texts[i]);
    return prompts;
}

}  // namespace

std::string_view describe_kind(TextModelKind kind) {
    constexpr std::string_view names[] = {"a text generator", "an embedding model", "a ColBERT model", "an encoder"};
    return names[static_cast<size_t>(kind)];
}

TextModelKind detect_text_model_kind(const WeightLoader& loader) {
    const Metadata& metadata = loader.get_metadata();
    using enum TextModelKind;
    if (loader.get_architecture() != "lfm2") return Generator;
    if (loader.find_value<int64_t>("pooling_type").value_or(0) > 0) return Embedder;
    if (!loader.has_tensor("dense_2.weight"))
        return loader.find_value<bool>("attention.causal").value_or(true) ? Generator : Encoder;
    if (metadata.contains(keys::query_prefix)) return Colbert;
    const auto tokens = metadata.find<std::vector<std::string_view>>("tokenizer.ggml.tokens");
    return tokens && std::ranges::count(*tokens, ColbertSettings().query_prefix) > 0 ? Colbert : Encoder;
}

RetrievalSettings read_retrieval_settings(const WeightLoader& loader) {
    const Metadata& metadata = loader.get_metadata();
    const int64_t version = metadata.find<int64_t>(keys::version).value_or(keys::current_version);
    if (version != keys::current_version)
        throw_error("{} is {}; expected {}", keys::version, version, keys::current_version);
    const auto pooling = static_cast<Pooling>(loader.read_int("pooling_type", 0, static_cast<int>(Pooling::Last), 0));
    const bool has_projection = loader.has_tensor("dense_2.weight");
    const int trained_length = pooling != Pooling::None || has_projection ? max_retriever_tokens : max_encoder_tokens;
    const int size =
        has_projection ? loader.get_dimension("dense_2.weight", 1) : loader.get_dimension("token_embd.weight", 0);
    return {.is_causal = loader.find_value<bool>("attention.causal").value_or(true),
            .pooling = pooling,
            .max_tokens = read_bounded_int(metadata, keys::max_tokens, 1, INT32_MAX, trained_length),
            .embedding_size = size,
            .default_dimensions = std::min(read_bounded_int(metadata, keys::dimensions, 1, INT32_MAX, size), size),
            .prompts = read_named_prompts(metadata),
            .default_prompt = metadata.find<std::string>(keys::default_prompt).value_or(""),
            .colbert = read_colbert_settings(metadata)};
}

}  // namespace runnel
