#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/retrieval_keys.h"

namespace runnel {

/// The output of a text model: tokens, one pooled embedding, ColBERT (MaxSim) embeddings, or per-token hidden states.
enum class TextModelKind : uint8_t { Generator, Embedder, Colbert, Encoder };

/// Returns a description with an article, such as "an embedding model".
std::string_view describe_kind(TextModelKind kind);

/// The defaults match Liquid AI's models, because GGUF files from llama.cpp store none of these settings.
struct ColbertSettings {
    std::string query_prefix = "[Q] ";
    std::string document_prefix = "[D] ";
    int query_token_count = 32;
    bool pads_queries = true;                  ///< pads to query_token_count
    std::optional<std::string> padding_token;  ///< defaults to the end-of-turn token
    bool attends_to_padding = false;
    std::vector<std::string> skipped_words;  ///< document tokens whose embeddings are excluded from scoring
};

struct RetrievalSettings {
    bool is_causal = true;
    Pooling pooling = Pooling::None;
    int max_tokens = 0;  ///< maximum input length in training, including BOS
    int embedding_size = 0;
    int default_dimensions = 0;                  ///< of a pooled vector; at most embedding_size
    std::map<std::string, std::string> prompts;  ///< prefixes by name
    std::string default_prompt;
    ColbertSettings colbert;
};

class WeightLoader;

/// Returns Generator for every architecture except `lfm2`.
TextModelKind detect_text_model_kind(const WeightLoader& loader);
/// Requires a model whose kind is not Generator.
RetrievalSettings read_retrieval_settings(const WeightLoader& loader);

}  // namespace runnel
