#pragma once

#include <cstdint>

namespace runnel {

/// Gauges, and counters since the engine started.
struct EngineStats {
    int running_count = 0;
    int waiting_count = 0;
    int tokens_per_page = 0;
    int pool_pages = 0;         ///< KV cache capacity for running sequences
    int used_pages = 0;         ///< referenced by running sequences
    int cached_pages = 0;       ///< evictable: kept only for reuse
    int allocated_pages = 0;    ///< any excess over used_pages + cached_pages is a leak
    int64_t prompt_tokens = 0;  ///< computed, not read from a cache
    int64_t cached_tokens = 0;
    int64_t generated_tokens = 0;
    int64_t decode_tokens = 0;  ///< generated_tokens without each sequence's first token, which prefill produces
    int64_t drafted_tokens = 0;
    int64_t accepted_tokens = 0;
    int64_t draft_count = 0;  ///< verified drafts; acceptance length = 1 + accepted_tokens / draft_count
    int64_t step_count = 0;
    int64_t preemption_count = 0;
    int64_t encoded_tile_count = 0;
    int64_t clamped_value_count = 0;  ///< KV cache values beyond the range of F16
    double prompt_seconds = 0;
    double generation_seconds = 0;
};

}  // namespace runnel
