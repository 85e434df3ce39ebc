#include "grammar/parameter_types.h"
#include "grammar/parse_state.h"

namespace runnel::grammar {

/// Unless the syntax is lenient, every tag has one newline on each side, as chat templates write it.
void ParseStateTransition::advance_tags(const Container& container, const Stack& parent) {
    if (container.kind == Kind::Function && container.expect == Expect::Separator) return;
    if (container.expect == Expect::Assignment) {
        const Stack stack = push_frame(container, parent);
        for (const KeyPrefix& name : container.make_key_prefixes()) advance_tag_name(name, stack);
        return;
    }
    const bool before_value = container.expect == Expect::Value;
    if (container.follows_unclosed_value && byte_ != '\n') return;
    if (is_space(byte_)) {
        Container next = container;
        next.follows_unclosed_value = false;
        if (!next.push_space(byte_, syntax_)) return;
        if (before_value && next.space_count == 0) start_raw_strings(next, parent);
        if (!before_value || get_non_string_types(*container.value) != 0) add_result(std::move(next), parent);
    } else if (syntax_.lenient || container.has_newline) {
        before_value ? start_value(container, container.value, parent) : start_tag(container, parent);
    }
}

void ParseStateTransition::start_tag(const Container& container, const Stack& parent) {
    if (byte_ != '<') return;
    const auto emit_tag = [&](std::string_view tag, Expect after) {
        Container next = container;
        next.set_expected(after);
        add_result(ParseState::Literal{tag.substr(1)}, push_frame(std::move(next), parent));
    };
    if (container.kind == Kind::Function) return emit_tag(tags::function_start, Expect::Assignment);
    if (container.expect == Expect::Separator) {
        if (syntax_.lenient) end_unclosed_value(container, parent, container.has_newline && container.space_count == 0);
        return emit_tag(tags::parameter_end, Expect::Item);
    }
    if (container.can_add_item()) emit_tag(tags::parameter_start, Expect::Assignment);
    if (container.can_close()) add_result(ParseState::Literal{tags::function_end.substr(1)}, parent);
}

/// Ends a value that has no `</parameter>`. `byte_` is the newline before the next tag, or the '<' of that tag.
void ParseStateTransition::end_unclosed_value(Container parameters, const Stack& parent, bool is_line_start) {
    const auto add_tag = [&](std::string_view tag, const Stack& stack) {
        add_result(ParseState::Literal{tag.substr(byte_ == '<' ? 1 : 0)}, stack);
    };
    if (parameters.can_close()) add_tag(tags::function_end, push_frame({.kind = Kind::BlockEnd}, nullptr));
    parameters.follows_unclosed_value = true;
    if (!is_line_start || !parameters.can_add_item()) return;
    parameters.set_expected(Expect::Assignment);
    add_tag(tags::parameter_start, push_frame(std::move(parameters), parent));
}

void ParseStateTransition::advance_tag_name(const KeyPrefix& name, const Stack& parent) {
    if (is_tag_name_byte(byte_)) {
        KeyPrefix next = name;
        if (parent->container.push_to_unquoted_key(next, byte_)) add_result(std::move(next), parent);
        return;
    }
    Container container = parent->container;
    if (byte_ != '>' || name.byte_count == 0 || !container.add_key(name)) return;
    if (container.kind == Kind::Parameters) {
        if (syntax_.lenient && !container.follows_unclosed_value) start_raw_strings(container, parent->parent);
        return add_result(std::move(container), parent->parent);
    }
    container.set_expected(Expect::Separator);
    const Stack stack = push_frame(container, parent->parent);
    for (const ObjectRule& rule : container.value->objects) {
        if (is_satisfiable(rule)) add_result(Container{.kind = Kind::Parameters, .depth = 1, .object = &rule}, stack);
    }
}

void ParseStateTransition::start_raw_strings(Container parameters, const Stack& parent) {
    ParseState::RawString raw{.string = {StringLexer::make_raw()}, .is_adjacent_to_tag = !parameters.has_newline};
    if (parameters.has_newline) {
        raw.string.guard.push_byte('\n');
        raw.line.emplace();
    }
    if (parameters.parsed_types != 0) raw.text.emplace();
    parameters.set_expected(Expect::Item);
    const Stack stack = push_frame(parameters, parent);
    for (const StringRule& rule : parameters.value->strings) {
        raw.string.value = StringPrefix(rule);
        add_result(raw, stack);
    }
}

void ParseStateTransition::advance(const ParseState::RawString& raw, const Stack& parent) {
    if (raw.is_adjacent_to_tag && byte_ == '\n') return;
    if (byte_ == '\n' && raw.line && parent->container.is_unused_declared_key(parse_parameter_tag(*raw.line))) return;
    const auto& [lexer, value, guard] = raw.string;
    const unsigned parsed_types = parent->container.parsed_types;
    const bool may_end = byte_ == '\n' || (byte_ == '<' && syntax_.lenient && !raw.ends_with_newline);
    if (may_end && lexer.is_at_character_boundary() && value.is_complete() && EndTagGuard(guard).push_byte('<')) {
        // A string that the parser would convert to another type must not end here, unless it cannot be extended.
        if (!raw.text || !parse_typed_value(*raw.text, parsed_types) || !value.can_accept({0, max_code_point})) {
            add_result(ParseState::Literal{tags::parameter_end.substr(byte_ == '<' ? 1 : 0)}, parent);
            // In a forced call, requiring the end tag is harmless where the text cannot continue.
            if (!guard.follows_end_tag() && (syntax_.lenient || value.can_accept({0, max_code_point}))) {
                end_unclosed_value(parent->container, parent->parent, byte_ == '\n' || raw.line == "");
            }
        }
    }
    for (const StringTransition& transition : lexer.lex_byte(byte_)) {
        ParseState::RawString next{{transition.next, value, guard}, false, byte_ == '\n', raw.text};
        StringPrefix& extended = next.string.value;
        if (!next.string.guard.push_byte(byte_)) continue;
        if (transition.code_count > 0 && !extended.push_character(transition.codes[0])) continue;
        if (!transition.next.can_finish_character([&](auto range) { return extended.can_accept(range); })) continue;
        if (raw.line && may_become_parameter_tag(*raw.line + byte_)) next.line = *raw.line + byte_;
        if (byte_ == '\n') next.line.emplace();
        if (next.text) *next.text += byte_;
        if (next.text && !may_be_typed_prefix(*next.text, parsed_types)) next.text.reset();
        add_result(std::move(next), parent);
    }
}

}  // namespace runnel::grammar
