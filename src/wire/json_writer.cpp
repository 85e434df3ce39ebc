#include "wire/json_writer.h"

#include <format>

#include <nlohmann/json.hpp>

#include "base/utf8.h"

namespace runnel {

void JsonWriter::write_long_string(std::string_view bytes) {
    constexpr size_t slice_bytes = size_t{64} << 10;
    append("\"");
    while (!bytes.empty()) {
        const size_t size =
            bytes.size() <= slice_bytes ? bytes.size() : utf8::get_complete_size(bytes.substr(0, slice_bytes));
        const std::string quoted = dump_json(utf8::sanitize(bytes.substr(0, size)));
        append(std::string_view(quoted).substr(1, quoted.size() - 2));
        bytes.remove_prefix(size);
    }
    append("\"");
}

void JsonWriter::begin_object(const Json& members, std::string_view key) {
    const std::string object = members.empty() ? "{}" : dump_json(members);
    append(std::string_view(object).substr(0, object.size() - 1));
    append(std::format("{}\"{}\":", members.empty() ? "" : ",", key));
}

void JsonWriter::write_key(std::string_view name) {
    append(std::format(",\"{}\":", name));
}

void JsonWriter::end_object(const Json& members) {
    append(members.empty() ? "}" : dump_json(members).replace(0, 1, ","));
}

void JsonWriter::append(std::string_view text) {
    constexpr size_t flush_bytes = size_t{4} << 20;
    if (on_part_ && text_.size() >= flush_bytes) {
        on_part_(text_);
        text_.clear();
    }
    append_charged(text_, text);
}

}  // namespace runnel
