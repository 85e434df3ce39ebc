#pragma once

#include <cstddef>
#include <string_view>

#include "jinja/value.h"

// Jinja's operators, with Python semantics. Each throws Error where Python raises an exception.
namespace runnel::jinja {

using BinaryOperator = Value (*)(const Value&, const Value&);

/// Returns the arithmetic or comparison operator for `symbol`, such as "//", "<=" or "not in", or null.
BinaryOperator find_operator(std::string_view symbol);

Value add(const Value& left, const Value& right);
Value negate(const Value& value);
bool is_less(const Value& left, const Value& right);

/// Evaluates `value.name`: looks up a method or attribute first, then an item.
Value get_attribute(const Value& value, const Text& name);

/// Evaluates `value[key]`: looks up an item first, then a method or attribute.
Value get_item(const Value& value, const Value& key);

/// Evaluates `value[start:stop:step]`. An omitted operand is passed as none.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

size_t get_length(const Value& value);
bool is_iterable(const Value& value);

/// Returns the sequence of items that a loop over `value` visits.
Value to_sequence(const Value& value);

}  // namespace runnel::jinja
