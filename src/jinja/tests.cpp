// Jinja's built-in tests, as used in `value is name`.

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/printing.h"

namespace runnel::jinja {
namespace {

template <Value::Kind Kind>
bool has_kind(const Value& value) {
    return value.get_kind() == Kind;
}

template <bool Expected>
bool is_boolean(const Value& value) {
    return value.get_kind() == Value::Kind::boolean && value.is_truthy() == Expected;
}

template <int Remainder>
bool has_parity(const Value& value) {
    return is_equal(find_operator("%")(value, 2), Remainder);
}

bool is_defined(const Value& value) {
    return !value.is_undefined();
}

bool is_indexable(const Value& value) {
    if (!value.is_sequence()) return is_iterable(value);
    const SequenceType type = value.get_sequence_type();
    return type == SequenceType::list || type == SequenceType::tuple || type == SequenceType::group;
}

bool is_callable(const Value& value) {
    return value.is_undefined() || (value.is_object() && value.get_object().is_callable());
}

template <Builtin (*Find)(std::string_view)>
bool is_builtin_name(const Value& value) {
    return value.is_string() && Find(value.get_text().view()) != nullptr;
}

Value call_text_method(const Value& value, std::string_view name, const Arguments& arguments) {
    const Value text = to_text(value);
    return find_method(text, name)(text, arguments);
}

Value test_sameas(const Value& self, const Arguments& arguments) {
    const Value other = arguments.bind_single();
    if (self.get_kind() != other.get_kind()) return false;
    if (self.is_sequence()) return &self.get_items() == &other.get_items();
    if (self.is_mapping()) return &self.get_entries() == &other.get_entries();
    return is_equal(self, other);
}

template <char... Symbol>
Value test_operator(const Value& self, const Arguments& arguments) {
    constexpr char symbol[] = {Symbol..., 0};
    return find_operator(symbol)(self, arguments.bind_single());
}

}  // namespace

Builtin find_test(std::string_view name) {
    using Kind = Value::Kind;
    using V = const Value&;
    using A = const Arguments&;
    static constexpr NamedFunction<Builtin> tests[] = {
        {"boolean", call_without_arguments<has_kind<Kind::boolean>>},
        {"callable", call_without_arguments<is_callable>},
        {"defined", call_without_arguments<is_defined>},
        {"divisibleby", [](V self, A arguments) -> Value { return is_equal(test_operator<'%'>(self, arguments), 0); }},
        {"escaped", call_without_arguments<&Value::is_markup>},
        {"even", call_without_arguments<has_parity<0>>},
        {"false", call_without_arguments<is_boolean<false>>},
        {"filter", call_without_arguments<is_builtin_name<find_filter>>},
        {"float", call_without_arguments<has_kind<Kind::floating>>},
        {"in", test_operator<'i', 'n'>},
        {"integer", call_without_arguments<has_kind<Kind::integer>>},
        {"iterable", call_without_arguments<is_iterable>},
        {"lower", [](V self, A arguments) { return call_text_method(self, "islower", arguments); }},
        {"mapping", call_without_arguments<&Value::is_mapping>},
        {"none", call_without_arguments<&Value::is_none>},
        {"number", call_without_arguments<&Value::is_number>},
        {"odd", call_without_arguments<has_parity<1>>},
        {"sameas", test_sameas},
        {"sequence", call_without_arguments<is_indexable>},
        {"string", call_without_arguments<&Value::is_string>},
        {"test", call_without_arguments<is_builtin_name<find_test>>},
        {"true", call_without_arguments<is_boolean<true>>},
        {"undefined", call_without_arguments<&Value::is_undefined>},
        {"upper", [](V self, A arguments) { return call_text_method(self, "isupper", arguments); }},
    };
    if (name == "==" || name == "eq" || name == "equalto") return test_operator<'=', '='>;
    if (name == "!=" || name == "ne") return test_operator<'!', '='>;
    if (name == "<" || name == "lt" || name == "lessthan") return test_operator<'<'>;
    if (name == ">" || name == "gt" || name == "greaterthan") return test_operator<'>'>;
    if (name == "<=" || name == "le") return test_operator<'<', '='>;
    if (name == ">=" || name == "ge") return test_operator<'>', '='>;
    return find_function(tests, name);
}

}  // namespace runnel::jinja
