#pragma once

#include "base/json_node.h"
#include "service/service.h"

// Field readers shared by the wire formats. Each throws Error for an invalid field, and for an unsupported field that
// would change the result. Returned views and pointers refer to the request's JSON.
namespace runnel {

/// Returns true if `field` is missing, null, "" or [].
bool is_empty_field(const JsonNode& field);
/// Returns true if `field` is empty, false or 0. Clients send such values for features that they do not use.
bool is_unused_field(const JsonNode& field);

JsonNode require_field(JsonNode field);
std::string require_nonempty_string(const JsonNode& node);
std::optional<std::string> read_optional_id(const JsonNode& node);  ///< nullopt unless `node` is a string
/// Returns the items of an array of objects. Their error messages quote the start of the invalid value.
std::vector<JsonNode> read_object_array(const JsonNode& array);

/// Overrides `settings` with the request's sampling and limit fields, under OpenAI's and llama-server's names.
void read_settings(const Service& service, const JsonNode& request, GenerationSettings& settings);
/// Returns the default chat with the settings of `request` and then of Ollama's `options` applied, for a wire format
/// with one choice and separate reasoning.
ChatRequest read_single_choice_chat(const Service& service, const JsonNode& request, const JsonNode& options = {});
/// Returns one scale per adapter from a list of {id, scale}. Unlisted adapters get 0.
std::vector<float> read_adapter_scales(const Service& service, const JsonNode& list);
/// Reads a token ID. `field` is the name of `value` in error messages.
TokenId read_token(const Service& service, const Json& value, const char* field);

constexpr int max_chat_top_logprobs = 20;
constexpr int max_text_top_logprobs = 100;

/// Reads the output format fields of every wire format, from `request` and from Ollama's `options`, so that no route
/// ignores one. Throws Error if two fields disagree.
std::optional<ResponseFormat> read_output_format(const JsonNode& request, const JsonNode& options = {});
bool is_strict(const JsonNode& object);
ResponseFormat make_schema_format(const JsonNode& schema, bool strict, std::string field);
ResponseFormat make_json_object_format();

/// Reads an object with `name`, an optional `strict`, and an optional schema under schema_key.
grammar::ToolSchema read_tool_schema(const JsonNode& function, std::string_view schema_key = "parameters");

/// Removes the tools that are not in `names`. Throws Error if a name matches no tool.
void restrict_tools(const std::vector<std::string>& names, StructuredOutputOptions& options);
/// Reads "auto" (the default), "none" or "required".
void read_tool_mode(const JsonNode& mode, StructuredOutputOptions& options);
/// Constrains the output to exactly one call of the tool `name`.
void force_tool_call(const std::string& name, StructuredOutputOptions& options);

}  // namespace runnel
