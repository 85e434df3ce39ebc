#include "wire/embedding_json.h"

#include <format>
#include <ranges>

#include <nlohmann/json.hpp>

#include "base/format.h"
#include "base/text.h"
#include "wire/fields.h"

namespace runnel {
namespace {

TextInput read_text_input(const Service& service, const Json& value, const std::string& field) {
    if (value.is_string()) return value.get_ref<const std::string&>();
    JsonNode(&value, field).check_value(value.is_array(), "a string, a list of token ids, or a list of either");
    charge_memory(value.size() * sizeof(TokenId));
    std::vector<TokenId> tokens;
    tokens.reserve(value.size());
    const std::string name = "a token id in " + field;
    for (const Json& id : value) {
        if (id.is_number_integer() && id >= service.get_info().vocab_size) {
            throw_error(
                "{} is {}, but the model has {} tokens; ids from another tokenizer, such as those that LangChain's "
                "OpenAIEmbeddings sends without check_embedding_ctx_length=False, are not valid",
                name, dump_json(id), service.get_info().vocab_size);
        }
        tokens.push_back(read_token(service, id, name.c_str()));
    }
    return tokens;
}

/// An empty `name` selects no prompt.
std::string_view find_named_prompt(const Service& service, const JsonNode& name) {
    if (name == "") return {};
    const auto& prompts = service.get_info().retrieval.prompts;
    const auto found = prompts.find(name.as<std::string>());
    if (found != prompts.end()) return found->second;
    if (prompts.empty())
        throw_error("prompt_name is not supported: the model has no prompts; start each text with its prefix");
    throw_error("prompt_name must be one of {}", join_items(prompts | std::views::keys, ", "));
}

}  // namespace

void reject_tokenization_fields(const JsonNode& request) {
    for (const char* name : {"truncation_direction", "truncation_side"}) {
        request[name].check_value(to_lower(request[name].value_or<std::string>("right")) == "right", R"("right")");
    }
    if (request["truncate_prompt_tokens"])
        throw_error(R"(truncate_prompt_tokens is not supported; use "truncate": true)");
    if (!request["add_special_tokens"].value_or(true))
        throw_error("add_special_tokens must be true; token ids get no BOS");
}

EmbedRequest read_embed_request(const Service& service, const JsonNode& request, const JsonNode& input,
                                const RetrievalOptions& defaults) {
    service.get_info().require_embeddings();
    reject_tokenization_fields(request);
    EmbedRequest result{.get_field_name = make_field_namer(input),
                        .truncate = request["truncate"].value_or(defaults.truncate),
                        .norm = defaults.norm};
    if (const JsonNode normalize = request["normalize"]) result.norm = normalize.as<bool>() ? euclidean_norm : no_norm;
    result.norm = request["embd_normalize"].get_integer_or(result.norm, no_norm);
    if (const JsonNode name = request["prompt_name"]) result.prompt = find_named_prompt(service, name);
    if (const JsonNode dimensions = request["dimensions"]) result.dimensions = dimensions.get_count();
    const Json& value = *require_field(input).get_json();
    const bool is_list = value.is_array() && (value.empty() || !value.front().is_number());
    const std::span<const Json> texts = is_list ? value.get_ref<const Json::array_t&>() : std::span(&value, 1);
    if (texts.empty()) throw_error("{} must not be empty", input.get_name());
    charge_memory(texts.size() * sizeof(TextInput));
    result.texts.reserve(texts.size());
    for (const Json& text : texts) result.texts.push_back(read_text_input(service, text, input.get_name()));
    return result;
}

FieldNamer make_field_namer(const JsonNode& list) {
    return [list](size_t i) { return list.is_array() ? std::format("{}[{}]", list.get_name(), i) : list.get_name(); };
}

std::string serialize_vector(std::span<const float> values) {
    return std::format("[{}]", join_items(values, ","));
}

void write_vectors(JsonWriter& out, std::span<const float> vectors, size_t dimension) {
    out.write_array(std::views::iota(size_t{0}, vectors.size() / dimension),
                    [&](size_t row) { out.write_raw(serialize_vector(vectors.subspan(row * dimension, dimension))); });
}

int64_t write_embeddings(const Service& service, const EmbedRequest& request, const ResponseWriter& writer,
                         JsonWriter& out, const EmbeddingVisitor& write_item) {
    out.write_raw("[");
    const int64_t token_count = service.embed(request, writer.stop, [&](size_t index, std::span<float> vectors) {
        if (index > 0) out.write_raw(",");
        write_item ? write_item(index, vectors) : out.write_raw(serialize_vector(vectors));
    });
    out.write_raw("]");
    return token_count;
}

}  // namespace runnel
