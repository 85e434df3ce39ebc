// Python's string, list and mapping methods, except the mutating ones, which Jinja2's sandbox forbids.

#include <algorithm>

#include "base/error.h"
#include "jinja/builtins.h"
#include "jinja/formatting.h"
#include "jinja/operators.h"
#include "jinja/printing.h"
#include "jinja/strings.h"

namespace runnel::jinja {
namespace {

bool is_alphanumeric(char32_t code_point) {
    return is_letter(code_point) || is_digit(code_point);
}

Text to_title_case(const Text& text) {
    return to_title(text, [](char32_t c) { return !is_lower(c) && !is_upper(c); });
}

size_t count_matching(const Value& self, bool (*matches)(char32_t)) {
    size_t count = 0;
    transform_characters(self.get_text(), [&](char32_t code_point, std::string& /*out*/) {
        count += matches(code_point) ? 1 : 0;
        return false;
    });
    return count;
}

template <bool (*Matches)(char32_t)>
bool consists_of(const Value& self) {
    return self.is_truthy() && count_matching(self, Matches) == get_length(self);
}

template <bool (*IsRequired)(char32_t), bool (*IsForbidden)(char32_t)>
bool has_case(const Value& self) {
    return count_matching(self, IsRequired) > 0 && count_matching(self, IsForbidden) == 0;
}

template <Side TextSide>
Value method_strip(const Value& self, const Arguments& arguments) {
    return strip(self.get_text(), TextSide, arguments.bind({{"chars", nullptr}})[0]);
}

template <Side StartSide>
Value method_split(const Value& self, const Arguments& arguments) {
    const auto [separator, max_splits] = arguments.bind({{"sep", nullptr}, {"maxsplit", -1}});
    return Value::make_sequence(split(self.get_text(), separator, max_splits.get_integer(), StartSide));
}

Value method_splitlines(const Value& self, const Arguments& arguments) {
    return Value::make_sequence(split_lines(self.get_text(), arguments.bind({{"keepends", false}})[0].is_truthy()));
}

template <Side StartSide>
Value method_partition(const Value& self, const Arguments& arguments) {
    const Text &text = self.get_text(), separator = arguments.bind_single().get_text();
    Items parts = split(text, separator, 1, StartSide);
    if (parts.size() == 1) {
        parts = StartSide == Side::left ? Items{self, "", ""} : Items{"", "", self};
    } else {  // the returned separator is a substring of `self`, so it keeps the Trust of those bytes
        parts = Items{parts[0], text.substr(parts[0].get_text().size(), separator.size()), parts[1]};
    }
    return Value::make_sequence(std::move(parts), SequenceType::tuple);
}

/// The (sub, start, end) arguments of find, count, startswith and similar methods.
struct SearchArguments {
    SearchArguments(const Value& self, const Arguments& arguments) {
        const auto [target, start, end] = arguments.bind({{"sub"}, {"start", nullptr}, {"end", nullptr}});
        needle = target;
        text = start.is_none() && end.is_none() ? self.get_text() : get_slice(self, start, end, nullptr).get_text();
        start_index = start.is_none() ? 0 : get_length(get_slice(self, nullptr, start, nullptr));
    }

    Value needle;
    Text text;
    size_t start_index = 0;  ///< index in `self` of the first character of `text`
};

bool has_affix(const Text& text, const Text& affix, Side side) {
    if (affix.size() > text.size()) return false;
    return is_equal(text.substr(side == Side::left ? 0 : text.size() - affix.size(), affix.size()), affix);
}

template <Side TextSide>
Value method_has_affix(const Value& self, const Arguments& arguments) {
    const SearchArguments search(self, arguments);
    const Items affixes = search.needle.is_sequence() ? search.needle.get_items() : Items{search.needle};
    const auto matches = [&](const Value& affix) { return has_affix(search.text, affix.get_text(), TextSide); };
    return std::ranges::count_if(affixes, matches) > 0;
}

template <Side TextSide>
Value method_remove_affix(const Value& self, const Arguments& arguments) {
    const Text &text = self.get_text(), affix = arguments.bind_single().get_text();
    if (!has_affix(text, affix, TextSide)) return self;
    return text.substr(TextSide == Side::left ? affix.size() : 0, text.size() - affix.size());
}

/// Implements find, rfind, index and rindex.
template <Side StartSide, bool ThrowsIfMissing>
Value method_find(const Value& self, const Arguments& arguments) {
    const SearchArguments search(self, arguments);
    const std::string_view needle = search.needle.get_text().view(), text = search.text.view();
    const size_t offset = StartSide == Side::left ? search.text.find(needle) : find_last(text, needle);
    if (offset != Text::npos) return search.start_index + count_characters(text.substr(0, offset));
    if (ThrowsIfMissing) throw_error("the substring was not found");
    return -1;
}

Value method_count(const Value& self, const Arguments& arguments) {
    const SearchArguments search(self, arguments);
    if (search.needle.get_text().empty()) return get_length(search.text) + 1;
    return split(search.text, search.needle, -1, Side::left).size() - 1;
}

Value method_replace(const Value& self, const Arguments& arguments) {
    const auto [needle, replacement, count] = arguments.bind({{"old"}, {"new"}, {"count", -1}});
    return replace(self.get_text(), needle.get_text(), replacement.get_text(), count.get_integer());
}

Value method_join(const Value& self, const Arguments& arguments) {
    const Value sequence = to_sequence(arguments.bind_single());
    for (const Value& item : sequence.get_items()) {
        if (!item.is_string()) item.throw_type_error("a string to join");
    }
    return join(sequence.get_items(), self.get_text());
}

template <Side TextSide>
Value method_pad(const Value& self, const Arguments& arguments) {
    const auto [width, fill] = arguments.bind({{"width"}, {"fillchar", " "}});
    return pad(self.get_text(), width.get_integer(), TextSide, fill.get_text());
}

Value method_zfill(const Value& self, const Arguments& arguments) {
    const Text& text = self.get_text();
    const int sign_size = text.view().starts_with('-') || text.view().starts_with('+') ? 1 : 0;
    return text.substr(0, sign_size) +
           pad(text.substr(sign_size), add(arguments.bind_single(), -sign_size).get_integer(), Side::left, "0");
}

Value method_format(const Value& self, const Arguments& arguments) {
    return format_braces(self.get_text(), arguments);
}

Value method_list_index(const Value& self, const Arguments& arguments) {
    const Value target = arguments.bind_single();
    for (size_t i = 0; i < self.get_items().size(); ++i) {
        if (is_equal(self.get_items()[i], target)) return i;
    }
    throw_error("the item is not in the list");
}

Value method_list_count(const Value& self, const Arguments& arguments) {
    const Value target = arguments.bind_single();
    return std::ranges::count_if(self.get_items(), [&](const Value& item) { return is_equal(item, target); });
}

Value method_get(const Value& self, const Arguments& arguments) {
    const auto [key, default_value] = arguments.bind({{"key"}, {"default", nullptr}});
    const Value* value = self.find(key);
    return value ? *value : default_value;
}

template <SequenceType View>
Value make_mapping_view(const Value& self) {
    return make_dict_view(self, View);
}

Value method_copy(const Value& self) {
    return self;
}

constexpr NamedFunction<Builtin> string_methods[] = {
    {"capitalize", call_on_text<capitalize>},
    {"center", method_pad<Side::both>},
    {"count", method_count},
    {"endswith", method_has_affix<Side::right>},
    {"find", method_find<Side::left, false>},
    {"format", method_format},
    {"index", method_find<Side::left, true>},
    {"isalnum", call_without_arguments<consists_of<is_alphanumeric>>},
    {"isalpha", call_without_arguments<consists_of<is_letter>>},
    {"isdecimal", call_without_arguments<consists_of<is_digit>>},
    {"isdigit", call_without_arguments<consists_of<is_digit>>},
    {"islower", call_without_arguments<has_case<is_lower, is_upper>>},
    {"isnumeric", call_without_arguments<consists_of<is_digit>>},
    {"isspace", call_without_arguments<consists_of<is_space>>},
    {"isupper", call_without_arguments<has_case<is_upper, is_lower>>},
    {"join", method_join},
    {"ljust", method_pad<Side::right>},
    {"lower", call_on_text<to_lower>},
    {"lstrip", method_strip<Side::left>},
    {"partition", method_partition<Side::left>},
    {"removeprefix", method_remove_affix<Side::left>},
    {"removesuffix", method_remove_affix<Side::right>},
    {"replace", method_replace},
    {"rfind", method_find<Side::right, false>},
    {"rindex", method_find<Side::right, true>},
    {"rjust", method_pad<Side::left>},
    {"rpartition", method_partition<Side::right>},
    {"rsplit", method_split<Side::right>},
    {"rstrip", method_strip<Side::right>},
    {"split", method_split<Side::left>},
    {"splitlines", method_splitlines},
    {"startswith", method_has_affix<Side::left>},
    {"strip", method_strip<Side::both>},
    {"title", call_on_text<to_title_case>},
    {"upper", call_on_text<to_upper>},
    {"zfill", method_zfill},
};

constexpr NamedFunction<Builtin> list_methods[] = {
    {"copy", call_without_arguments<method_copy>},
    {"count", method_list_count},
    {"index", method_list_index},
};

constexpr NamedFunction<Builtin> mapping_methods[] = {
    {"copy", call_without_arguments<method_copy>},
    {"get", method_get},
    {"items", call_without_arguments<make_mapping_view<SequenceType::dict_items>>},
    {"keys", call_without_arguments<make_mapping_view<SequenceType::dict_keys>>},
    {"values", call_without_arguments<make_mapping_view<SequenceType::dict_values>>},
};

}  // namespace

Builtin find_method(const Value& self, std::string_view name) {
    if (self.is_mapping()) return find_function(mapping_methods, name);
    if (self.is_string()) return find_function(string_methods, name);
    return self.is_sequence() ? find_function(list_methods, name) : nullptr;
}

}  // namespace runnel::jinja
