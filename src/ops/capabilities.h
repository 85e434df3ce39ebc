#pragma once

#include <limits>

namespace runnel {

/// The properties of a backend that the code above it may depend on. The defaults are the CPU's.
struct Capabilities {
    bool uses_host_memory = true;
    /// Operations return before they finish, and do not occupy the host's thread pool.
    bool is_asynchronous = false;
    /// Thousands of rows take less time than a user notices, so large inputs need no time slicing or token limit.
    bool has_fast_prefill = false;
    /// The largest batch size at which a row's result is bit-identical regardless of the other rows.
    int max_invariant_rows = std::numeric_limits<int>::max();
    int default_batch_tokens = 512;
    int default_max_sequences = 16;
    /// KV cache pages per allocation. With 1, every evicted page returns its memory.
    int pages_per_slab = 1;
};

}  // namespace runnel
