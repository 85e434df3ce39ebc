#include "batch/line_reader.h"

#include <algorithm>

#include "base/text.h"

namespace runnel::batch {

std::optional<Line> LineReader::read_next() {
    constexpr std::string_view bom = "\xEF\xBB\xBF";  // concatenated files can have one on any line
    while (position_ < file_.size()) {
        Line line = read_raw_line();
        std::string_view text = line.text;
        for (; text.starts_with(bom); text.remove_prefix(bom.size())) line.start += bom.size();
        text = trim(text);
        if (text.empty() && !line.is_truncated) continue;
        if (text.size() < line.text.size()) line.text = std::string(text);
        line.index = ++line_index_;
        return line;
    }
    return std::nullopt;
}

std::string_view LineReader::peek_bytes() {
    constexpr uint64_t buffer_bytes = 64 << 10;
    if (position_ == buffer_offset_ + buffer_.size()) {
        buffer_offset_ = position_;
        buffer_.resize(std::min(buffer_bytes, file_.size() - position_));
        file_.read(position_, std::as_writable_bytes(std::span(buffer_)));
    }
    return std::string_view(buffer_).substr(position_ - buffer_offset_);
}

Line LineReader::read_raw_line() {
    Line line{.number = ++line_number_, .start = position_};
    while (!line.has_terminator && position_ < file_.size()) {
        const std::string_view bytes = peek_bytes();
        const std::string_view before_lf = bytes.substr(0, bytes.find('\n'));
        const std::string_view part = before_lf.substr(0, before_lf.find('\r'));
        const size_t available_bytes = max_line_bytes - line.text.size();
        line.text += part.substr(0, available_bytes);
        line.is_truncated |= part.size() > available_bytes;
        line.has_terminator = part.size() < bytes.size();
        position_ += part.size();
    }
    if (peek_bytes().starts_with('\r')) ++position_;
    if (peek_bytes().starts_with('\n')) ++position_;
    line.end = position_;
    return line;
}

}  // namespace runnel::batch
