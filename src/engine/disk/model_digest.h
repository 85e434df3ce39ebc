#pragma once

#include <optional>

#include "engine/engine_options.h"
#include "formats/checkpoint.h"
#include "models/decoder.h"

namespace runnel {

/// Hashes the metadata and all weights of the networks and adapters, but not their paths. Reads every tensor.
Sha256 compute_files_digest(const Checkpoint& text, const std::optional<Checkpoint>& vision,
                            const std::optional<Checkpoint>& drafter, const ModelFiles& files, ThreadPool& pool);

/// Hashes everything except the cache keys that determines the bytes of a KV cache page. Runs a short forward pass.
Sha256 compute_model_digest(const Sha256& files_digest, Backend& backend, Decoder& decoder, const CacheLayout& layout,
                            const EngineOptions& options);

}  // namespace runnel
