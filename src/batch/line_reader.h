#pragma once

#include <optional>
#include <string>

#include "base/file.h"

namespace runnel::batch {

/// Equals the server's limit on a request body.
constexpr size_t max_line_bytes = size_t{64} << 20;

struct Line {
    int64_t number = 0;  ///< 1-based, including blank lines
    int64_t index = 0;   ///< 1-based, excluding blank lines
    uint64_t start = 0;  ///< file offset after any byte order mark
    uint64_t end = 0;    ///< file offset after the line terminator, if any
    bool has_terminator = false;
    bool is_truncated = false;  ///< the line exceeds max_line_bytes
    std::string text;           ///< excludes byte order marks and surrounding whitespace
};

/// Reads a file line by line. Accepts LF, CRLF and CR as line terminators.
class LineReader {
public:
    /// `file` must outlive the reader.
    explicit LineReader(const InputFile& file) : file_(file) {}

    /// Returns the next non-blank line, or nullopt at the end of the file.
    std::optional<Line> read_next();

private:
    /// Returns the buffered bytes from position_, refilling the buffer if needed. Empty only at the end of the file.
    std::string_view peek_bytes();
    Line read_raw_line();

    const InputFile& file_;
    std::string buffer_;
    uint64_t buffer_offset_ = 0;
    uint64_t position_ = 0;
    int64_t line_number_ = 0;
    int64_t line_index_ = 0;
};

}  // namespace runnel::batch
