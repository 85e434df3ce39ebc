#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jinja/text.h"

namespace runnel::jinja {

class Value;
class Object;
struct Arguments;

using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

/// The Python type of a sequence, which determines its repr, equality and truthiness. `group` is the (grouper, list)
/// pair that the groupby filter yields.
enum class SequenceType : char { list, tuple, generator, dict_keys, dict_values, dict_items, group };

/// A Python value in a template. Values are cheap to copy and, except for objects, immutable.
class Value {
public:
    enum class Kind : char { undefined, none, boolean, integer, floating, string, sequence, mapping, object };

    Value() = default;
    Value(std::nullptr_t) : kind_(Kind::none) {}
    template <std::integral T>
    Value(T number)
        : kind_(std::same_as<T, bool> ? Kind::boolean : Kind::integer), integer_(static_cast<int64_t>(number)) {}
    Value(double number) : kind_(Kind::floating), floating_(number) {}
    Value(Text text) : kind_(Kind::string), text_(std::move(text)) {}
    Value(const char* literal) : Value(Text(literal)) {}

    static Value make_undefined(Text name);
    static Value make_sequence(Items items, SequenceType type = SequenceType::list);
    /// The keys of `entries` must be unique; see `set_entry`.
    static Value make_mapping(Entries entries);
    /// Returns a list or mapping, nested at most `depth` levels, that `factory` builds on first access.
    static Value make_deferred(Kind kind, int depth, std::function<Value()> factory);
    static Value make_object(std::shared_ptr<Object> instance);
    /// Returns a string marked as safe HTML. Strings concatenated with it are escaped.
    static Value make_markup(Text text);
    /// Returns an integer wider than 64 bits, which prints as `digits` and otherwise behaves as the float `nearest`.
    static Value make_big_integer(double nearest, Text digits);

    Kind get_kind() const { return kind_; }
    bool is_undefined() const { return kind_ == Kind::undefined; }
    bool is_none() const { return kind_ == Kind::none; }
    bool is_integral() const { return kind_ == Kind::boolean || kind_ == Kind::integer; }
    bool is_number() const { return is_integral() || kind_ == Kind::floating; }
    bool is_string() const { return kind_ == Kind::string; }
    bool is_markup() const { return is_markup_; }
    bool is_sequence() const { return kind_ == Kind::sequence; }
    bool is_mapping() const { return kind_ == Kind::mapping; }
    bool is_object() const { return kind_ == Kind::object; }
    bool is_truthy() const;

    // These accessors throw Error if the value has a different kind.
    int64_t get_integer() const;
    double get_number() const;
    const Text& get_text() const;
    const Items& get_items() const;
    const Entries& get_entries() const;
    Object& get_object() const;

    SequenceType get_sequence_type() const { return sequence_type_; }
    /// Returns the digits of a big integer, or an empty text for other numbers.
    const Text& get_digits() const { return text_; }

    /// Returns the value of `key` in this mapping, or null.
    const Value* find(const Value& key) const;

    /// Returns the nesting depth, which is limited to max_nesting_depth to bound recursion.
    int get_depth() const { return depth_; }

    /// Returns a description for error messages: "a string", "none", "the undefined 'x'".
    std::string describe() const;

    /// Throws Error naming `expected`, such as "a string", and the actual kind of this value.
    [[noreturn]] void throw_type_error(std::string_view expected) const;

private:
    template <typename T>
    struct Storage;
    struct Deferred;

    const void* get_storage() const;

    Kind kind_ = Kind::undefined;
    SequenceType sequence_type_ = SequenceType::list;
    bool is_markup_ = false;
    bool is_deferred_ = false;
    int depth_ = 0;
    union {
        int64_t integer_ = 0;
        double floating_;
    };
    Text text_;                      ///< a string, the name of an undefined value, or a big integer's digits
    std::shared_ptr<void> payload_;  ///< Storage<Items>, Storage<Entries>, Deferred or Object
};

/// Implements Python's `==`.
bool is_equal(const Value& left, const Value& right);

/// Replaces the value of `key`, or appends a new entry.
void set_entry(Entries& entries, const Value& key, Value value);

const Value* find_entry(const Entries& entries, const Value& key);

/// Base class of values with identity: namespaces, loops, macros and functions.
class Object {
public:
    Object() = default;
    virtual ~Object() = default;
    Object(const Object&) = delete;
    Object& operator=(const Object&) = delete;

    virtual std::string_view get_type_name() const = 0;
    /// Returns the nesting depth of the values that this object owns.
    virtual int get_depth() const { return 0; }
    virtual bool is_callable() const { return false; }
    /// `self` is the value that holds this object.
    virtual Value get_attribute(const Value& /*self*/, const Text& name) { return Value::make_undefined(name); }
    virtual Value call(const Arguments& arguments);
};

}  // namespace runnel::jinja
