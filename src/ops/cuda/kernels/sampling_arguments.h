#pragma once

#include "ops/cuda/kernels/arguments.h"

namespace runnel::cuda {

/// The limits of the sampling kernel. A row that exceeds one is sampled on the host.
constexpr int max_device_top_k = 128;
constexpr int max_device_adjustments = 1024;  ///< each of biased tokens and tokens in the penalty window

/// A token in the penalty window, or a token with its logit bias.
struct TokenEntry {
    int32_t token;
    float bias;
};

/// The samplers of one row of logits, in the order in which they apply. The defaults disable them.
struct SampleRow {
    int32_t is_enabled = 0;
    int32_t first_entry = 0;  ///< in SampleArgs::entries: the biases, then the penalty window
    int32_t bias_count = 0;
    int32_t window_size = 0;
    int32_t has_device_token = 0;  ///< the window's last token is the row's previous result, not its entry
    float repeat_penalty = 1;
    float frequency_penalty = 0;
    float presence_penalty = 0;
    int32_t suppressed_count = 0;
    int32_t top_k = 0;
    float top_p = 1;
    float min_logit_gap = 0;  ///< log(min_p), or -infinity
    float temperature = 1;
    int32_t padding = 0;
    uint64_t noise_key = 0;
};

struct SampleArgs {
    float* logits;  ///< modified
    const SampleRow* rows;
    const TokenEntry* entries;
    const int32_t* suppressed_tokens;
    /// The token of each row, which is always a valid ID, and then for each row 1 if its logits are finite or else 0.
    int32_t* results;
    int row_count;
    int stride;
    int64_t vocab_size;
};

namespace kernel {

constexpr Kernel<SampleArgs> sample{"sample", 1024, 1};

}  // namespace kernel
}  // namespace runnel::cuda
