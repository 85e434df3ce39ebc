#include "base/os/text.h"

#include <clocale>
#include <cstdint>
#include <cstdlib>

#include <boost/algorithm/searching/knuth_morris_pratt.hpp>

#include "base/os/windows/api.h"
#include "base/utf8.h"

namespace runnel::os {
namespace {

char32_t change_case(char32_t code, DWORD case_flag) {
    std::string bytes;
    utf8::append(bytes, code);
    const std::wstring units = to_utf16(bytes);
    const int size = static_cast<int>(units.size());
    std::wstring changed = units;
    LCMapStringEx(LOCALE_NAME_INVARIANT, case_flag | LCMAP_LINGUISTIC_CASING, units.data(), size, changed.data(), size,
                  nullptr, nullptr, 0);
    return utf8::decode(to_utf8(changed)).code_point;
}

/// Translates glibc's unpadded %-d to %#d, and escapes unknown conversions, which would terminate the process.
std::string translate_time_pattern(std::string pattern) {
    constexpr std::string_view conversions = "aAbBcCdDeFgGhHIjmMnprRStTuUVwWxXyYzZ%";
    for (size_t offset = pattern.find('%'); offset != std::string::npos; offset = pattern.find('%', offset + 2)) {
        const bool is_unpadded = pattern[offset + 1] == '-';
        if (!conversions.contains(pattern[offset + (is_unpadded ? 2 : 1)])) {
            pattern.insert(offset, "%");
        } else if (is_unpadded) {
            pattern[++offset] = '#';
        }
    }
    return pattern;
}

}  // namespace

std::wstring to_utf16(std::string_view text) {
    std::wstring units(text.size(), L'\0');
    units.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), text.size(), units.data(), units.size()));
    return units;
}

std::string to_utf8(std::wstring_view text) {
    std::string bytes(3 * text.size(), '\0');
    bytes.resize(
        WideCharToMultiByte(CP_UTF8, 0, text.data(), text.size(), bytes.data(), bytes.size(), nullptr, nullptr));
    return bytes;
}

std::string format_last_error() {
    const DWORD code = GetLastError();
    std::wstring text(512, L'\0');
    text.resize(FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS, nullptr, code, 0,
                               text.data(), text.size(), nullptr));
    text.erase(text.find_last_not_of(L". \r\n") + 1);
    return text.empty() ? "error " + std::to_string(code) : to_utf8(text);
}

/// Windows classifies only code points up to U+FFFF. Higher ones, mostly emoji, are treated as printable.
bool has_character_class(char32_t code, CharacterClass character_class) {
    if (code > 0xFFFF) return character_class == CharacterClass::Printable;
    const auto unit = static_cast<wchar_t>(code);
    WORD classes = 0;
    GetStringTypeW(CT_CTYPE1, &unit, 1, &classes);
    switch (character_class) {
        case CharacterClass::Letter:
            return (classes & C1_ALPHA) != 0;
        case CharacterClass::Lower:
            return (classes & C1_LOWER) != 0;
        case CharacterClass::Upper:
            return (classes & C1_UPPER) != 0;
        default:
            return classes != 0 && (classes & C1_CNTRL) == 0;
    }
}

char32_t to_upper_case(char32_t code) {
    return change_case(code, LCMAP_UPPERCASE);
}

char32_t to_lower_case(char32_t code) {
    return change_case(code, LCMAP_LOWERCASE);
}

size_t format_local_time(std::span<char> out, const std::string& pattern, std::time_t time) {
    static const _locale_t c_locale = _create_locale(LC_ALL, "C");
    std::tm local_time{};
    localtime_s(&local_time, &time);
    return _strftime_l(out.data(), out.size(), translate_time_pattern(pattern).c_str(), &local_time, c_locale);
}

size_t find_bytes(std::string_view text, std::string_view needle) {
    const auto found = boost::algorithm::knuth_morris_pratt_search(text, needle).first;
    return found != text.end() ? found - text.begin() : std::string_view::npos;
}

}  // namespace runnel::os
