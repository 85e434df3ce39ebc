#include "grammar/container.h"

#include <algorithm>

namespace runnel::grammar {
bool Container::expects_unquoted_key() const {
    return (kind == Kind::Arguments && expect == Expect::Item) || (is_xml() && expect == Expect::Assignment);
}

char Container::get_closing_bracket() const {
    if (kind == Kind::List || kind == Kind::Calls) return ']';
    return kind == Kind::Dict ? '}' : ')';
}

bool Container::can_add_item() const {
    if (!is_keyed()) return item_count < array->max_items && is_satisfiable(array->get_item(item_count));
    for (size_t i = 0; i < object->properties.size(); ++i) {
        if (is_available(i)) return true;
    }
    return std::ranges::any_of(make_key_prefixes(), [this](const KeyPrefix& key) { return has_unused_name(key); });
}

bool Container::can_close() const {
    if (!is_keyed()) return item_count >= array->min_items;
    return item_count >= object->min_properties && required_count == object->required_count;
}

bool Container::push_space(char byte, SyntaxOptions syntax) {
    constexpr int max_lenient_spaces = 64;
    constexpr int indent_width = 4;
    if (kind == Kind::BlockEnd) return ++space_count <= max_lenient_spaces;
    const bool is_first_newline = byte == '\n' && space_count == 0 && !has_newline;
    if (is_xml() && is_first_newline) return has_newline = true;
    if (syntax.lenient || is_xml()) return syntax.lenient && ++space_count <= max_lenient_spaces;
    // Accept one space, or a newline and indentation where a pretty-printer would put them.
    if (is_first_newline) {
        has_newline = true;
        return expect == Expect::Item || kind == Kind::Root || (expect == Expect::Separator && can_close());
    }
    if (byte != ' ' && byte != '\t') return false;
    space_count += byte == ' ' ? 1 : indent_width;
    return space_count <= (has_newline ? indent_width * depth : 1);
}

void Container::set_expected(Expect next) {
    expect = next;
    space_count = 0;
    has_newline = false;
}

/// Returns whether `max_properties` allows another key in addition to the missing required ones.
bool Container::can_add_optional_key() const {
    return item_count + (object->required_count - required_count) < object->max_properties;
}

bool Container::is_available(size_t property) const {
    const Property& declared = object->properties[property];
    if ((used_keys && used_keys->declared[property]) || (kind != Kind::Dict && !declared.can_be_unquoted)) return false;
    return declared.required || (is_satisfiable(*declared.value) && can_add_optional_key());
}

}  // namespace runnel::grammar
