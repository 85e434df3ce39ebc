#include "base/json_node.h"

#include <cmath>
#include <format>
#include <type_traits>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/format.h"
#include "base/request_memory.h"

namespace runnel {

// NOLINTNEXTLINE(bugprone-exception-escape): the library's own constructor and destructor are reported
struct JsonNode::Document {
    std::string source;
    Json root;
};

std::string JsonNode::format_default_error(const JsonNode& node, std::string_view expected) {
    constexpr size_t max_quoted_bytes = 40;
    const size_t text_size = node.is_string() ? node.value_->get_ref<const std::string&>().size() : 0;
    const std::string value = !node                          ? "null"
                              : node.value_->is_structured() ? std::format("an {}", node.value_->type_name())
                              : text_size > max_quoted_bytes ? std::format("a string of {} bytes", text_size)
                                                             : dump_json(*node.value_);
    return std::format("{} must be {}, not {}", node.name_, expected, value);
}

JsonNode JsonNode::parse(std::string_view text, const std::string& source, const StreamHandlers& handlers) {
    const auto document = std::make_shared<Document>(Document{source, nullptr});
    JsonNode root(&document->root, "", [](const JsonNode& node, std::string_view expected) -> std::string {
        node.reject(std::format("it must be {}", expected));
    });
    root.document_ = document;
    JsonOptions options{.max_values = 1 << 22};  // the largest LFM tokenizer.json has about a million values
    for (const auto& handler : handlers) {
        options.stream_handlers[handler.first] = [&](std::string_view key, const Json& value) {
            handler.second(key, root.make_child(&value, handler.first + "[]"));
        };
    }
    document->root = parse_json(text.substr(0, text.find('\0')), source, options);  // some headers are NUL-padded
    return root;
}

const Json* JsonNode::get_json() const {
    return value_ != nullptr && !value_->is_null() ? value_ : nullptr;
}
bool JsonNode::is_string() const {
    return *this && value_->is_string();
}
bool JsonNode::is_array() const {
    return *this && value_->is_array();
}
bool JsonNode::is_object() const {
    return *this && value_->is_object();
}
bool JsonNode::operator==(std::string_view text) const {
    return is_string() && value_->get_ref<const std::string&>() == text;
}

JsonNode JsonNode::make_child(const Json* value, std::string name) const {
    JsonNode node(value, std::move(name), formatter_);
    node.document_ = document_;
    return node;
}

JsonNode JsonNode::operator[](std::string_view key) const {
    check_value(!*this || is_object(), "an object");
    return find(key);
}

JsonNode JsonNode::find(std::string_view key) const {
    const Json* member = nullptr;
    if (is_object()) {
        if (const auto found = value_->find(std::string(key)); found != value_->end()) member = &*found;
    }
    return make_child(member, (name_.empty() ? "" : name_ + '.').append(key));
}

std::vector<JsonNode> JsonNode::get_items() const {
    std::vector<JsonNode> nodes;
    if (!*this) return nodes;
    check_value(is_array(), "an array");
    charge_memory(value_->size() * (sizeof(JsonNode) + name_.size()));
    nodes.reserve(value_->size());
    for (const Json& item : *value_) nodes.push_back(make_child(&item, std::format("{}[{}]", name_, nodes.size())));
    return nodes;
}

std::vector<std::pair<std::string, JsonNode>> JsonNode::get_members() const {
    std::vector<std::pair<std::string, JsonNode>> nodes;
    if (!*this) return nodes;
    check_value(is_object(), "an object");
    for (const auto& [key, value] : value_->get_ref<const Json::object_t&>())
        nodes.emplace_back(key, make_child(&value, name_.empty() ? key : name_ + '.' + key));
    return nodes;
}

template <typename T>
T JsonNode::as() const {
    if constexpr (std::is_same_v<T, int64_t>) {
        const double number = *this && value_->is_number() ? value_->get<double>() : NAN;
        check_value(number == std::trunc(number) && std::abs(number) < 0x1p53, "an integer");
    }
    if constexpr (std::is_same_v<T, bool>) check_value(*this && value_->is_boolean(), "true or false");
    if constexpr (std::is_same_v<T, double>) check_value(*this && value_->is_number(), "a number");
    if constexpr (std::is_same_v<T, std::string>) check_value(is_string(), "a string");
    if constexpr (std::is_same_v<T, std::string>) charge_memory(value_->get_ref<const std::string&>().size());
    return value_->get<T>();
}

template bool JsonNode::as() const;
template int64_t JsonNode::as() const;
template double JsonNode::as() const;
template std::string JsonNode::as() const;

int64_t JsonNode::get_integer(int64_t min, int64_t max) const {
    const double number = *this && value_->is_number() ? value_->get<double>() : NAN;
    if (number != std::trunc(number) || number < static_cast<double>(min) || number > static_cast<double>(max))
        check_value(false, std::format("an integer from {} to {}", min, max));
    return static_cast<int64_t>(number);
}

float JsonNode::get_number_or(float fallback, double min, double max) const {
    if (!*this) return fallback;
    check_value(value_->is_number() && as<double>() >= min && as<double>() <= max,
                std::format("a number from {} to {}", format_float(min), format_float(max)));
    return value_->get<float>();
}

void JsonNode::check_value(bool is_valid, std::string_view expected) const {
    if (!is_valid) throw Error(formatter_(*this, expected));
}

void JsonNode::reject(std::string_view reason) const {
    constexpr size_t max_shown_bytes = 160;
    std::string text = value_ == nullptr ? "missing" : value_->dump(-1, ' ', true);
    if (text.size() > max_shown_bytes) text = text.substr(0, max_shown_bytes) + "...";
    throw_error("{}: {} is {}, but {}", document_ ? document_->source : "settings",
                name_.empty() ? "the content" : name_, text, reason);
}

JsonNode select_present(std::initializer_list<JsonNode> aliases) {
    for (const JsonNode& node : aliases) {
        if (node) return node;
    }
    return *aliases.begin();
}

}  // namespace runnel
