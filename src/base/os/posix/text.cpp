#include "base/os/text.h"

#include <clocale>
#include <cstring>
#include <cwctype>

#if defined(__APPLE__)
#include <xlocale.h>
#endif

namespace runnel::os {
namespace {

/// Returns the C.UTF-8 locale, or the ASCII-only C locale if C.UTF-8 is not installed.
locale_t get_unicode_locale() {
    static const locale_t locale = [] {
        const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
        return utf8 ? utf8 : newlocale(LC_CTYPE_MASK, "C", nullptr);
    }();
    return locale;
}

}  // namespace

bool has_character_class(char32_t code, CharacterClass character_class) {
    switch (character_class) {
        case CharacterClass::Letter:
            return iswalpha_l(code, get_unicode_locale()) != 0;
        case CharacterClass::Lower:
            return iswlower_l(code, get_unicode_locale()) != 0;
        case CharacterClass::Upper:
            return iswupper_l(code, get_unicode_locale()) != 0;
        default:
            return iswprint_l(code, get_unicode_locale()) != 0;
    }
}

char32_t to_upper_case(char32_t code) {
    return towupper_l(code, get_unicode_locale());
}

char32_t to_lower_case(char32_t code) {
    return towlower_l(code, get_unicode_locale());
}

size_t format_local_time(std::span<char> out, const std::string& pattern, std::time_t time) {
    static const locale_t c_locale = newlocale(LC_TIME_MASK, "C", nullptr);
    std::tm local_time{};
    localtime_r(&time, &local_time);
    return strftime_l(out.data(), out.size(), pattern.c_str(), &local_time, c_locale);
}

size_t find_bytes(std::string_view text, std::string_view needle) {
    const void* const found = memmem(text.data(), text.size(), needle.data(), needle.size());
    return found != nullptr ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

}  // namespace runnel::os
