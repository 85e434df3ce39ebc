#pragma once

#include <climits>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

#include "base/json.h"

namespace runnel {

/// A value in a request or JSON file together with its path, so that errors can name the field. Missing and null values
/// are equivalent: they convert to false and have no members or items.
class JsonNode {
public:
    /// Returns the error message for a node that does not match `expected`, such as "a string".
    using ErrorFormatter = std::string (*)(const JsonNode& node, std::string_view expected);
    /// Returns "NAME must be EXPECTED, not VALUE".
    static std::string format_default_error(const JsonNode& node, std::string_view expected);

    /// See JsonOptions::stream_handlers.
    using StreamHandlers = std::map<std::string, std::function<void(std::string_view key, const JsonNode& value)>>;

    JsonNode() = default;
    /// `value` must outlive this node and its descendants, which inherit `formatter`.
    JsonNode(const Json* value, std::string name, ErrorFormatter formatter = format_default_error)
        : value_(value), name_(std::move(name)), formatter_(formatter) {}
    /// Parses a file and returns its root. The nodes share ownership of the document and report errors with reject().
    static JsonNode parse(std::string_view text, const std::string& source, const StreamHandlers& handlers = {});

    explicit operator bool() const { return get_json() != nullptr; }
    const Json* get_json() const;
    const std::string& get_name() const { return name_; }
    bool is_string() const;
    bool is_array() const;
    bool is_object() const;
    bool operator==(std::string_view text) const;

    JsonNode operator[](std::string_view key) const;
    /// Returns the member `key`. Unlike operator[], returns a missing node instead of throwing for a non-object.
    JsonNode find(std::string_view key) const;
    std::vector<JsonNode> get_items() const;
    std::vector<std::pair<std::string, JsonNode>> get_members() const;

    /// T is one of bool, int64_t, double and std::string.
    template <typename T>
    T as() const;

    template <typename T>
    T value_or(const T& fallback) const {
        return *this ? as<T>() : fallback;
    }

    /// Throws Error unless the value is an integer in [min, max]. Accepts 5.0, which some client languages send for 5.
    int64_t get_integer(int64_t min, int64_t max = INT_MAX) const;
    int get_integer_or(int fallback, int min, int max = INT_MAX) const {
        return *this ? get_integer(min, max) : fallback;
    }
    uint32_t get_count(uint32_t min = 1) const { return get_integer(min); }
    uint32_t get_count_or(uint32_t fallback, uint32_t min = 1) const { return *this ? get_count(min) : fallback; }
    float get_number_or(float fallback, double min, double max) const;

    /// Throws Error with the formatter's message for `expected` if `is_valid` is false.
    void check_value(bool is_valid, std::string_view expected) const;
    /// Throws Error with the message "SOURCE: NAME is VALUE, but REASON".
    [[noreturn]] void reject(std::string_view reason) const;

private:
    struct Document;

    JsonNode make_child(const Json* value, std::string name) const;

    std::shared_ptr<const Document> document_;
    const Json* value_ = nullptr;
    std::string name_;
    ErrorFormatter formatter_ = format_default_error;
};

/// Returns the first of `aliases` that has a value, or the first alias if none has.
JsonNode select_present(std::initializer_list<JsonNode> aliases);

}  // namespace runnel
