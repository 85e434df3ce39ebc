#include "jinja/strings.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/text.h"
#include "base/utf8.h"
#include "jinja/budget.h"

namespace runnel::jinja {
namespace {

/// Returns the first or last character of `text`, which must not be empty.
std::string_view get_edge_character(std::string_view text, Side side) {
    if (side == Side::left) return text.substr(0, utf8::decode(text).size);
    size_t begin = text.size() - 1;
    while (begin > 0 && utf8::is_continuation(text[begin])) --begin;
    return text.substr(begin);
}

/// Returns the size in bytes of the longest prefix or suffix of `text` whose characters satisfy `matches`.
template <typename Predicate>
size_t count_matching_bytes(std::string_view text, Side side, const Predicate& matches) {
    size_t size = 0;
    while (size < text.size()) {
        Budget::charge_steps(1);
        const auto character = get_edge_character(text.substr(side == Side::left ? size : 0, text.size() - size), side);
        if (!matches(character)) break;
        size += character.size();
    }
    return size;
}

bool is_space_character(std::string_view character) {
    return is_space(utf8::decode(character).code_point);
}

void append_piece(Items& pieces, Text piece) {
    check_item_count(pieces.size() + 1);
    pieces.emplace_back(std::move(piece));
}

/// Returns the byte range of the separator nearest to `side`; `begin` is npos if there is none.
ByteRange find_separator(const Text& text, const Value& separator, Side side) {
    if (separator.is_none()) {
        const size_t word_size =
            count_matching_bytes(text.view(), side, [](std::string_view c) { return !is_space_character(c); });
        const size_t offset = side == Side::left ? word_size : text.size() - word_size;
        return {word_size == text.size() ? Text::npos : offset, offset};
    }
    const std::string_view needle = separator.get_text().view();
    if (needle.empty()) throw_error("the separator is empty");
    const size_t offset = side == Side::left ? text.find(needle) : find_last(text.view(), needle);
    return {offset, offset + needle.size()};
}

bool write_case(char32_t code_point, bool is_uppercase, std::string& out) {
    if (is_uppercase && code_point == U'ß') {
        out = "SS";
    } else if (!is_uppercase && code_point == U'İ') {
        out = "i\u0307";
    } else {
        utf8::append(out, is_uppercase ? os::to_upper_case(code_point) : os::to_lower_case(code_point));
    }
    return true;
}

}  // namespace

bool is_space(char32_t code_point) {
    if (code_point < 0x80)
        return (code_point >= 0x09 && code_point <= 0x0D) || (code_point >= 0x1C && code_point <= 0x20);
    return (code_point >= 0x2000 && code_point <= 0x200A) || code_point == 0x85 ||
           std::u32string_view(U"\u00A0\u1680\u2028\u2029\u202F\u205F\u3000").contains(code_point);
}

bool is_letter(char32_t code_point) {
    return os::has_character_class(code_point, os::CharacterClass::Letter);
}

bool is_digit(char32_t code_point) {
    return code_point >= '0' && code_point <= '9';
}

bool is_lower(char32_t code_point) {
    return os::has_character_class(code_point, os::CharacterClass::Lower);
}

bool is_upper(char32_t code_point) {
    return os::has_character_class(code_point, os::CharacterClass::Upper);
}

bool is_printable(char32_t code_point) {
    if (code_point < 0x80) return code_point >= 0x20 && code_point < 0x7F;
    // The C library treats format and private-use characters as printable; Python does not.
    constexpr char32_t unprintable_ranges[][2] = {{0xAD, 0xAD},     {0x600, 0x605},     {0x61C, 0x61C},
                                                  {0x180E, 0x180E}, {0x200B, 0x200F},   {0x202A, 0x202E},
                                                  {0x2060, 0x206F}, {0xE000, 0xF8FF},   {0xFEFF, 0xFEFF},
                                                  {0xFFF9, 0xFFFB}, {0xE0000, 0xE007F}, {0xF0000, 0x10FFFF}};
    for (const auto& [first, last] : unprintable_ranges) {
        if (code_point >= first && code_point <= last) return false;
    }
    return !is_space(code_point) && os::has_character_class(code_point, os::CharacterClass::Printable);
}

size_t count_characters(std::string_view text) {
    Budget::charge_scan(4 * text.size());
    return text.size() - std::count_if(text.begin(), text.end(), utf8::is_continuation);
}

size_t find_byte_offset(std::string_view text, size_t index) {
    size_t offset = 0;
    for (size_t character_count = 0; offset < text.size(); ++offset) {
        if (!utf8::is_continuation(text[offset]) && character_count++ == index) break;
    }
    Budget::charge_scan(4 * offset);
    return offset;
}

Items split_characters(const Text& text) {
    Items characters;
    for (size_t offset = 0; offset < text.size(); offset += characters.back().get_text().size()) {
        append_piece(characters, text.substr(offset, utf8::decode(text.view().substr(offset)).size));
    }
    Budget::charge_steps(characters.size());
    return characters;
}

Text transform_characters(const Text& text, const std::function<bool(char32_t, std::string&)>& transform) {
    Budget::charge_steps(text.size() / 4);
    const std::string_view bytes = text.view();
    Text out;
    std::string replacement;
    size_t copied_end = 0;
    for (size_t offset = 0; offset < bytes.size();) {
        const utf8::DecodedCharacter character = utf8::decode(bytes.substr(offset));
        replacement.clear();
        if (transform(character.code_point, replacement) && replacement != bytes.substr(offset, character.size)) {
            out.append(text.substr(copied_end, offset - copied_end));
            out.write(replacement, text.get_trust(offset));
            copied_end = offset + character.size;
        }
        offset += character.size;
    }
    return out + text.substr(copied_end);
}

Text strip(const Text& text, Side side, const Value& characters) {
    if (side == Side::both) return strip(strip(text, Side::left, characters), Side::right, characters);
    const auto should_strip = [&characters](std::string_view character) {
        return characters.is_none() ? is_space_character(character)
                                    : characters.get_text().find(character) != Text::npos;
    };
    const size_t byte_count = count_matching_bytes(text.view(), side, should_strip);
    return side == Side::left ? text.substr(byte_count) : text.substr(0, text.size() - byte_count);
}

Items split(const Text& text, const Value& separator, int64_t max_splits, Side side) {
    Items pieces;
    Text rest = text;
    for (;;) {
        if (separator.is_none()) {
            rest = strip(rest, side);
            if (rest.empty()) break;
        }
        const ByteRange match = find_separator(rest, separator, side);
        if (match.begin == Text::npos || std::cmp_equal(pieces.size(), max_splits)) {
            append_piece(pieces, rest);
            break;
        }
        const Text before = rest.substr(0, match.begin), after = rest.substr(match.end);
        append_piece(pieces, side == Side::left ? before : after);
        rest = side == Side::left ? after : before;
    }
    if (side == Side::right) std::ranges::reverse(pieces);
    return pieces;
}

Items split_lines(const Text& text, bool keep_ends) {
    constexpr std::u32string_view line_ends = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
    Budget::charge_steps(text.size() / 4);
    const std::string_view bytes = text.view();
    Items lines;
    size_t begin = 0;
    for (size_t offset = 0; offset < bytes.size();) {
        const utf8::DecodedCharacter character = utf8::decode(bytes.substr(offset));
        const size_t next_offset = offset + (bytes.substr(offset, 2) == "\r\n" ? 2 : character.size);
        if (line_ends.contains(character.code_point)) {
            append_piece(lines, text.substr(begin, (keep_ends ? next_offset : offset) - begin));
            begin = next_offset;
        }
        offset = next_offset;
    }
    if (begin < bytes.size()) append_piece(lines, text.substr(begin));
    return lines;
}

size_t find_last(std::string_view text, std::string_view needle) {
    if (needle.empty()) return text.size();
    for (size_t end = text.size(); end >= needle.size();) {
        const size_t offset = text.rfind(needle[0], end - needle.size());
        Budget::charge_scan(4 * (end - (offset == Text::npos ? 0 : offset)));
        if (offset == Text::npos || text.substr(offset, needle.size()) == needle) return offset;
        end = offset + needle.size() - 1;
    }
    return Text::npos;
}

Text replace(const Text& text, const Text& needle, const Text& replacement, int64_t max_count) {
    Text out;
    size_t copied_end = 0;
    for (size_t offset = text.find(needle.view()); offset != Text::npos && max_count != 0;) {
        if (max_count > 0) --max_count;
        out.append(text.substr(copied_end, offset - copied_end));
        out.append(replacement);
        copied_end = offset + needle.size();
        // An empty `needle` matches at every character boundary.
        const size_t skip =
            needle.empty() ? std::max<size_t>(1, find_byte_offset(text.view().substr(offset), 1)) : needle.size();
        offset = text.find(needle.view(), offset + skip);
    }
    return out + text.substr(copied_end);
}

Text repeat(const Text& text, int64_t count) {
    if (count <= 0) return {};
    const Text half = repeat(text, count / 2);
    return count % 2 == 0 ? half + half : half + half + text;
}

Text pad(const Text& text, int64_t width, Side side, const Text& fill) {
    if (count_characters(fill.view()) != 1) throw_error("the fill must be one character");
    const auto size = static_cast<int64_t>(count_characters(text.view()));
    if (width <= size) return text;
    const int64_t padding = width - size;
    const int64_t left = side == Side::both ? padding / 2 + (padding & width & 1) : side == Side::left ? padding : 0;
    return repeat(fill, left) + text + repeat(fill, padding - left);
}

Text to_upper(const Text& text) {
    return transform_characters(text, [](char32_t c, std::string& out) { return write_case(c, true, out); });
}

Text to_lower(const Text& text) {
    return transform_characters(text, [](char32_t c, std::string& out) { return write_case(c, false, out); });
}

Text capitalize(const Text& text) {
    return to_title(text, [](char32_t /*code_point*/) { return false; });
}

Text to_title(const Text& text, bool (*is_word_separator)(char32_t)) {
    bool is_word_start = true;
    return transform_characters(text, [&](char32_t code_point, std::string& out) {
        return write_case(code_point, std::exchange(is_word_start, is_word_separator(code_point)), out);
    });
}

Text escape_html(const Text& text) {
    return transform_characters(text, [](char32_t code_point, std::string& out) {
        constexpr const char* entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
        const size_t index = std::u32string_view(U"&<>'\"").find(code_point);
        if (index != Text::npos) out = entities[index];
        return index != Text::npos;
    });
}

}  // namespace runnel::jinja
