#include "grammar/matcher.h"

#include <algorithm>

#include "grammar/parse_state.h"

namespace runnel::grammar {
namespace {

/// Returns the quoted or raw string at the top of `state`, or null.
const Matcher::ParseState::String* find_string(const Matcher::ParseState& state) {
    const auto* raw = std::get_if<Matcher::ParseState::RawString>(&state.top);
    return raw ? &raw->string : std::get_if<Matcher::ParseState::String>(&state.top);
}

std::optional<StringPrefix> find_open_string(const Matcher::ParseState& state) {
    const auto is_open = [](const auto& text) {
        return text.lexer.is_at_character_boundary() && !text.guard.is_near_match();
    };
    if (const auto* string = find_string(state); string && is_open(*string)) return string->value;
    const auto* quoted = std::get_if<Matcher::ParseState::QuotedKey>(&state.top);
    return quoted && is_open(*quoted) ? quoted->key.get_suffix_matcher() : std::nullopt;
}

}  // namespace

Matcher::Matcher() = default;
Matcher::Matcher(const Matcher&) = default;
Matcher::Matcher(Matcher&&) noexcept = default;
Matcher& Matcher::operator=(const Matcher&) = default;
Matcher& Matcher::operator=(Matcher&&) noexcept = default;
Matcher::~Matcher() = default;

void Matcher::add_value(const SchemaNode& node, SyntaxOptions syntax) {
    states_.push_back({Container{.expect = Container::Expect::Value, .value = &node}, nullptr, syntax});
}

void Matcher::add_pythonic_calls(const ObjectRule& tools, SyntaxOptions syntax) {
    states_.push_back({Container{.expect = Container::Expect::Value, .object = &tools}, nullptr, syntax});
}

void Matcher::add_xml_call(const ObjectRule& tools, bool lenient) {
    const SyntaxOptions syntax{.lenient = lenient, .xml = true};
    states_.push_back({Container{.kind = Container::Kind::Function, .object = &tools}, nullptr, syntax});
}

bool Matcher::consume_byte(char byte, Matcher& next) const {
    next.states_.clear();
    ParseStateTransition transition(byte, next.states_);
    for (const ParseState& state : states_) transition.advance(state);
    return !next.states_.empty();
}

bool Matcher::is_complete() const {
    return std::ranges::any_of(states_, [](const ParseState& state) {
        const auto* number = std::get_if<NumberPrefix>(&state.top);
        if (number) return !state.parent->parent && number->is_complete(state.syntax);
        return !state.parent && std::get<Container>(state.top).expect == Container::Expect::Separator;
    });
}

bool Matcher::awaits_block_end() const {
    return std::ranges::any_of(states_, [](const ParseState& state) {
        const auto* container = std::get_if<Container>(&state.top);
        return container && container->kind == Container::Kind::BlockEnd;
    });
}

size_t Matcher::count_states() const {
    return states_.size();
}

void Matcher::clear() {
    states_.clear();
}

bool Matcher::is_in_string() const {
    return std::ranges::any_of(states_, [](const ParseState& state) {
        return find_string(state) || std::holds_alternative<ParseState::QuotedKey>(state.top);
    });
}

bool Matcher::expects_newline() const {
    return std::ranges::any_of(states_, [](const ParseState& state) {
        const auto* raw = std::get_if<ParseState::RawString>(&state.top);
        if (raw) return !raw->string.value.can_accept({0, max_code_point});
        const auto* container = std::get_if<Container>(&state.top);
        return container && container->is_xml() && container->expect != Container::Expect::Assignment &&
               !container->has_newline && container->space_count == 0;
    });
}

bool Matcher::accepts_any_name() const {
    return std::ranges::any_of(states_, [](const ParseState& state) {
        const auto* key = std::get_if<KeyPrefix>(&state.top);
        if (key) return key->additional && !key->additional->names && key->partial.empty();
        const auto* container = std::get_if<Container>(&state.top);
        return container && container->expects_unquoted_key() && container->accepts_any_key();
    });
}

bool Matcher::operator==(const Matcher& other) const = default;

std::vector<StringPrefix> Matcher::extract_open_strings() {
    std::vector<StringPrefix> values;
    std::erase_if(states_, [&values](const ParseState& state) {
        const std::optional<StringPrefix> value = find_open_string(state);
        if (value) values.push_back(*value);
        return value.has_value();
    });
    std::ranges::sort(values);
    values.erase(std::unique(values.begin(), values.end()), values.end());
    return values;
}

}  // namespace runnel::grammar
