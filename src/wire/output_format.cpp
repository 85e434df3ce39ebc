// Implements read_output_format (fields.h).
#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "wire/fields.h"

namespace runnel {
namespace {

/// Returns whether `format` accepts any JSON object.
bool is_generic_json(const ResponseFormat& format) {
    return format.schema != nullptr &&
           (*format.schema == Json::object() || *format.schema == *make_json_object_format().schema);
}

/// A schema takes precedence over a request for any JSON.
void add_format(ResponseFormat added, std::optional<ResponseFormat>& result) {
    const bool are_schemas = result && result->schema != nullptr && added.schema != nullptr;
    if (!result || (are_schemas && is_generic_json(*result))) {
        result = std::move(added);
    } else if (are_schemas && *result->schema == *added.schema) {
        result->strict |= added.strict;
    } else if (are_schemas && !is_generic_json(added)) {
        throw_error("{} and {} have different schemas", result->field_name, added.field_name);
    } else if (!are_schemas) {
        throw_error("{} cannot be used together with {}", added.field_name, result->field_name);
    }
}

/// Reads an object with a `type`. Its `schema` and `strict` are either direct members or inside `json_schema`.
void read_typed_format(const JsonNode& format, bool is_always_strict, std::optional<ResponseFormat>& result) {
    const JsonNode type = format.find("type");
    const JsonNode nested = format.find("json_schema");
    const JsonNode schema = select_present({nested.find("schema"), format.find("schema")});
    if (type == "text" && schema) throw_error(R"({} has a schema, but its type is "text")", format.get_name());
    if (!format || type == "text" || *format.get_json() == Json::object()) return;
    if (type != "json_schema" && type != "json_object") {
        throw_error(R"({}.type must be "text", "json_object" or "json_schema", got {})", format.get_name(),
                    utf8::truncate(type ? dump_json(*type.get_json()) : "nothing", 200));
    }
    if (schema) {
        const bool strict = is_always_strict || is_strict(nested) || is_strict(format);
        return add_format(make_schema_format(schema, strict, schema.get_name()), result);
    }
    if (type == "json_schema" || nested) throw_error("{}.schema is missing", (nested ? nested : format).get_name());
    add_format({.schema = make_json_object_format().schema, .field_name = format.get_name()}, result);
}

void read_format_fields(const JsonNode& request, std::optional<ResponseFormat>& result) {
    for (const char* name : {"guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs",
                             "structural_tag", "regex", "ebnf"}) {
        if (!is_unused_field(request[name]) && !request[name].get_json()->empty()) {
            throw_error("{} is not supported, and ignoring it would change the result", request[name].get_name());
        }
    }
    // llama-server clients that always send both json_schema and grammar use {} for no schema.
    const JsonNode schema = request["json_schema"];
    if (schema && !(request["grammar"] && *schema.get_json() == Json::object())) {
        add_format(make_schema_format(schema, false, schema.get_name()), result);
    }
    read_typed_format(request["response_format"], false, result);
    for (const std::string_view name : {"text", "output_config"}) {
        const JsonNode parent = request[name];
        if (parent.find("schema")) throw_error("{0}.schema must be inside {0}.format", parent.get_name());
        read_typed_format(parent.find("format"), name == "output_config", result);
    }
    read_typed_format(request["output_format"], true, result);
    if (const JsonNode format = request["format"]; !is_unused_field(format)) {
        format.check_value(format == "json" || format.is_object(), R"("json" or a schema)");
        const Json* value = format.is_object() ? format.get_json() : make_json_object_format().schema;
        add_format({.schema = value, .field_name = format.get_name()}, result);
    }
    if (const JsonNode grammar = request["grammar"]; !is_unused_field(grammar)) {
        grammar.check_value(grammar.is_string(), "a string");
        const auto& gbnf = grammar.get_json()->get_ref<const std::string&>();
        add_format({.field_name = grammar.get_name(), .gbnf = gbnf}, result);
    }
}

}  // namespace

std::optional<ResponseFormat> read_output_format(const JsonNode& request, const JsonNode& options) {
    std::optional<ResponseFormat> result;
    read_format_fields(request, result);
    read_format_fields(options, result);
    return result;
}

}  // namespace runnel
