#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "grammar/lexical.h"

/// The XML tool call syntax: `<function=name><parameter=key>value</parameter>...</function>`, with whitespace between
/// tags. A value is raw text, up to the first `</parameter>` that one of the other two tags follows. An unclosed value
/// ends at a line that is the start tag of an unused declared parameter, or at `</function>` at the end of the block.
namespace runnel::grammar {

namespace tags {
constexpr std::string_view function_start = "<function=";
constexpr std::string_view function_end = "</function>";
constexpr std::string_view parameter_start = "<parameter=";
constexpr std::string_view parameter_end = "</parameter>";
}  // namespace tags

/// A sole undeclared parameter with one of these names may hold all arguments as a JSON object.
constexpr std::array<std::string_view, 3> wrapper_keys = {"arguments", "parameters", "properties"};

/// Returns KEY if `line` is `<parameter=KEY>`, and an empty string otherwise.
constexpr std::string_view parse_parameter_tag(std::string_view line) {
    if (!line.starts_with(tags::parameter_start) || !line.ends_with('>')) return {};
    return line.substr(tags::parameter_start.size(), line.size() - tags::parameter_start.size() - 1);
}

constexpr bool may_become_parameter_tag(std::string_view line) {
    return line.starts_with(tags::parameter_start) || tags::parameter_start.starts_with(line);
}

constexpr bool is_tag_name_byte(char c) {
    return c != '<' && c != '>' && static_cast<unsigned char>(c) >= ' ';
}

constexpr bool is_tag_name(std::string_view name) {
    return !name.empty() && std::ranges::all_of(name, is_tag_name_byte);
}

/// Incrementally matches the sequences that terminate a parameter value, so that the matcher can exclude them from it.
class EndTagGuard {
public:
    /// Returns false if `byte` completes a terminator.
    bool push_byte(char byte) {
        std::string_view matched = terminators[terminator_index_].substr(0, matched_size_);
        if (matched.ends_with(tags::parameter_end) && is_space(byte)) return true;
        for (*this = {};; matched.remove_prefix(1)) {
            for (size_t i = 0; i < terminators.size(); ++i) {
                const std::string_view text = terminators[i];
                if (!text.starts_with(matched) || !text.substr(matched.size()).starts_with(byte)) continue;
                terminator_index_ = i;
                matched_size_ = matched.size() + 1;
                return matched_size_ < text.size();
            }
            if (matched.empty()) return true;
        }
    }

    /// Returns whether the match is far enough that even a token without '<' or '>' may lead to a terminator.
    bool is_near_match() const { return matched_size_ > tags::parameter_end.size() + (terminator_index_ == 0 ? 1 : 0); }

    bool follows_end_tag() const {
        return terminators[terminator_index_].substr(0, matched_size_).ends_with(tags::parameter_end);
    }

    bool operator==(const EndTagGuard&) const = default;

private:
    /// Whitespace between the tags is omitted. The parser would continue after the first terminator, but a model that
    /// writes it intends to end the value: if the schema rejects the next tag, that tag must not become value text.
    static constexpr std::array<std::string_view, 3> terminators = {
        "\n</parameter><", "</parameter><parameter=", "</parameter></function>"};
    uint8_t terminator_index_ = 0;  ///< the value ends with the first `matched_size_` bytes of this terminator
    uint8_t matched_size_ = 0;
};

}  // namespace runnel::grammar
