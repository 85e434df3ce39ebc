#pragma once

#include <span>
#include <stop_token>
#include <variant>

#include "engine/engine.h"
#include "service/service_options.h"

// Embedding and reranking requests. The functions block, and throw Error for an invalid request before any result.
namespace runnel {

/// Text, which gets a BOS token and whose special tokens are parsed, or token IDs, which are used unchanged.
using TextInput = std::variant<std::string_view, std::vector<TokenId>>;

/// Returns the name of the input at `index`, for error messages.
using FieldNamer = std::function<std::string(size_t index)>;

struct EmbedRequest {
    std::vector<TextInput> texts;
    FieldNamer get_field_name;
    bool truncate = false;
    bool allows_token_embeddings = false;  ///< accepts unnormalized per-token output from a model without pooling
    int norm = euclidean_norm;
    std::optional<int> dimensions;           ///< truncates a pooled embedding before normalization
    std::optional<std::string_view> prompt;  ///< the prefix of each string, instead of the model's default prompt
};

struct RerankRequest {
    std::string_view query;
    std::vector<std::string_view> documents;
    FieldNamer get_field_name;  ///< takes a document index
    bool truncate = true;
    std::optional<int> max_document_tokens;  ///< excluding BOS and the document prefix
};

struct RankedDocument {
    size_t index = 0;
    float score = 0;  ///< MaxSim divided by the number of query vectors: a mean cosine similarity
};

struct Ranking {
    std::vector<RankedDocument> documents;  ///< by descending score; ties keep the request's order
    int64_t token_count = 0;
    size_t query_vector_count = 0;
};

int64_t embed_texts(Engine& engine, const EmbedRequest& request, const std::stop_token& stop,
                    const EmbeddingVisitor& visitor);

Ranking rank_documents(Engine& engine, const RerankRequest& request, const std::stop_token& stop);

}  // namespace runnel
