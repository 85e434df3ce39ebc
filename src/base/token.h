#pragma once

#include <cstddef>
#include <cstdint>

namespace runnel {

using TokenId = int32_t;

/// An ID outside every vocabulary, so its piece is empty.
constexpr TokenId no_token = -1;

/// The byte offsets [begin, end) in a string.
struct ByteRange {
    size_t begin = 0;
    size_t end = 0;

    bool operator==(const ByteRange&) const = default;
};

}  // namespace runnel
