#include "service/retrieval.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/request_memory.h"

namespace runnel {
namespace {

struct TokenizeOptions {
    std::string_view prefix;
    size_t max_tokens = 0;
    bool truncate = false;
};

[[noreturn]] void throw_too_long(const std::string& name, size_t token_count, bool is_estimate, size_t max_tokens) {
    throw_error(R"({} has {}{} tokens, but the model's limit is {}; set "truncate": true or --truncate)", name,
                is_estimate ? "about " : "", token_count, max_tokens);
}

/// Tokenizes only as much text as can affect the result, so the work is proportional to options.max_tokens.
template <typename GetName>
TokenizedText tokenize_input(const Tokenizer& tokenizer, const TextInput& input, const TokenizeOptions& options,
                             const GetName& get_name) {
    constexpr size_t margin_tokens = 64;  // truncating text changes the tokens next to the cut
    constexpr size_t max_exact_bytes = size_t{1} << 20;
    const size_t max_bytes = (options.max_tokens + margin_tokens) * tokenizer.get_max_piece_bytes();
    std::vector<TokenId> encoded;
    const auto* tokens = std::get_if<std::vector<TokenId>>(&input);
    if (tokens == nullptr) {
        const auto text = std::get<std::string_view>(input);
        const auto head = text.substr(0, options.truncate ? max_bytes : std::max(max_bytes, max_exact_bytes));
        const MemoryScope memory_scope;
        charge_memory(head.size() * (1 + 2 * sizeof(TokenId)));
        encoded = tokenizer.encode(std::string(options.prefix).append(head));
        if (tokenizer.should_add_bos()) encoded.insert(encoded.begin(), tokenizer.get_bos().value_or(no_token));
        if (head.size() < text.size() && !options.truncate) {
            throw_too_long(get_name(), encoded.size() * text.size() / head.size(), true, options.max_tokens);
        }
        tokens = &encoded;
    }
    if (tokens->empty()) throw_error("{} has no tokens", get_name());
    if (tokens->size() > options.max_tokens && !options.truncate)
        throw_too_long(get_name(), tokens->size(), false, options.max_tokens);
    const auto truncated = std::span(*tokens).first(std::min(tokens->size(), options.max_tokens));
    charge_memory(2 * sizeof(TokenizedText) + truncated.size_bytes());
    return {{truncated.begin(), truncated.end()}};
}

template <typename Inputs>
void append_tokenized(const Tokenizer& tokenizer, const Inputs& inputs, const TokenizeOptions& options,
                      const FieldNamer& get_name, std::vector<TokenizedText>& texts) {
    for (size_t i = 0; i < inputs.size(); ++i) {
        texts.push_back(tokenize_input(tokenizer, inputs[i], options, [&] { return get_name(i); }));
    }
}

int64_t count_total_tokens(const std::vector<TokenizedText>& texts) {
    int64_t total = 0;
    for (const TokenizedText& text : texts) total += std::ssize(text.tokens);
    return total;
}

void normalize(std::span<float> vector, int norm) {
    if (norm == no_norm) return;
    double max_abs = 0;
    for (const float value : vector) max_abs = std::max<double>(max_abs, std::abs(value));
    if (max_abs == 0) return;
    double divisor = max_abs / 32760;
    if (norm != int16_norm) {
        double sum = 0;  // each term is at most 1, so the sum cannot overflow
        for (const float value : vector) {
            const double ratio = std::abs(value) / max_abs;
            sum += norm == euclidean_norm ? ratio * ratio : std::pow(ratio, norm);
        }
        divisor = max_abs * std::pow(sum, 1.0 / norm);
    }
    for (float& value : vector) value = static_cast<float>(value / divisor);
}

TokenizedText make_padded_query(const Engine& engine, const RerankRequest& request) {
    const ColbertSettings& colbert = engine.get_info().retrieval.colbert;
    const auto query_length = static_cast<size_t>(colbert.query_token_count);
    const Tokenizer& tokenizer = engine.get_tokenizer();
    const TokenizeOptions options{colbert.query_prefix, query_length, request.truncate};
    TokenizedText query = tokenize_input(tokenizer, request.query, options, [] { return std::string("query"); });
    if (!colbert.pads_queries) return query;
    const auto pad_token = colbert.padding_token ? tokenizer.find_token(*colbert.padding_token) : tokenizer.get_eos();
    if (!pad_token)
        throw_error("the model has no {} to pad queries with", colbert.padding_token.value_or("end-of-turn token"));
    if (!colbert.attends_to_padding) query.padding_token_count = static_cast<int>(query_length - query.tokens.size());
    query.tokens.resize(query_length, *pad_token);
    return query;
}

/// Returns the sorted IDs of the tokens that ColBERT scoring skips.
std::vector<TokenId> get_skipped_tokens(const Engine& engine) {
    std::vector<TokenId> tokens;
    for (const std::string& word : engine.get_info().retrieval.colbert.skipped_words) {
        if (const std::optional<TokenId> token = engine.get_tokenizer().find_token(word)) tokens.push_back(*token);
    }
    std::ranges::sort(tokens);
    return tokens;
}

/// Tracks each query vector's maximum cosine similarity with any vector of the current document.
class MaxSim {
public:
    MaxSim(std::span<float> query, size_t dimension)
        : cosines_(query.size() / dimension), max_cosines_(cosines_.size(), -1) {
        charge_memory(query.size_bytes());
        transposed_.resize(query.size());
        for (size_t q = 0; q < max_cosines_.size(); ++q) {
            normalize(query.subspan(q * dimension, dimension), euclidean_norm);
            for (size_t d = 0; d < dimension; ++d) transposed_[d * max_cosines_.size() + q] = query[q * dimension + d];
        }
    }

    void add_vector(std::span<float> vector) {
        normalize(vector, euclidean_norm);
        std::ranges::fill(cosines_, 0.0F);
        for (size_t d = 0; d < vector.size(); ++d) {
            const float value = vector[d];
            const float* const query = &transposed_[d * max_cosines_.size()];
            for (size_t q = 0; q < cosines_.size(); ++q) cosines_[q] += value * query[q];
        }
        for (size_t q = 0; q < max_cosines_.size(); ++q) max_cosines_[q] = std::max(max_cosines_[q], cosines_[q]);
    }

    /// Returns the mean of the maxima and resets them for the next document.
    float finish_document() {
        const double sum = std::accumulate(max_cosines_.begin(), max_cosines_.end(), 0.0);
        std::ranges::fill(max_cosines_, -1.0F);
        return static_cast<float>(sum / static_cast<double>(max_cosines_.size()));
    }

private:
    std::vector<float> transposed_;  ///< the query as [dimension][vector], so sums vectorize in a fixed order
    std::vector<float> cosines_;
    std::vector<float> max_cosines_;
};

}  // namespace

int64_t embed_texts(Engine& engine, const EmbedRequest& request, const std::stop_token& stop,
                    const EmbeddingVisitor& visitor) {
    const ModelInfo& info = engine.get_info();
    info.require_embeddings();
    const bool has_pooling = info.retrieval.pooling != Pooling::None;
    if (!has_pooling && !request.allows_token_embeddings) {
        info.throw_unsupported(
            "returns per-token embeddings and has no pooling; use /embedding, or start with --pooling");
    }
    const int max_dimensions = info.retrieval.embedding_size;
    const int dimensions = request.dimensions.value_or(max_dimensions);
    if (dimensions > max_dimensions) throw_error("dimensions must be at most {}, not {}", max_dimensions, dimensions);
    if (!has_pooling && dimensions != max_dimensions)
        info.throw_unsupported("returns per-token embeddings, to which dimensions does not apply");
    std::vector<TokenizedText> texts;
    const TokenizeOptions options{.prefix = request.prompt.value_or(info.retrieval.default_prompt),
                                  .max_tokens = static_cast<size_t>(info.context_length),
                                  .truncate = request.truncate};
    append_tokenized(engine.get_tokenizer(), request.texts, options, request.get_field_name, texts);
    engine.embed(texts, stop, [&](size_t index, std::span<float> embeddings) {
        if (has_pooling) {
            embeddings = embeddings.first(request.dimensions.value_or(info.retrieval.default_dimensions));
            normalize(embeddings, request.norm);
        }
        visitor(index, embeddings);
    });
    return count_total_tokens(texts);
}

Ranking rank_documents(Engine& engine, const RerankRequest& request, const std::stop_token& stop) {
    const ModelInfo& info = engine.get_info();
    info.require_reranker();
    const ColbertSettings& colbert = info.retrieval.colbert;
    const Tokenizer& tokenizer = engine.get_tokenizer();
    TokenizeOptions options{colbert.document_prefix, static_cast<size_t>(info.context_length), request.truncate};
    if (request.max_document_tokens) {
        const size_t prefix_tokens = tokenizer.encode(options.prefix).size() + (tokenizer.should_add_bos() ? 1 : 0);
        options = {options.prefix, std::min(options.max_tokens, prefix_tokens + *request.max_document_tokens), true};
    }
    std::vector<TokenizedText> texts{make_padded_query(engine, request)};
    append_tokenized(tokenizer, request.documents, options, request.get_field_name, texts);

    const size_t dimension = info.retrieval.embedding_size;
    const std::vector<TokenId> skipped = get_skipped_tokens(engine);
    std::optional<MaxSim> scorer;
    Ranking ranking{.token_count = count_total_tokens(texts), .query_vector_count = texts.front().tokens.size()};
    charge_memory(2 * request.documents.size() * sizeof(RankedDocument));  // includes the sort buffer
    ranking.documents.reserve(request.documents.size());
    engine.embed(texts, stop, [&](size_t index, std::span<float> embeddings) {
        if (!scorer) return static_cast<void>(scorer.emplace(embeddings, dimension));
        const std::vector<TokenId>& tokens = texts[index].tokens;
        for (size_t i = 0; i < tokens.size(); ++i) {
            if (!std::ranges::binary_search(skipped, tokens[i]))
                scorer->add_vector(embeddings.subspan(i * dimension, dimension));
        }
        ranking.documents.push_back({index - 1, scorer->finish_document()});
    });
    std::ranges::stable_sort(ranking.documents, std::greater(), &RankedDocument::score);
    return ranking;
}

}  // namespace runnel
