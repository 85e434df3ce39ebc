#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

/// libFuzzer's default byte mutator, which uses its dictionary and the comparisons that it has traced.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace runnel::fuzz {

/// Returns `text` with one value changed, added or removed, or nullopt if `text` is not JSON.
std::optional<std::string> mutate_json(std::string_view text, unsigned seed);

}  // namespace runnel::fuzz
