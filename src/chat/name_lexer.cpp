#include "chat/name_lexer.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "grammar/lexical.h"

namespace runnel {

NameLexer NameLexer::from_tools(std::span<const grammar::ToolSchema> tools) {
    NameLexer lexer('(');
    for (const grammar::ToolSchema& tool : tools) lexer.declare_name(tool.name);
    return lexer;
}

NameLexer NameLexer::from_parameters(const grammar::ToolSchema* tool) {
    NameLexer lexer('=');
    if (tool != nullptr && tool->parameters != nullptr) lexer.declare_properties(*tool->parameters);
    return lexer;
}

void NameLexer::declare_name(std::string_view name) {
    if (std::ranges::all_of(name, grammar::is_name_byte)) return;
    if (grammar::is_valid_unquoted_name(name)) irregular_names_.push_back(name);
}

/// Declares the property names at every depth of `schema`, which avoids resolving `$ref`.
void NameLexer::declare_properties(const Json& schema) {
    if (!schema.is_structured()) return;
    for (auto member = schema.begin(); member != schema.end(); ++member) {
        const std::string_view keyword = schema.is_object() ? std::string_view(member.key()) : "";
        if (keyword == "properties" && member->is_object()) {
            for (const auto& [name, value] : member->get_ref<const Json::object_t&>()) declare_name(name);
        } else if (keyword == "required" && member->is_array()) {
            for (const Json& name : *member) {
                if (name.is_string()) declare_name(name.get_ref<const std::string&>());
            }
        }
        declare_properties(*member);
    }
}

std::optional<NameLexer::Result> NameLexer::push_byte(char byte) {
    const bool is_regular = terminator_ == '(' ? grammar::is_tool_name_byte(byte) : grammar::is_name_byte(byte);
    if (name_byte_count_ == text_.size() && is_regular) ++name_byte_count_;
    text_ += byte;
    if (name_byte_count_ == text_.size()) return std::nullopt;
    size_t size = name_byte_count_;
    for (const std::string_view name : irregular_names_) {
        if (name.starts_with(text_)) return std::nullopt;
        if (text_.starts_with(name) && (text_[name.size()] == terminator_ || grammar::is_space(text_[name.size()]))) {
            size = std::max(size, name.size());
        }
    }
    Result result{text_.substr(0, size), text_.substr(size)};
    text_.clear();
    name_byte_count_ = 0;
    return result;
}

}  // namespace runnel
