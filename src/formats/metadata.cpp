#include "formats/metadata.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <format>
#include <type_traits>

#include "base/error.h"
#include "base/utf8.h"

namespace runnel {
namespace {

template <typename T>
constexpr bool is_vector_type = false;
template <typename T>
constexpr bool is_vector_type<std::vector<T>> = true;

template <typename T>
constexpr bool is_text_type = std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view>;

template <typename T>
T read_raw(const char*& cursor) {
    T value;
    std::memcpy(&value, cursor, sizeof value);
    cursor += sizeof value;
    return value;
}

/// Reads the value at `cursor` as T and advances `cursor`. Requires can_convert_to<T>(type).
template <typename T>
T read_as(ValueType type, const char*& cursor) {
    if constexpr (is_text_type<T>) {
        const auto size = read_raw<uint64_t>(cursor);
        cursor += size;
        return T(cursor - size, size);
    } else {
        switch (type) {
            case ValueType::I8:
                return static_cast<T>(read_raw<int8_t>(cursor));  // NOLINT(bugprone-signed-char-misuse): a number
            case ValueType::U16:
                return static_cast<T>(read_raw<uint16_t>(cursor));
            case ValueType::I16:
                return static_cast<T>(read_raw<int16_t>(cursor));
            case ValueType::U32:
                return static_cast<T>(read_raw<uint32_t>(cursor));
            case ValueType::I32:
                return static_cast<T>(read_raw<int32_t>(cursor));
            case ValueType::U64:
                return static_cast<T>(std::min<uint64_t>(read_raw<uint64_t>(cursor), INT64_MAX));
            case ValueType::I64:
                return static_cast<T>(read_raw<int64_t>(cursor));
            case ValueType::F32:
                return static_cast<T>(read_raw<float>(cursor));
            case ValueType::F64:
                return static_cast<T>(read_raw<double>(cursor));
            default:
                return static_cast<T>(read_raw<uint8_t>(cursor));
        }
    }
}

template <typename T>
bool can_convert_to(ValueType type) {
    if (is_text_type<T> || type == ValueType::String) return is_text_type<T> && type == ValueType::String;
    if (std::is_same_v<T, bool> || type == ValueType::Bool) return std::is_same_v<T, bool> && type == ValueType::Bool;
    return std::is_same_v<T, double> || (type != ValueType::F32 && type != ValueType::F64);
}

template <typename T>
void check_value_type(const MetadataEntry& entry, bool is_array) {
    if (entry.is_array == is_array && (can_convert_to<T>(entry.type) || entry.count == 0)) return;
    const char* expected = is_text_type<T>             ? "text"
                           : std::is_same_v<T, bool>   ? "true or false"
                           : std::is_same_v<T, double> ? "a number"
                                                       : "an integer";
    throw_error("key {} must be {}{}, but it is {}", entry.key, is_array ? "an array with each element " : "", expected,
                format_value(entry));
}

template <typename T>
void append_value(MetadataEntry& entry, const T& value) {
    if constexpr (is_text_type<T>) {
        append_value(entry, uint64_t{value.size()});
        entry.bytes.insert(entry.bytes.end(), value.begin(), value.end());
    } else {
        entry.bytes.resize(entry.bytes.size() + sizeof value);
        std::memcpy(&entry.bytes[entry.bytes.size() - sizeof value], &value, sizeof value);
    }
}

template <typename T>
constexpr ValueType stored_type = is_text_type<T>              ? ValueType::String
                                  : std::is_same_v<T, bool>    ? ValueType::Bool
                                  : std::is_same_v<T, float>   ? ValueType::F32
                                  : std::is_same_v<T, int32_t> ? ValueType::I32
                                                               : ValueType::U32;

std::string quote_truncated(std::string_view text) {
    constexpr size_t max_bytes = 60;
    const std::string_view prefix = text.substr(0, max_bytes);
    std::string quoted = utf8::sanitize(prefix.substr(0, utf8::get_complete_size(prefix)));
    std::replace_if(quoted.begin(), quoted.end(), [](unsigned char c) { return c < ' '; }, ' ');
    return text.size() > max_bytes ? std::format("\"{}...\" ({} bytes)", quoted, text.size()) : '"' + quoted + '"';
}

std::string format_next_value(ValueType type, const char*& cursor) {
    if (type == ValueType::String) return quote_truncated(read_as<std::string_view>(type, cursor));
    if (type == ValueType::Bool) return read_as<bool>(type, cursor) ? "true" : "false";
    if (can_convert_to<int64_t>(type)) return std::to_string(read_as<int64_t>(type, cursor));
    return std::format("{:#g}", read_as<double>(type, cursor));
}

}  // namespace

size_t get_value_size(ValueType type) {
    constexpr std::array<size_t, 13> sizes{1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};
    return sizes.at(static_cast<size_t>(type));
}

template <typename T>
std::optional<T> Metadata::find(std::string_view key) const {
    const MetadataEntry* entry = find_entry(key);
    if (entry == nullptr) return std::nullopt;
    const char* cursor = entry->bytes.data();
    if constexpr (is_vector_type<T>) {
        check_value_type<typename T::value_type>(*entry, true);
        T values(entry->count);
        for (auto&& value : values) value = read_as<typename T::value_type>(entry->type, cursor);
        return values;
    } else {
        check_value_type<T>(*entry, false);
        return read_as<T>(entry->type, cursor);
    }
}

template <typename T>
void Metadata::set(std::string_view key, const T& value) {
    MetadataEntry entry{.key = std::string(key), .is_array = is_vector_type<T>};
    if constexpr (is_vector_type<T>) {
        entry.type = stored_type<typename T::value_type>;
        entry.count = value.size();
        for (const auto& element : value) append_value<typename T::value_type>(entry, element);
    } else {
        entry.type = stored_type<T>;
        append_value(entry, value);
    }
    set(std::move(entry));
}

void Metadata::set(MetadataEntry entry) {
    if (const MetadataEntry* existing = find_entry(entry.key)) {
        entries_[existing - entries_.data()] = std::move(entry);
    } else {
        entries_.push_back(std::move(entry));
    }
}

void Metadata::erase(std::string_view key) {
    std::erase_if(entries_, [key](const MetadataEntry& entry) { return entry.key == key; });
}

bool Metadata::is_array(std::string_view key) const {
    const MetadataEntry* entry = find_entry(key);
    return entry != nullptr && entry->is_array;
}

const MetadataEntry* Metadata::find_entry(std::string_view key) const {
    const auto found = std::ranges::find(entries_, key, &MetadataEntry::key);
    return found != entries_.end() ? &*found : nullptr;
}

std::string format_value(const MetadataEntry& entry) {
    const char* cursor = entry.bytes.data();
    if (!entry.is_array) return format_next_value(entry.type, cursor);
    const uint64_t shown_count = entry.type != ValueType::String && entry.count <= 64 ? entry.count : 3;
    std::string text = "[";
    for (uint64_t i = 0; i < std::min(shown_count, entry.count); ++i)
        text += (i > 0 ? ", " : "") + format_next_value(entry.type, cursor);
    return text + (entry.count > shown_count ? std::format(", ...] ({} values)", entry.count) : "]");
}

template std::optional<bool> Metadata::find(std::string_view) const;
template std::optional<int64_t> Metadata::find(std::string_view) const;
template std::optional<double> Metadata::find(std::string_view) const;
template std::optional<std::string> Metadata::find(std::string_view) const;
template std::optional<std::vector<bool>> Metadata::find(std::string_view) const;
template std::optional<std::vector<int64_t>> Metadata::find(std::string_view) const;
template std::optional<std::vector<double>> Metadata::find(std::string_view) const;
template std::optional<std::vector<std::string_view>> Metadata::find(std::string_view) const;

template void Metadata::set(std::string_view, const bool&);
template void Metadata::set(std::string_view, const uint32_t&);
template void Metadata::set(std::string_view, const int32_t&);
template void Metadata::set(std::string_view, const float&);
template void Metadata::set(std::string_view, const std::string&);
template void Metadata::set(std::string_view, const std::vector<bool>&);
template void Metadata::set(std::string_view, const std::vector<int32_t>&);
template void Metadata::set(std::string_view, const std::vector<float>&);
template void Metadata::set(std::string_view, const std::vector<std::string>&);

}  // namespace runnel
