#include "jinja/from_json.h"

#include <charconv>

#include <nlohmann/json.hpp>

#include "jinja/budget.h"

namespace runnel::jinja {
namespace {

Value from_digits(const std::string& digits) {
    double nearest = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), nearest);
    return Value::make_big_integer(nearest, Text(digits));
}

}  // namespace

Value from_json(const Json& json) {
    if (json.is_string()) return Text(json.get_ref<const std::string&>(), Trust::untrusted);
    if (json.is_boolean()) return json.get<bool>();
    if (json.is_binary()) return from_digits({json.get_binary().begin(), json.get_binary().end()});
    if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return from_digits(dump_json(json));
    if (json.is_number_integer()) return json.get<int64_t>();
    if (json.is_number()) return json.get<double>();
    if (json.is_array()) {
        check_item_count(json.size());
        Items items;
        items.reserve(json.size());
        for (const Json& item : json) items.push_back(from_json(item));
        return Value::make_sequence(std::move(items));
    }
    if (!json.is_object()) return nullptr;
    check_item_count(json.size());
    Entries entries;
    entries.reserve(json.size());
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
        entries.emplace_back(Text(key, Trust::untrusted), from_json(value));
    }
    return Value::make_mapping(std::move(entries));
}

Value from_json_text(std::string_view text, std::string_view source) {
    return from_json(parse_json(text, source, {.max_values = 4 * max_items, .preserves_big_integers = true}));
}

}  // namespace runnel::jinja
