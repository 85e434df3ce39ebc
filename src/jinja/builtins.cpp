#include "jinja/builtins.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/format.h"
#include "base/utf8.h"
#include "jinja/budget.h"
#include "jinja/printing.h"
#include "jinja/strings.h"

namespace runnel::jinja {
namespace {

class BoundFunction : public Object {
public:
    BoundFunction(Builtin function, Value self) : function_(function), self_(std::move(self)) {}

    std::string_view get_type_name() const override { return "function"; }
    int get_depth() const override { return self_.get_depth(); }
    bool is_callable() const override { return true; }
    Value call(const Arguments& arguments) override { return function_(self_, arguments); }

private:
    Reservation reservation_{sizeof(BoundFunction)};
    Builtin function_;
    Value self_;
};

}  // namespace

void Arguments::bind(std::span<const Parameter> parameters, std::span<Value> values) const {
    if (positional.size() > parameters.size()) {
        throw_error("expected at most {} arguments, got {}", parameters.size(), positional.size());
    }
    std::ranges::copy(positional, values.begin());
    const auto unbound = parameters.subspan(positional.size());
    for (const auto& entry : keywords) {
        const std::string_view name = entry.first.get_text().view();
        if (!std::ranges::contains(unbound, name, &Parameter::name))
            throw_error("unexpected argument '{}'", utf8::truncate(name, 80));
    }
    for (size_t i = positional.size(); i < parameters.size(); ++i) {
        const auto& [name, default_value] = parameters[i];
        const Value* argument = keywords.empty() ? nullptr : find_entry(keywords, Text(name));
        if (argument == nullptr && !default_value) throw_error("the argument '{}' is missing", name);
        values[i] = argument ? *argument : *default_value;
    }
}

Arguments Arguments::drop_positional(size_t count) const {
    return {Items(positional.begin() + std::min(count, positional.size()), positional.end()), keywords};
}

void throw_unknown_builtin(const Value& name, bool is_test) {
    const char* kind = is_test ? "test" : "filter";
    throw_error("the {} '{}' is not supported", kind, utf8::truncate(name.get_text().view(), 80));
}

Value bind_function(Builtin function, Value self) {
    return Value::make_object(std::make_shared<BoundFunction>(function, std::move(self)));
}

Value make_dict_view(const Value& mapping, SequenceType view_type) {
    Items items;
    for (const auto& [key, value] : mapping.get_entries()) {
        if (view_type == SequenceType::dict_items) {
            items.push_back(Value::make_sequence({key, value}, SequenceType::tuple));
        } else {
            items.push_back(view_type == SequenceType::dict_keys ? key : value);
        }
    }
    return Value::make_sequence(std::move(items), view_type);
}

Value to_markup(const Value& value) {
    return value.is_markup() ? value : Value::make_markup(escape_html(to_text(value)));
}

int64_t truncate_to_integer(const Value& value) {
    if (value.is_integral()) return value.get_integer();
    const bool is_in_range = std::fabs(value.get_number()) < 0x1p63;
    if (!is_in_range) throw_error("{} is not a 64-bit integer", format_float(value.get_number()));
    return static_cast<int64_t>(value.get_number());
}

}  // namespace runnel::jinja
