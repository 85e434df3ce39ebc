#pragma once

// Shared code of the model test drivers, which write float32 values to standard output.

#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "models/decoder.h"
#include "ops/cpu/cpu_backend.h"
#include "ops/gpu.h"
#include "ops/kv_pages.h"
#include "support/gpu_switch.h"

namespace runnel {

inline void write_floats(std::span<const float> values) {
    std::cout.write(reinterpret_cast<const char*>(values.data()), static_cast<std::streamsize>(values.size_bytes()));
}

inline std::vector<TokenId> read_tokens() {
    return {std::istream_iterator<TokenId>(std::cin), std::istream_iterator<TokenId>()};
}

/// One sequence's KV cache pages and convolution state.
class SequenceState {
public:
    SequenceState(Backend& backend, const CacheLayout& cache, size_t token_count)
        : pages_(backend.get_memory(), cache.kv, static_cast<int>(token_count)),
          conv_state_(cache.conv.allocate_state(backend.get_memory())) {}

    ForwardBatch make_batch(std::span<const TokenId> tokens, int position, int output_count) {
        ForwardBatch batch;
        batch.add_slice(tokens, {.position = position,
                                 .page_table = pages_.data(),
                                 .conv_state = conv_state_.data<float>(),
                                 .output_count = output_count});
        return batch;
    }

private:
    KvPages pages_;
    Buffer conv_state_;
};

/// Calls body(backend, arguments) and returns the exit code. Prints any exception to standard error.
template <typename Body>
int run_driver(int argc, char** argv, const Body& body) try {
    const std::unique_ptr<Backend> backend = should_test_gpu()
                                                 ? create_gpu_backend({.thread_count = 2, .is_batch_invariant = true})
                                                 : std::make_unique<CpuBackend>(2, cpu::select_kernels());
    body(*backend, std::vector<std::string>(argv + 1, argv + argc));
    return 0;
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}

}  // namespace runnel
