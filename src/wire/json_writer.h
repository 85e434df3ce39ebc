#pragma once

#include <utility>

#include "base/json.h"
#include "base/request_memory.h"

namespace runnel {

/// Serializes JSON incrementally without building a tree, which takes seven times the memory for a long array.
class JsonWriter {
public:
    using PartSink = std::function<void(const std::string& part)>;

    /// If on_part is set, the buffered text is flushed to it whenever the buffer reaches 4 MiB.
    explicit JsonWriter(PartSink on_part = {}) : on_part_(std::move(on_part)) {}

    void write_value(const Json& json) { append(dump_json(json)); }
    void write_raw(std::string_view serialized_json) { append(serialized_json); }
    /// Writes a JSON string, replacing invalid UTF-8 with U+FFFD.
    void write_long_string(std::string_view bytes);

    /// Starts an object with `members`, followed by `key`, whose value the caller writes next.
    void begin_object(const Json& members, std::string_view key);
    /// Starts another member, whose value the caller writes next.
    void write_key(std::string_view name);
    /// Writes `members` and ends the object.
    void end_object(const Json& members);
    void end_object() { append("}"); }

    /// Writes an array, calling write_item to write one value for each of `items`.
    template <typename Items, typename WriteItem>
    void write_array(Items&& items, const WriteItem& write_item) {
        append("[");
        for (bool is_first = true; auto&& item : items) {
            if (!std::exchange(is_first, false)) append(",");
            write_item(item);
        }
        append("]");
    }

    /// Returns the text that has not been flushed to on_part.
    std::string take_text() { return std::move(text_); }

private:
    void append(std::string_view text);

    MemoryScope memory_scope_;
    PartSink on_part_;
    std::string text_;
};

using ValueWriter = std::function<void(JsonWriter&)>;

}  // namespace runnel
