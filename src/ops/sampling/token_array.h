#pragma once

#include <array>
#include <vector>

#include "base/arithmetic.h"
#include "ops/cpu/kernels.h"

namespace runnel {

/// Returns the sampling kernels of the instruction set that cpu::select_kernels() selects at the first call.
inline const cpu::SamplingKernels& get_sampling_kernels() {
    static const cpu::SamplingKernels& kernels = cpu::select_kernels().sampling;
    return kernels;
}

/// Scratch for one value per token, aligned and padded to whole blocks for the sampling kernels.
template <class Value>
class TokenArray {
public:
    void reserve_tokens(size_t token_count) {
        const auto block_count = ceil_div<size_t>(token_count, cpu::sampling_block_size);
        if (block_count > blocks_.size()) blocks_.resize(block_count);
    }

    Value* data() { return reinterpret_cast<Value*>(blocks_.data()); }
    Value& operator[](int index) { return data()[index]; }

private:
    struct alignas(64) Block {
        std::array<Value, cpu::sampling_block_size> values;
    };

    std::vector<Block> blocks_;
};

}  // namespace runnel
