#include "tokenizer/pre_tokenizer.h"

#include <cstdint>
#include <new>
#include <string>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"
#include "base/utf8.h"

namespace runnel {
namespace {

template <typename T>
using PcrePointer = std::unique_ptr<T, void (*)(T*)>;

// The contents of three regex character classes, without the brackets.

/// Unicode's White_Space property. PCRE2's \s also matches U+180E, and \p{White_Space} requires version 10.40.
constexpr std::string_view whitespace_class = R"(\t-\r\x{85}\p{Z})";

/// Hugging Face tokenizers uses Unicode 16 and PCRE2 10.42 uses 14. The explicit ranges were added in 15 and 16.
constexpr std::string_view letter_class =
    R"(\p{L}\x{1C89}-\x{1C8A}\x{A7CB}-\x{A7CD}\x{A7DA}-\x{A7DC}\x{105C0}-\x{105F3}\x{10D4A}-\x{10D65})"
    R"(\x{10D6F}-\x{10D85}\x{10EC2}-\x{10EC4}\x{1123F}-\x{11240}\x{11380}-\x{11389}\x{1138B}\x{1138E})"
    R"(\x{11390}-\x{113B5}\x{113B7}\x{113D1}\x{113D3}\x{11BC0}-\x{11BE0}\x{11F02}\x{11F04}-\x{11F10})"
    R"(\x{11F12}-\x{11F33}\x{1342F}\x{13441}-\x{13446}\x{13460}-\x{143FA}\x{16100}-\x{1611D})"
    R"(\x{16D40}-\x{16D6C}\x{18CFF}\x{1B132}\x{1B155}\x{1DF25}-\x{1DF2A}\x{1E030}-\x{1E06D})"
    R"(\x{1E4D0}-\x{1E4EB}\x{1E5D0}-\x{1E5ED}\x{1E5F0}\x{2B739}\x{2EBF0}-\x{2EE5D}\x{31350}-\x{323AF})";
constexpr std::string_view digit_class =
    R"(\p{N}\x{10D40}-\x{10D49}\x{116D0}-\x{116E3}\x{11BF0}-\x{11BF9}\x{11F50}-\x{11F59}\x{16130}-\x{16139})"
    R"(\x{16D70}-\x{16D79}\x{1CCF0}-\x{1CCF9}\x{1D2C0}-\x{1D2D3}\x{1E4F0}-\x{1E4F9}\x{1E5F1}-\x{1E5FA})";

/// Each pattern matches at any position and needs no backtracking stack, because only single characters repeat. {0} is
/// whitespace_class, {1} is letter_class and {2} is digit_class.
std::string build_pattern(SplitRule rule) {
    const auto expand = [](std::string_view text) {
        return std::vformat(text, std::make_format_args(whitespace_class, letter_class, digit_class));
    };
    switch (rule) {
        case SplitRule::Gpt2:
            return expand(R"('(?:[sdmt]|ll|ve|re)| ?[{1}]+| ?[{2}]+| ?[^{0}{1}{2}]+|[{0}]+(?![^{0}])|[{0}]+)");
        case SplitRule::SmolLm:  // Hugging Face splits off digits first, so a digit acts as the end of the text
            return expand(R"('(?:[sdmt]|ll|ve|re)| ?[{1}]+|[{2}]| ?[^{0}{1}{2}]+|[{0}]+(?![^{0}{2}])|[{0}]+)");
        case SplitRule::Lfm2:
            break;
    }
    return expand(R"('(?i:[sdmt]|ll|ve|re)|[^\r\n{1}{2}]?[{1}]+|[{2}]{{1,3}}| ?[^{0}{1}{2}]+[\r\n]*|)"
                  R"([{0}]*[\r\n]|[{0}]+(?![^{0}])|[{0}]+)");
}

/// Returns `text` with each invalid UTF-8 byte replaced by '?', which preserves offsets.
std::string mask_invalid_bytes(std::string_view text) {
    std::string masked(text);
    for (size_t offset = 0; offset < text.size();) {
        const utf8::DecodedCharacter character = utf8::decode(text.substr(offset));
        if (!character.is_valid) masked.replace(offset, character.size, character.size, '?');
        offset += character.size;
    }
    return masked;
}

}  // namespace

struct PreTokenizer::Pattern {
    PcrePointer<pcre2_code> code{nullptr, pcre2_code_free};
    PcrePointer<pcre2_match_context> match_context{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

PreTokenizer::PreTokenizer(SplitRule rule) {
    auto pattern = std::make_unique<Pattern>();
    if (!pattern->match_context) throw std::bad_alloc();
    const std::string text = build_pattern(rule);
    int error = 0;
    PCRE2_SIZE error_offset = 0;
    pattern->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                                      PCRE2_UTF | PCRE2_ANCHORED, &error, &error_offset, nullptr));
    if (!pattern->code)
        throw_error("PCRE2 cannot compile the pre-tokenizer (error {}); it needs Unicode support", error);
    pcre2_jit_compile(pattern->code.get(), PCRE2_JIT_COMPLETE);       // on failure, PCRE2 uses its interpreter
    pcre2_set_match_limit(pattern->match_context.get(), UINT32_MAX);  // the default would limit whitespace runs
    pattern_ = std::move(pattern);
}

PreTokenizer::~PreTokenizer() = default;

void PreTokenizer::split(std::string_view text, const std::function<void(std::string_view)>& on_word) const {
    if (text.empty()) return;
    // Validates UTF-8 once here, because PCRE2 would validate the remaining text again for every word.
    const std::string masked = utf8::is_valid(text) ? std::string() : mask_invalid_bytes(text);
    const auto* subject = reinterpret_cast<PCRE2_SPTR>(masked.empty() ? text.data() : masked.data());

    const PcrePointer<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    if (!match) throw std::bad_alloc();
    const PCRE2_SIZE* match_offsets = pcre2_get_ovector_pointer(match.get());
    for (size_t offset = 0; offset < text.size(); offset = match_offsets[1]) {
        const int status = pcre2_match(pattern_->code.get(), subject, text.size(), offset, PCRE2_NO_UTF_CHECK,
                                       match.get(), pattern_->match_context.get());
        if (status < 0) throw_error("cannot split the text into words at byte {} (PCRE2 error {})", offset, status);
        on_word(text.substr(offset, match_offsets[1] - offset));
    }
}

}  // namespace runnel
