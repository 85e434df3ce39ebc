#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "base/log.h"
#include "formats/block_types.h"
#include "formats/retrieval_keys.h"
#include "ops/capabilities.h"

namespace runnel {

constexpr float max_adapter_scale = 100;  ///< limit on the absolute value

struct AdapterConfig {
    std::filesystem::path path;  ///< a LoRA adapter: a GGUF file or a PEFT directory
    float scale = 1;             ///< the default for requests that specify no scales
};

struct ModelFiles {
    std::filesystem::path model;        ///< a GGUF file or a Hugging Face directory
    std::filesystem::path mmproj;       ///< optional; a vision model's directory includes it
    std::filesystem::path drafter;      ///< optional: a DSpark drafter or a draft model
    std::optional<BlockType> quantize;  ///< Q4_0 or Q8_0, applied at load to unquantized text model matrices
    bool load_vision = true;            ///< false skips the vision tower
    std::vector<AdapterConfig> adapters = {};
};

enum class DrafterKind { Dspark, Model };

struct SpeculationOptions {
    bool is_enabled = true;                   ///< false disables all speculative decoding
    std::optional<int> max_draft_tokens;      ///< per step; default: the drafter's block size, or 8
    int min_draft_tokens = 0;                 ///< a shorter draft is dropped
    float min_confidence = 0;                 ///< a draft ends before the first token with a lower confidence
    bool is_fixed = false;                    ///< always draft max_draft_tokens, ignoring measured costs
    std::optional<DrafterKind> drafter_kind;  ///< if set, loading fails for a drafter of another kind
};

/// Every policy falls back to the CPU if there is no usable GPU.
enum class GpuPolicy { Never, IfItFits, Always };

struct EngineOptions {
    int thread_count = 0;  ///< 0: the number of available physical cores
    /// The token limit of one sequence, and the KV cache size that running sequences share. 0: the model's limit.
    int context_length = 0;
    int max_sequences = 0;                          ///< running at once; 0: 16, or 64 on a GPU
    std::optional<int> ubatch_size;                 ///< token limit per step; see get_max_batch_tokens
    std::optional<int> batch_size;                  ///< caps ubatch_size and its default
    int max_queue_size = 1024;                      ///< limit on waiting requests
    int64_t max_cache_bytes = int64_t{8192} << 20;  ///< limit on the KV cache kept for reuse after requests finish
    std::filesystem::path cache_directory;          ///< the disk cache; empty disables it
    int max_disk_cache_mib = 8192;
    bool limit_evictable_pages = false;     ///< see PrefixCache::limit_evictable_pages
    BlockType key_type = BlockType::F16;    ///< mapped to the nearer of F16 and Q8_0
    BlockType value_type = BlockType::F16;  ///< mapped to the nearer of F16 and Q8_0
    GpuPolicy gpu = GpuPolicy::Never;
    bool gpu_batch_invariant = false;  ///< see GpuOptions
    std::optional<Pooling> pooling;    ///< overrides the model's pooling; ignored for a generator
    SpeculationOptions speculation;
    LogSink log = discard_log;  ///< used while loading; afterward see Engine::drain_log_messages

    int get_max_batch_tokens(int default_count = Capabilities().default_batch_tokens) const {
        const int token_count = ubatch_size.value_or(default_count);
        return std::max(std::min(token_count, batch_size.value_or(token_count)), 1);
    }
};

}  // namespace runnel
