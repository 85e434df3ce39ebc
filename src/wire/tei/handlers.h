#pragma once

#include "wire/routes.h"

/// Handlers for Hugging Face's Text Embeddings Inference (TEI) API.
namespace runnel::tei {

Handler handle_embed, handle_rerank;

/// Returns {"error": "text", "error_type"}.
std::string serialize_failure(const Failure& failure);

}  // namespace runnel::tei
