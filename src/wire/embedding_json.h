#pragma once

#include "wire/routes.h"

// Request parsing and serialization shared by the embedding routes.
namespace runnel {

/// Overrides `defaults` with the embedding fields of every wire format. `input` is a string, a list of token IDs, or a
/// list of either; the result points into `input`.
EmbedRequest read_embed_request(const Service& service, const JsonNode& request, const JsonNode& input,
                                const RetrievalOptions& defaults);

/// Throws Error for a field that requests left truncation, a token limit or no special tokens.
void reject_tokenization_fields(const JsonNode& request);

/// Returns a function that names item i "list[i]", or just "list" if `list` is not an array.
FieldNamer make_field_namer(const JsonNode& list);

/// Returns a JSON array with each number in the shortest form that round-trips to the same float.
std::string serialize_vector(std::span<const float> values);
/// Writes an array of arrays with `dimension` numbers each.
void write_vectors(JsonWriter& out, std::span<const float> vectors, size_t dimension);

/// Embeds the texts and writes an array, with each text's vector or the value from write_item. Returns the token count.
int64_t write_embeddings(const Service& service, const EmbedRequest& request, const ResponseWriter& writer,
                         JsonWriter& out, const EmbeddingVisitor& write_item = {});

}  // namespace runnel
