#include "jinja/text.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/text.h"
#include "jinja/budget.h"

namespace runnel::jinja {

/// Stores `capacity` bytes of text, followed by one Trust flag per byte.
struct Text::Buffer {
    explicit Buffer(size_t size)
        : reservation(sizeof(Buffer) + 2 * size),
          storage(std::make_unique_for_overwrite<char[]>(2 * size)),
          capacity(size) {}

    char* get_bytes() const { return storage.get(); }
    char* get_trust_flags() const { return storage.get() + capacity; }

    Reservation reservation;
    std::unique_ptr<char[]> storage;
    size_t capacity;
    size_t used_bytes = 0;
};

Text::Text(std::string_view bytes, Trust trust) {
    write(bytes, trust);
}

std::string_view Text::view() const {
    return buffer_ ? std::string_view(buffer_->get_bytes() + begin_, size_) : "";
}

std::string_view Text::get_trust_flags() const {
    return buffer_ ? std::string_view(buffer_->get_trust_flags() + begin_, size_) : "";
}

Text Text::substr(size_t begin, size_t size) const {
    if (begin >= size_ || size == 0) return {};
    Text substring = *this;
    substring.begin_ += begin;
    substring.size_ = std::min(size, size_ - begin);
    return substring;
}

void Text::reserve_additional(size_t extra_bytes) {
    const size_t required_bytes = size_ + extra_bytes;
    if (required_bytes > max_text_bytes)
        throw_error("a string or the output would be longer than {} MiB", max_text_bytes >> 20);
    Budget::charge_scan(extra_bytes);
    if (buffer_ && begin_ + size_ == buffer_->used_bytes && begin_ + required_bytes <= buffer_->capacity) return;

    Budget::charge_scan(2 * size_);
    auto new_buffer = std::make_shared<Buffer>(empty() ? required_bytes : std::min(2 * required_bytes, max_text_bytes));
    view().copy(new_buffer->get_bytes(), size_);
    get_trust_flags().copy(new_buffer->get_trust_flags(), size_);
    new_buffer->used_bytes = size_;
    buffer_ = std::move(new_buffer);
    begin_ = 0;
}

void Text::write(std::string_view bytes, Trust trust) {
    if (bytes.empty()) return;
    const std::shared_ptr<Buffer> keep_alive = buffer_;  // `bytes` may point into the old buffer
    reserve_additional(bytes.size());
    bytes.copy(buffer_->get_bytes() + buffer_->used_bytes, bytes.size());
    std::fill_n(buffer_->get_trust_flags() + buffer_->used_bytes, bytes.size(), static_cast<char>(trust));
    buffer_->used_bytes += bytes.size();
    size_ += bytes.size();
}

void Text::append(const Text& other) {
    if (empty()) {
        *this = other;
        return;
    }
    const size_t byte_count = other.size_;
    if (byte_count == 0) return;
    write(other.view());
    other.get_trust_flags().copy(buffer_->get_trust_flags() + buffer_->used_bytes - byte_count, byte_count);
}

Trust Text::get_trust(size_t index) const {
    return static_cast<Trust>(get_trust_flags()[index]);
}

std::vector<ByteRange> Text::get_untrusted_ranges() const {
    std::vector<ByteRange> ranges;
    const std::string_view flags = get_trust_flags();
    for (size_t end = 0;;) {
        const size_t begin = flags.find(static_cast<char>(Trust::untrusted), end);
        if (begin == npos) return ranges;
        end = std::min(flags.find(static_cast<char>(Trust::trusted), begin), size_);
        ranges.push_back({begin, end});
    }
}

size_t Text::find(std::string_view needle, size_t from) const {
    if (from > size_ || needle.size() > size_ - from) return npos;
    if (needle.empty()) return from;
    const size_t skipped = os::find_bytes(view().substr(from), needle);
    Budget::charge_scan(4 * (needle.size() + std::min(skipped, size_ - from)));
    return skipped == npos ? npos : from + skipped;
}

size_t Text::find_trusted(std::string_view needle, size_t from) const {
    for (size_t offset = find(needle, from); offset != npos; offset = find(needle, offset + 1)) {
        if (!get_trust_flags().substr(offset, needle.size()).contains(static_cast<char>(Trust::untrusted)))
            return offset;
    }
    return npos;
}

Text operator+(Text left, const Text& right) {
    left.append(right);
    return left;
}

}  // namespace runnel::jinja
