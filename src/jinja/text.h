#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace runnel::jinja {

enum class Trust : char { trusted, untrusted };

/// A UTF-8 string that tracks, per byte, whether the byte came from untrusted input.
///
/// Copies and substrings share an append-only buffer. A Text that ends at the end of the buffer's contents appends in
/// place, so `s = s + piece` in a template loop takes linear time. Only appending leaves spare capacity, so a newly
/// constructed Text may be shared between threads.
class Text {
public:
    static constexpr size_t npos = std::string_view::npos;

    Text() = default;
    Text(const char* literal) : Text(std::string_view(literal)) {}
    explicit Text(std::string_view bytes, Trust trust = Trust::trusted);

    std::string_view view() const;
    size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    Text substr(size_t begin, size_t size = npos) const;

    void append(const Text& other);
    void write(std::string_view bytes, Trust trust = Trust::trusted);

    Trust get_trust(size_t index) const;
    std::vector<ByteRange> get_untrusted_ranges() const;

    /// Returns the offset of the first `needle` at or after byte `from`, or npos. Runs in linear time.
    size_t find(std::string_view needle, size_t from = 0) const;

    /// Returns the offset of the first `needle` at or after byte `from` that has no untrusted byte, or npos.
    size_t find_trusted(std::string_view needle, size_t from = 0) const;

private:
    struct Buffer;

    std::string_view get_trust_flags() const;
    void reserve_additional(size_t extra_bytes);

    std::shared_ptr<Buffer> buffer_;
    size_t begin_ = 0;
    size_t size_ = 0;
};

Text operator+(Text left, const Text& right);

}  // namespace runnel::jinja
