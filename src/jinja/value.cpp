#include "jinja/value.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/budget.h"

namespace runnel::jinja {

template <typename T>
struct Value::Storage {
    explicit Storage(T&& container)
        : reservation(sizeof(Storage) + container.capacity() * sizeof(typename T::value_type)),
          contents(std::move(container)) {
        check_item_count(contents.size());
        Budget::charge_steps(1 + contents.size() / 2);
    }

    Reservation reservation;
    T contents;
};

struct Value::Deferred {
    std::function<Value()> factory;
    Value cached_value;
    Reservation reservation{sizeof(Deferred)};
};

const void* Value::get_storage() const {
    if (!is_deferred_) return payload_.get();
    Deferred& deferred = *static_cast<Deferred*>(payload_.get());
    if (deferred.cached_value.is_undefined()) deferred.cached_value = deferred.factory();
    return deferred.cached_value.payload_.get();
}

Value Value::make_deferred(Kind kind, int depth, std::function<Value()> factory) {
    Value value;
    value.kind_ = kind;
    value.is_deferred_ = true;
    value.depth_ = depth;
    const auto deferred = std::make_shared<Deferred>();
    deferred->factory = std::move(factory);
    value.payload_ = deferred;
    return value;
}

Value Value::make_undefined(Text name) {
    Value value;
    value.text_ = std::move(name);
    return value;
}

Value Value::make_sequence(Items items, SequenceType type) {
    Value value;
    value.kind_ = Kind::sequence;
    value.sequence_type_ = type;
    for (const Value& item : items) value.depth_ = std::max(value.depth_, item.depth_);
    check_depth(++value.depth_);
    value.payload_ = std::make_shared<Storage<Items>>(std::move(items));
    return value;
}

Value Value::make_mapping(Entries entries) {
    Value value;
    value.kind_ = Kind::mapping;
    for (const auto& [key, item] : entries) value.depth_ = std::max({value.depth_, key.depth_, item.depth_});
    check_depth(++value.depth_);
    value.payload_ = std::make_shared<Storage<Entries>>(std::move(entries));
    return value;
}

Value Value::make_object(std::shared_ptr<Object> instance) {
    Value value;
    value.kind_ = Kind::object;
    value.depth_ = instance->get_depth() + 1;
    check_depth(value.depth_);
    value.payload_ = std::move(instance);
    return value;
}

Value Value::make_markup(Text text) {
    Value value(std::move(text));
    value.is_markup_ = true;
    return value;
}

Value Value::make_big_integer(double nearest, Text digits) {
    Value value(nearest);
    value.text_ = std::move(digits);
    return value;
}

bool Value::is_truthy() const {
    if (is_number()) return get_number() != 0;
    if (is_string()) return !text_.empty();
    if (is_sequence()) return sequence_type_ == SequenceType::generator || !get_items().empty();
    if (is_mapping()) return !get_entries().empty();
    return is_object();
}

int64_t Value::get_integer() const {
    if (!is_integral()) throw_type_error("an integer");
    return integer_;
}

double Value::get_number() const {
    if (!is_number()) throw_type_error("a number");
    return is_integral() ? static_cast<double>(integer_) : floating_;
}

const Text& Value::get_text() const {
    if (!is_string()) throw_type_error("a string");
    return text_;
}

const Items& Value::get_items() const {
    if (!is_sequence()) throw_type_error("a list");
    return static_cast<const Storage<Items>*>(get_storage())->contents;
}

const Entries& Value::get_entries() const {
    if (!is_mapping()) throw_type_error("a mapping");
    return static_cast<const Storage<Entries>*>(get_storage())->contents;
}

Object& Value::get_object() const {
    if (!is_object()) throw_type_error("a macro or function");
    return *static_cast<Object*>(payload_.get());
}

const Value* Value::find(const Value& key) const {
    return find_entry(get_entries(), key);
}

std::string Value::describe() const {
    if (is_undefined() && text_.empty()) return "an undefined value";
    if (is_undefined()) return std::format("the undefined '{}'", utf8::truncate(text_.view(), 80));
    if (is_none()) return "none";
    if (is_number()) return kind_ == Kind::boolean ? "a boolean" : is_integral() ? "an integer" : "a float";
    if (is_string()) return "a string";
    if (is_sequence()) return sequence_type_ == SequenceType::tuple ? "a tuple" : "a list";
    return is_mapping() ? "a mapping" : std::format("a {}", get_object().get_type_name());
}

void Value::throw_type_error(std::string_view expected) const {
    throw_error("expected {}, got {}", expected, describe());
}

bool is_equal(const Value& left, const Value& right) {
    Budget::charge_steps(1);
    if (left.is_integral() && right.is_integral()) return left.get_integer() == right.get_integer();
    if (left.is_number() && right.is_number()) return left.get_number() == right.get_number();
    if (left.get_kind() != right.get_kind()) return false;
    if (left.is_string()) {
        if (left.get_text().size() != right.get_text().size()) return false;
        Budget::charge_scan(left.get_text().size());
        return left.get_text().view() == right.get_text().view();
    }
    if (left.is_sequence()) {
        const Items &a = left.get_items(), &b = right.get_items();
        return left.get_sequence_type() == right.get_sequence_type() && std::ranges::equal(a, b, is_equal);
    }
    if (left.is_mapping()) {
        const Entries& entries = left.get_entries();
        if (&entries == &right.get_entries()) return true;
        return entries.size() == right.get_entries().size() &&
               std::ranges::all_of(entries, [&right](const auto& entry) {
                   const Value* other = right.find(entry.first);
                   return other != nullptr && is_equal(entry.second, *other);
               });
    }
    return !left.is_object() || &left.get_object() == &right.get_object();
}

const Value* find_entry(const Entries& entries, const Value& key) {
    for (const auto& [entry_key, value] : entries) {
        if (is_equal(key, entry_key)) return &value;
    }
    return nullptr;
}

void set_entry(Entries& entries, const Value& key, Value value) {
    for (auto& [entry_key, existing_value] : entries) {
        if (!is_equal(key, entry_key)) continue;
        existing_value = std::move(value);
        return;
    }
    entries.emplace_back(key, std::move(value));
}

Value Object::call(const Arguments& /*arguments*/) {
    throw_error("a {} cannot be called", get_type_name());
}

}  // namespace runnel::jinja
