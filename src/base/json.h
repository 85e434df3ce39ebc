#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace runnel {

/// A JSON value that preserves key order, which prompts depend on. Key lookup is linear in the object's size. Headers
/// use only this declaration; a source file that needs the definition includes <nlohmann/json.hpp>.
using Json = nlohmann::ordered_json;

constexpr int max_json_depth = 128;

struct JsonOptions {
    size_t max_values = SIZE_MAX;  ///< each parsed value can use about 100 bytes
    /// If true, an integer wider than 64 bits is stored as a binary value of its digits, not as the nearest float.
    bool preserves_big_integers = false;
    /// Callbacks keyed by a container's dotted path, such as "model.vocab". Each receives the container's elements
    /// during parsing (array items with an empty key), and the container stays empty.
    std::map<std::string, std::function<void(std::string_view key, const Json& value)>> stream_handlers;
};

/// Throws Error, naming `source` ("the request body", a file name), for invalid syntax or UTF-8, or if max_json_depth
/// or max_values is exceeded. A duplicate key keeps its first position and last value, as in Python. An escaped lone
/// surrogate, which clients produce by truncating a string, becomes U+FFFD.
Json parse_json(std::string_view text, std::string_view source, const JsonOptions& options = {});

/// Returns true if the only syntax error in `text` is an unexpected end of input.
bool is_truncated_json(std::string_view text);

/// Clears `value` bottom-up without allocating. The nlohmann destructor allocates in proportion to the tree size and
/// terminates the process if that allocation fails.
void clear_recursively(Json& value) noexcept;

/// Serializes `value` without whitespace, replacing invalid UTF-8 with U+FFFD.
std::string dump_json(const Json& value);

}  // namespace runnel
