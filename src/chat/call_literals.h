#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Converts the literals of a tool call to JSON.
namespace runnel::call_literals {

/// Decodes the text between a string's quotes to valid UTF-8. Supports Python's escapes, plus `\/` if `json` is true.
/// An unknown or incomplete escape keeps its backslash.
std::string unescape(std::string_view raw, bool json);

/// Streaming form of `unescape`: decodes and removes the prefix of `raw` that no later byte can change.
std::string unescape_prefix(std::string_view& raw, bool json);

/// Escapes `text`, which must be valid UTF-8, for a JSON string. Adds no quotes.
std::string escape(std::string_view text);

/// Writes a JSON object at the end of a string.
class JsonObjectWriter {
public:
    /// `json` must outlive the writer.
    explicit JsonObjectWriter(std::string& json) : json_(&json), start_(json.size()) { json += '{'; }

    /// Starts a member. The caller then appends the member's value to `json`.
    void add_key(std::string key);
    size_t size() const { return members_.size(); }
    std::string_view get_last_key() const { return members_.back().key; }
    /// Returns the last value of `key`, which may be incomplete.
    std::optional<std::string_view> find_value(std::string_view key) const;

    /// Closes the object. A duplicate key keeps its first position and its last value. Returns false if there was one.
    bool close_object();

private:
    struct Member {
        std::string key;
        size_t begin;  ///< offset of the value
        size_t end = std::string::npos;
    };

    std::string_view get_value(const Member& member) const;

    std::string* json_;
    size_t start_;
    std::vector<Member> members_;
};

/// Returns the JSON for a number or a constant such as `True` or `null`, or nullopt for any other word.
std::optional<std::string> word_to_json(std::string_view word);

}  // namespace runnel::call_literals
