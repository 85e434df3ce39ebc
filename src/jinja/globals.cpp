#include "jinja/globals.h"

#include <array>

#include "base/error.h"
#include "base/os/text.h"
#include "base/utf8.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/printing.h"

namespace runnel::jinja {
namespace {

Value make_range(const Value& /*self*/, const Arguments& arguments) {
    constexpr size_t max_range_items = 100'000;  // the limit of Jinja2's sandbox
    const auto [first, second, step] = arguments.bind({{"start"}, {"stop", nullptr}, {"step", 1}});
    const int64_t stop = (second.is_none() ? first : second).get_integer(), stride = step.get_integer();
    if (stride == 0) throw_error("the step of a range cannot be zero");
    Items numbers;
    for (int64_t i = second.is_none() ? 0 : first.get_integer(); stride > 0 ? i < stop : i > stop;) {
        if (numbers.size() == max_range_items) throw_error("a range may have at most {} items", max_range_items);
        numbers.emplace_back(i);
        if (__builtin_add_overflow(i, stride, &i)) break;
    }
    return Value::make_sequence(std::move(numbers));
}

Value make_dict(const Value& /*self*/, const Arguments& arguments) {
    if (arguments.positional.size() > 1)
        throw_error("expected at most 1 positional argument, got {}", arguments.positional.size());
    Entries entries;
    for (const Value& source : arguments.positional) {
        const Value pairs =
            source.is_mapping() ? make_dict_view(source, SequenceType::dict_items) : to_sequence(source);
        for (const Value& pair : pairs.get_items()) {
            if (pair.get_items().size() != 2) pair.throw_type_error("a key and a value");
            set_entry(entries, pair.get_items()[0], pair.get_items()[1]);
        }
    }
    for (const auto& [key, value] : arguments.keywords) set_entry(entries, key, value);
    return Value::make_mapping(std::move(entries));
}

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
    throw_error("{}", utf8::truncate(to_text(arguments.bind({{"message"}})[0]).view(), 1000));
}

/// `self` is the Unix time in seconds.
Value strftime_now(const Value& self, const Arguments& arguments) {
    const Text pattern = arguments.bind({{"format"}})[0].get_text();
    // The leading space distinguishes an empty result from a buffer that is too small.
    const std::string prefixed_pattern = " " + std::string(pattern.view());
    std::array<char, 1024> out{};
    Budget::charge_steps(out.size() + prefixed_pattern.size());
    const size_t size = os::format_local_time(out, prefixed_pattern, self.get_integer());
    if (size == 0) throw_error("strftime_now's result is longer than {} bytes", out.size() - 2);
    return Text({out.data() + 1, size - 1}, pattern.get_untrusted_ranges().empty() ? Trust::trusted : Trust::untrusted);
}

class Joiner : public Object {
public:
    explicit Joiner(Text separator) : separator_(std::move(separator)) {}

    std::string_view get_type_name() const override { return "joiner"; }
    bool is_callable() const override { return true; }
    Value call(const Arguments& /*arguments*/) override {
        return std::exchange(was_called_, true) ? separator_ : Text();
    }

private:
    Reservation reservation_{sizeof(Joiner)};
    Text separator_;
    bool was_called_ = false;
};

Value make_joiner(const Value& /*self*/, const Arguments& arguments) {
    return Value::make_object(std::make_shared<Joiner>(to_text(arguments.bind({{"sep", ", "}})[0])));
}

class Cycler : public Object {
public:
    explicit Cycler(Value items) : items_(std::move(items)) {}

    std::string_view get_type_name() const override { return "cycler"; }
    int get_depth() const override { return items_.get_depth(); }

    Value get_attribute(const Value& self, const Text& name) override {
        if (name.view() == "current") return items_.get_items()[position_];
        if (name.view() == "next") return bind_function(call_without_arguments<next>, self);
        if (name.view() == "reset") return bind_function(call_without_arguments<reset>, self);
        return Value::make_undefined(name);
    }

private:
    static Value next(const Value& self) {
        auto& cycler = static_cast<Cycler&>(self.get_object());
        const Items& items = cycler.items_.get_items();
        return items[std::exchange(cycler.position_, (cycler.position_ + 1) % items.size())];
    }

    static Value reset(const Value& self) {
        static_cast<Cycler&>(self.get_object()).position_ = 0;
        return nullptr;
    }

    Value items_;
    size_t position_ = 0;
};

Value make_cycler(const Value& /*self*/, const Arguments& arguments) {
    if (arguments.positional.empty()) throw_error("a cycler needs at least one item");
    return Value::make_object(std::make_shared<Cycler>(Value::make_sequence(arguments.positional)));
}

}  // namespace

Value Namespace::get_attribute(const Value& /*self*/, const Text& name) {
    const Value* value = find_entry(attributes_, name);
    return value ? *value : Value::make_undefined(name);
}

void Namespace::set(const Value& name, Value value) {
    const size_t capacity = attributes_.capacity();
    set_entry(attributes_, name, std::move(value));
    if (attributes_.capacity() == capacity) return;
    reservation_ = std::make_unique<Reservation>(sizeof(Namespace) + attributes_.capacity() * sizeof(attributes_[0]));
}

class Globals::NamespaceFunction : public Object {
public:
    explicit NamespaceFunction(Globals& globals) : globals_(globals) {}

    std::string_view get_type_name() const override { return "function"; }
    bool is_callable() const override { return true; }

    Value call(const Arguments& arguments) override {
        const Value attributes = make_dict({}, arguments);
        const auto& instance = globals_.namespaces_.emplace_back(std::make_shared<Namespace>());
        for (const auto& [name, value] : attributes.get_entries()) instance->set(name, value);
        return Value::make_object(instance);
    }

private:
    Reservation reservation_{sizeof(NamespaceFunction)};
    Globals& globals_;
};

Globals::~Globals() {
    for (const auto& instance : namespaces_) instance->clear();
}

Value Globals::find(const Text& name) {
    static constexpr NamedFunction<Builtin> functions[] = {
        {"cycler", make_cycler}, {"dict", make_dict},
        {"joiner", make_joiner}, {"raise_exception", raise_exception},
        {"range", make_range},   {"strftime_now", strftime_now},
    };
    if (name.view() == "namespace") return Value::make_object(std::make_shared<NamespaceFunction>(*this));
    const Builtin function = find_function(functions, name.view());
    return function ? bind_function(function, now_) : Value::make_undefined(name);
}

}  // namespace runnel::jinja
