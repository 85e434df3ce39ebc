#include "grammar/parameter_types.h"

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "grammar/schema_document.h"
#include "grammar/schema_node_store.h"
#include "grammar/tags.h"

namespace runnel::grammar {
namespace {

constexpr unsigned boolean_types = types::true_value | types::false_value;

unsigned infer_types(char byte) {
    if (byte == '[' || byte == '{') return byte == '[' ? types::array : types::object;
    if (byte == 'n' || byte == 'N') return types::null;
    if (byte == 't' || byte == 'T' || byte == 'f' || byte == 'F') return boolean_types;
    return is_digit(byte) || byte == '-' ? types::number : 0;
}

/// Accepts integers of any length, unlike the JSON library.
bool is_integer_literal(std::string_view text) {
    if (text.starts_with('-')) text.remove_prefix(1);
    return !text.empty() && (text[0] != '0' || text.size() == 1) && std::ranges::all_of(text, is_digit);
}

}  // namespace

unsigned get_non_string_types(const SchemaNode& node) {
    unsigned mask = node.accepts_null ? types::null : 0;
    if (node.accepts_true || node.accepts_false) mask |= boolean_types;
    for (const NumberRule& rule : node.numbers) mask |= rule.is_integer() ? types::integer : types::number;
    if (std::ranges::any_of(node.arrays, is_satisfiable)) mask |= types::array;
    if (std::ranges::any_of(node.objects, is_satisfiable)) mask |= types::object;
    return mask;
}

ParameterTypes::ParameterTypes(const SchemaNode& arguments) {
    for (const ObjectRule& rule : arguments.objects) {
        for (const auto& property : rule.properties) declared_[property.name] |= get_non_string_types(*property.value);
        for (const AdditionalProperties& group : rule.additional) {
            if (group.value->strings.empty()) undeclared_ |= get_non_string_types(*group.value);
        }
    }
    if (arguments.objects.size() != 1) return;
    for (const Property& property : arguments.objects.front().properties) {
        if (property.value->strings.empty()) non_string_names_.insert(property.name);
    }
}

ParameterTypes::ParameterTypes(const ToolSchema& tool) {
    if (!tool.parameters) return;
    const MemoryScope memory_scope;
    try {
        const auto [schema, strict] = unwrap_schema(*tool.parameters, tool.strict);
        *this = ParameterTypes(SchemaNodeStore().add_schema(*schema, RootKind::Arguments, {.strict = strict}));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): too complex; the grammar then accepts any object too
    }
}

unsigned ParameterTypes::get_types(std::string_view name) const {
    const auto found = declared_.find(name);
    return found != declared_.end() ? found->second : undeclared_;
}

bool ParameterTypes::is_wrapper(std::string_view name) const {
    return std::ranges::contains(wrapper_keys, name) && !declared_.contains(name) && (undeclared_ & types::object) == 0;
}

std::optional<std::string_view> parse_typed_value(std::string_view text, unsigned types) {
    text = trim(text);
    const unsigned candidate_types = text.empty() ? 0 : infer_types(text[0]) & types;
    if (candidate_types == 0) return std::nullopt;
    if (text == "True") return "true";
    if (text == "False") return "false";
    if (text == "None") return "null";
    if (is_integer_literal(text)) return text;
    // The JSON library treats a NUL byte as the end of its input.
    if (text.contains('\0') || !Json::accept(text)) return std::nullopt;
    if (candidate_types != types::integer) return text;
    const auto number = Json::parse(text).get<double>();
    return number == std::trunc(number) ? std::optional(text) : std::nullopt;
}

bool may_be_typed_prefix(std::string_view text, unsigned types) {
    constexpr size_t max_word_size = 5;
    text = trim(text);
    const unsigned candidate_types = text.empty() ? types : infer_types(text[0]) & types;
    if (candidate_types == 0) return false;
    if (text.empty() || candidate_types == types::array || candidate_types == types::object) return true;
    return is_letter(text[0]) ? text.size() <= max_word_size : text.find_first_not_of("+-.0123456789Ee") == text.npos;
}

}  // namespace runnel::grammar
