#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace runnel {

/// The enumerator values are the GGUF value type IDs.
enum class ValueType : uint32_t { U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64 };

/// Returns the size of one value in bytes; for a string, the size of its length prefix.
size_t get_value_size(ValueType type);

/// A key and its value in GGUF encoding, so that rewriting a file is lossless.
struct MetadataEntry {
    std::string key;
    ValueType type = ValueType::U32;  ///< the element type if is_array; never Array
    bool is_array = false;
    uint64_t count = 1;
    std::vector<char> bytes;  ///< `count` encoded values; a string is a 64-bit length followed by its bytes
};

/// A model's GGUF key-value metadata.
///
/// For find and get, T is bool, int64_t (any stored integer), double (any stored number), std::string, or a std::vector
/// of the first three or of std::string_view (views into this object). A type mismatch throws Error naming the key.
class Metadata {
public:
    template <typename T>
    std::optional<T> find(std::string_view key) const;

    /// Throws Error if `key` is missing.
    template <typename T>
    T get(std::string_view key) const {
        if (std::optional<T> value = find<T>(key)) return *std::move(value);
        throw_error("key {} is missing", key);
    }

    bool contains(std::string_view key) const { return find_entry(key) != nullptr; }
    bool is_array(std::string_view key) const;

    /// Adds or replaces a key. T is one of bool, uint32_t, int32_t, float and std::string, or a std::vector of
    /// bool, int32_t, float or std::string.
    template <typename T>
    void set(std::string_view key, const T& value);
    void set(std::string_view key, const char* value) { set(key, std::string(value)); }
    void set(MetadataEntry entry);

    void erase(std::string_view key);

    /// Returns the entries in insertion order.
    const std::vector<MetadataEntry>& get_entries() const { return entries_; }

private:
    const MetadataEntry* find_entry(std::string_view key) const;

    std::vector<MetadataEntry> entries_;
};

/// Formats the value for display, truncating long strings and arrays.
std::string format_value(const MetadataEntry& entry);

}  // namespace runnel
