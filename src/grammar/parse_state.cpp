#include "grammar/parse_state.h"

#include <utility>

#include "grammar/step_budget.h"

namespace runnel::grammar {

void ParseStateTransition::advance(const ParseState& state) {
    syntax_ = state.syntax;
    std::visit([&](const auto& top) { advance(top, state.parent); }, state.top);
}

void ParseStateTransition::add_result(ParseState::Top top, const Stack& parent) {
    if (results_.size() == Matcher::max_states) throw_too_ambiguous();
    results_.push_back({std::move(top), parent, syntax_});
}

ParseStateTransition::Stack ParseStateTransition::push_frame(Container container, const Stack& parent) {
    return std::make_shared<const ParseState::Frame>(ParseState::Frame{std::move(container), parent});
}

/// Returns true only on the first return to `parent`. Alternatives that end the same value would give duplicate states.
bool ParseStateTransition::mark_returned(const Stack& parent) {
    return returned_frames_.insert(parent).second;
}

void ParseStateTransition::end_value(const Stack& parent) {
    if (mark_returned(parent)) add_result(parent->container, parent->parent);
}

void ParseStateTransition::advance(const Container& container, const Stack& parent) {
    if (container.is_xml()) return advance_tags(container, parent);
    if (container.kind == Kind::Root && container.expect == Expect::Separator) return;
    if (is_space(byte_)) {
        Container next = container;
        if (next.push_space(byte_, syntax_)) add_result(std::move(next), parent);
        return;
    }
    if (container.kind == Kind::BlockEnd) return;
    const bool is_closing = byte_ == container.get_closing_bracket();
    switch (container.expect) {
        case Expect::Item:
            return is_closing ? close_container(container, parent) : start_item(container, parent);
        case Expect::Assignment:
            if (byte_ == (container.kind == Kind::Dict ? ':' : '=')) emit_expecting(container, Expect::Value, parent);
            return;
        case Expect::Value:
            return start_value(container, container.value, parent);
        case Expect::Separator:
            if (is_closing) return close_container(container, parent);
            if (byte_ != ',' || !(container.can_add_item() || syntax_.python)) return;
            return emit_expecting(container, Expect::Item, parent);
    }
}

void ParseStateTransition::emit_expecting(Container container, Expect next, const Stack& parent) {
    container.set_expected(next);
    add_result(std::move(container), parent);
}

void ParseStateTransition::close_container(const Container& container, const Stack& parent) {
    const bool after_comma = container.expect == Expect::Item && container.item_count > 0;
    if (after_comma && !syntax_.python) return;
    if (container.kind == Kind::Tuple && container.item_count == 1 && !after_comma) return;  // (1) is not a tuple
    if (container.can_close()) end_value(parent);
}

void ParseStateTransition::start_item(const Container& container, const Stack& parent) {
    if (!container.is_keyed()) {
        if (container.can_add_item()) start_value(container, &container.array->get_item(container.item_count), parent);
    } else if (container.kind != Kind::Dict) {
        const bool must_be_declared = syntax_.undelimited && container.kind == Kind::Calls && container.item_count == 0;
        for (KeyPrefix& key : container.make_key_prefixes()) {
            if (must_be_declared) key.additional = nullptr;
            if (container.push_to_unquoted_key(key, byte_)) add_result(std::move(key), push_frame(container, parent));
        }
    } else if ((byte_ == '"' || byte_ == '\'') && container.can_add_item()) {
        const Stack stack = push_frame(container, parent);
        for (const StringTransition& step : StringLexer::lex_opening_quote(byte_, syntax_.python)) {
            for (KeyPrefix& key : container.make_key_prefixes())
                add_result(ParseState::QuotedKey{step.next, std::move(key)}, stack);
        }
    }
}

/// A null `node` denotes a list of calls to the tools in `container.object`.
void ParseStateTransition::start_value(const Container& container, const SchemaNode* node, const Stack& parent) {
    Stack stack;  // allocated lazily, because most bytes start no value
    const auto enter = [&](ParseState::Top top) {
        if (!stack) {
            Container after = container;
            if (!after.is_keyed()) ++after.item_count;
            after.set_expected(Expect::Separator);
            stack = push_frame(std::move(after), parent);
        }
        add_result(std::move(top), stack);
    };
    const auto open_container = [&](Kind kind, const ArrayRule* array, const ObjectRule* object) {
        if (array ? !is_satisfiable(*array) : !is_satisfiable(*object)) return;
        if (container.depth == Matcher::max_depth) {
            throw ConstraintLimitError(std::format("the output nests more than {} levels deep", Matcher::max_depth));
        }
        const auto depth = static_cast<uint8_t>(container.depth + 1);
        enter(Container{.kind = kind, .depth = depth, .array = array, .object = object});
    };

    if (!node) {
        if (byte_ == '[') open_container(Kind::Calls, nullptr, container.object);
    } else if (container.kind == Kind::Calls) {
        for (const ObjectRule& rule : node->objects) {
            if (byte_ == '(' && rule.can_be_arguments) open_container(Kind::Arguments, nullptr, &rule);
        }
    } else if (byte_ == '{') {
        for (const ObjectRule& rule : node->objects) open_container(Kind::Dict, nullptr, &rule);
    } else if (byte_ == '[' || (byte_ == '(' && syntax_.python)) {
        for (const auto& rule : node->arrays) open_container(byte_ == '[' ? Kind::List : Kind::Tuple, &rule, nullptr);
    } else {
        start_scalar(*node, container.is_xml(), enter);
    }
}

/// Directly after an XML tag, a quote starts no string, and lenient syntax also accepts True, False and None.
template <typename Enter>
void ParseStateTransition::start_scalar(const SchemaNode& node, bool after_tag, const Enter& enter) {
    if ((byte_ == '"' || byte_ == '\'') && !after_tag) {
        for (const StringTransition& step : StringLexer::lex_opening_quote(byte_, syntax_.python)) {
            for (const StringRule& rule : node.strings) enter(ParseState::String{step.next, StringPrefix(rule)});
        }
    } else if (is_letter(byte_)) {
        const bool allows_python = syntax_.python || (after_tag && syntax_.lenient);
        const auto start_literal = [&](bool allowed, std::string_view json, std::string_view python) {
            if (allowed && byte_ == json[0]) enter(ParseState::Literal{json.substr(1)});
            if (allowed && byte_ == python[0] && allows_python) enter(ParseState::Literal{python.substr(1)});
        };
        start_literal(node.accepts_null, "null", "None");
        start_literal(node.accepts_true, "true", "True");
        start_literal(node.accepts_false, "false", "False");
    } else if (is_digit(byte_) || byte_ == '-' || byte_ == '+' || byte_ == '.') {
        for (const NumberRule& rule : node.numbers) {
            if (NumberPrefix number(rule); number.push_byte(byte_, syntax_)) enter(std::move(number));
        }
    }
}

void ParseStateTransition::advance(const ParseState::Literal& literal, const Stack& parent) {
    if (byte_ != literal.remaining[0]) return;
    const std::string_view rest = literal.remaining.substr(1);
    rest.empty() ? end_value(parent) : add_result(ParseState::Literal{rest}, parent);
}

void ParseStateTransition::advance(const NumberPrefix& number, const Stack& parent) {
    if (!is_space(byte_) && !can_follow_string(byte_) && byte_ != '<') {
        if (NumberPrefix next = number; next.push_byte(byte_, syntax_)) add_result(std::move(next), parent);
    } else if (number.is_complete(syntax_) && mark_returned(parent)) {
        advance(parent->container, parent->parent);
    }
}

/// A backslash-newline adds no character, so it could repeat forever. Only unconstrained strings allow it.
bool ParseStateTransition::is_line_continuation(const StringTransition& step) const {
    return byte_ == '\n' && step.code_count == 0;
}

void ParseStateTransition::advance(const ParseState::String& string, const Stack& parent) {
    EndTagGuard guard = string.guard;
    if (syntax_.xml && !guard.push_byte(byte_)) return;
    for (const StringTransition& step : string.lexer.lex_byte(byte_)) {
        StringPrefix value = string.value;
        bool is_valid =
            !is_line_continuation(step) || (value.accepts_any_character() && value.get_max_remaining() == no_limit);
        for (const char32_t code : step.get_codes()) is_valid = is_valid && value.push_character(code);
        if (!is_valid || (step.next.has_value_ended() && !value.is_complete())) continue;
        if (step.next.is_closed()) {
            end_value(parent);
        } else if (step.next.can_finish_character([&](auto range) { return value.can_accept(range); })) {
            add_result(ParseState::String{step.next, value, guard}, parent);
        }
    }
}

void ParseStateTransition::advance(const ParseState::QuotedKey& quoted, const Stack& parent) {
    const Container& container = parent->container;
    EndTagGuard guard = quoted.guard;
    if (syntax_.xml && !guard.push_byte(byte_)) return;
    for (const StringTransition& step : quoted.lexer.lex_byte(byte_)) {
        KeyPrefix key = quoted.key;
        bool is_valid = !is_line_continuation(step);
        for (const char32_t code : step.get_codes()) is_valid = is_valid && container.push_to_key(key, code);
        if (!is_valid || (step.next.has_value_ended() && !container.is_key_complete(key))) continue;
        if (step.next.is_closed()) {
            if (Container next = container; next.add_key(key)) add_result(std::move(next), parent->parent);
        } else if (step.next.can_finish_character([&](auto range) { return container.can_key_accept(key, range); })) {
            add_result(ParseState::QuotedKey{step.next, std::move(key), guard}, parent);
        }
    }
}

void ParseStateTransition::advance(const KeyPrefix& key, const Stack& parent) {
    if (parent->container.is_xml()) return advance_tag_name(key, parent);
    if (KeyPrefix next = key; parent->container.push_to_unquoted_key(next, byte_)) add_result(std::move(next), parent);
    if (is_space(byte_) || byte_ == '=' || byte_ == '(') {
        if (Container next = parent->container; next.add_key(key)) advance(next, parent->parent);
    }
}

}  // namespace runnel::grammar
