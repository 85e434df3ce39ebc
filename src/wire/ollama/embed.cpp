#include <chrono>
#include <format>

#include <nlohmann/json.hpp>

#include "wire/embedding_json.h"
#include "wire/fields.h"
#include "wire/ollama/handlers.h"

namespace runnel::ollama {
namespace {

/// Clients send an empty input to load a model. Throws Error if the model does not support embeddings.
bool is_load_request(const Service& service, const JsonNode& input) {
    service.get_info().require_embeddings();
    return is_empty_field(input);
}

}  // namespace

std::string handle_embed(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const auto start_time = std::chrono::steady_clock::now();
    const auto model = request["model"].value_or(service.get_name());
    if (is_load_request(service, request["input"])) return dump_json({{"model", model}, {"embeddings", Json::array()}});
    const EmbedRequest embed_request = read_embed_request(service, request, request["input"], {.truncate = true});

    JsonWriter out(writer.on_part);
    out.begin_object({{"model", model}}, "embeddings");
    const int64_t token_count = write_embeddings(service, embed_request, writer, out);
    const std::chrono::nanoseconds duration = std::chrono::steady_clock::now() - start_time;
    out.end_object({{"total_duration", duration.count()}, {"load_duration", 0}, {"prompt_eval_count", token_count}});
    return out.take_text();
}

/// The legacy /api/embeddings route takes one text and does not normalize.
std::string handle_embeddings(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const JsonNode prompt = request["prompt"];
    if (is_load_request(service, prompt)) return R"({"embedding":[]})";
    prompt.check_value(prompt.is_string(), "a string");
    const auto embed_request = read_embed_request(service, request, prompt, {.norm = no_norm, .truncate = true});
    std::string response;
    service.embed(embed_request, writer.stop, [&](size_t /*index*/, std::span<float> vector) {
        response = std::format(R"({{"embedding":{}}})", serialize_vector(vector));
    });
    return response;
}

}  // namespace runnel::ollama
