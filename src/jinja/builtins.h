#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "jinja/printing.h"
#include "jinja/value.h"

namespace runnel::jinja {

struct Parameter {
    std::string_view name;
    std::optional<Value> default_value;  ///< empty for a required parameter
};

struct Arguments {
    Items positional;
    Entries keywords;

    /// Returns one value per parameter, by Python's rules. Throws Error for a missing or unexpected argument.
    template <size_t N>
    std::array<Value, N> bind(const Parameter (&parameters)[N]) const {
        std::array<Value, N> values;
        bind(parameters, values);
        return values;
    }

    /// Returns the argument of a function that has exactly one parameter, which is required.
    Value bind_single() const { return bind({{"value"}})[0]; }

    /// Throws Error unless there are no arguments.
    void expect_none() const { bind({}, {}); }

    /// Returns a copy without the first `count` positional arguments.
    Arguments drop_positional(size_t count) const;

private:
    void bind(std::span<const Parameter> parameters, std::span<Value> values) const;
};

/// A filter, test or method, applied to `self`.
using Builtin = Value (*)(const Value& self, const Arguments& arguments);

// These functions return null for an unknown `name`.
Builtin find_filter(std::string_view name);
Builtin find_sequence_filter(std::string_view name);
Builtin find_test(std::string_view name);
Builtin find_method(const Value& self, std::string_view name);

/// Throws Error for the unknown test or filter `name`.
[[noreturn]] void throw_unknown_builtin(const Value& name, bool is_test);

/// Returns a callable value that calls `function` on `self`.
Value bind_function(Builtin function, Value self);

/// Adapts `Function(self)` to a Builtin that accepts no arguments.
template <auto Function>
Value call_without_arguments(const Value& self, const Arguments& arguments) {
    arguments.expect_none();
    return std::invoke(Function, self);
}

/// Adapts `Function(to_text(self))` to a Builtin that accepts no arguments.
template <Text (*Function)(const Text&)>
Value call_on_text(const Value& self, const Arguments& arguments) {
    arguments.expect_none();
    return Function(to_text(self));
}

template <typename Function>
struct NamedFunction {
    std::string_view name;
    Function function;
};

template <typename Function, size_t N>
Function find_function(const NamedFunction<Function> (&table)[N], std::string_view name) {
    for (const auto& entry : table) {
        if (entry.name == name) return entry.function;
    }
    return nullptr;
}

/// Returns the keys, values or (key, value) tuples of `mapping`, as `view_type` selects.
Value make_dict_view(const Value& mapping, SequenceType view_type);

/// Returns `value` as markup, HTML-escaped unless it is markup already.
Value to_markup(const Value& value);

/// Rounds toward zero. Throws Error if the result does not fit in 64 bits.
int64_t truncate_to_integer(const Value& value);

}  // namespace runnel::jinja
