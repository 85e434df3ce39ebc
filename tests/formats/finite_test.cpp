#include "formats/finite.h"

#include <algorithm>
#include <cmath>
#include <random>

#include <gtest/gtest.h>

#include "base/error.h"

namespace runnel {
namespace {

/// Uses blocks of random bytes, of which about one in thirty has a non-finite scale.
TEST(FiniteCheck, RejectsExactlyTheBlocksWithNonFiniteValues) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run must have the same blocks
    for (const char* name : {"F32",     "F16",   "BF16",   "Q4_0",   "Q4_1",  "Q5_0",  "Q5_1",    "Q8_0",   "Q2_K",
                             "Q3_K",    "Q4_K",  "Q5_K",   "Q6_K",   "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S",
                             "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4", "TQ1_0", "TQ2_0",   "Q1_0",   "Q2_0"}) {
        const BlockType type = *find_block_type(name);
        std::vector<std::byte> block(get_block_info(type).block_bytes);
        int rejected_count = 0;
        for (int trial = 0; trial < 2000; ++trial) {
            for (std::byte& byte : block) byte = static_cast<std::byte>(random());
            const Tensor tensor = make_memory_tensor("t", type, {get_block_info(type).block_size}, block);
            bool is_rejected = false;
            try {
                add_finite_check(tensor).to_floats();
            } catch (const Error&) {
                is_rejected = true;
                ++rejected_count;
            }
            ASSERT_NE(is_rejected, std::ranges::all_of(tensor.to_floats(), [](float x) { return std::isfinite(x); }))
                << name;
        }
        EXPECT_GT(rejected_count, 0) << name;
    }
}

}  // namespace
}  // namespace runnel
