#pragma once

#include "wire/routes.h"

/// Reranking. Requests for llama-server, Jina and Cohere are indistinguishable, so the response has the fields of all.
namespace runnel::rerank {

/// Forwards a request that has `texts` instead of `documents` to the TEI handler.
Handler handle_rerank;

/// `documents` is an array of strings or of objects with a `text` field. The result points into the request.
RerankRequest read_request(const Service& service, const JsonNode& request, const JsonNode& documents);
/// Reranks the documents and applies the request's `top_n` and `raw_scores`.
Ranking rank_top_n(const Service& service, const RerankRequest& rerank_request, const JsonNode& request,
                   const ResponseWriter& writer);

}  // namespace runnel::rerank
