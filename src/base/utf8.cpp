#include "base/utf8.h"

#include <algorithm>

namespace runnel::utf8 {
namespace {

/// Returns the byte length of the sequence that starts with `lead`, or 0 if `lead` is not a valid lead byte.
size_t get_sequence_size(unsigned char lead) {
    if (lead < 0x80) return 1;
    if (lead < 0xC2 || lead > 0xF4) return 0;
    return lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

}  // namespace

DecodedCharacter decode(std::string_view text) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const size_t size = get_sequence_size(lead);
    if (size == 1) return {lead, 1, true};
    if (size == 0) return {replacement_character, 1, false};
    // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
    unsigned min_byte = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned max_byte = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    char32_t code_point = lead & (0x7FU >> size);
    for (size_t i = 1; i < size; ++i, min_byte = 0x80, max_byte = 0xBF) {
        const unsigned byte = i < text.size() ? static_cast<unsigned char>(text[i]) : 0;
        if (byte < min_byte || byte > max_byte) return {replacement_character, i, false};
        code_point = code_point << 6 | (byte & 0x3F);
    }
    return {code_point, size, true};
}

void append(std::string& text, char32_t code_point) {
    if (code_point < 0x80) {
        text += static_cast<char>(code_point);
        return;
    }
    const int trail_count = code_point < 0x800 ? 1 : code_point < 0x10000 ? 2 : 3;
    text += static_cast<char>((0xFF80U >> trail_count) | (code_point >> (6 * trail_count)));
    for (int i = trail_count - 1; i >= 0; --i) text += static_cast<char>(0x80 | ((code_point >> (6 * i)) & 0x3F));
}

bool is_valid(std::string_view text) {
    while (!text.empty()) {
        const DecodedCharacter decoded = decode(text);
        if (!decoded.is_valid) return false;
        text.remove_prefix(decoded.size);
    }
    return true;
}

size_t get_complete_size(std::string_view text) {
    for (size_t tail_size = 1; tail_size <= std::min<size_t>(3, text.size()); ++tail_size) {
        const std::string_view tail = text.substr(text.size() - tail_size);
        if (get_sequence_size(tail[0]) > tail_size && decode(tail).size == tail_size) return text.size() - tail_size;
    }
    return text.size();
}

std::string_view truncate(std::string_view text, size_t max_character_count) {
    size_t size = 0;
    for (size_t i = 0; i < max_character_count && size < text.size(); ++i) size += decode(text.substr(size)).size;
    return text.substr(0, size);
}

std::string sanitize(std::string_view text) {
    std::string sanitized;
    sanitized.reserve(text.size());
    while (!text.empty()) {
        const DecodedCharacter decoded = decode(text);
        append(sanitized, decoded.code_point);
        text.remove_prefix(decoded.size);
    }
    return sanitized;
}

}  // namespace runnel::utf8
