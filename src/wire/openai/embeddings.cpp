#include <bit>

#include <nlohmann/json.hpp>
#include <openssl/evp.h>

#include "wire/embedding_json.h"
#include "wire/openai/handlers.h"

namespace runnel::openai {
namespace {

std::string serialize_base64(std::span<const float> values) {
    static_assert(std::endian::native == std::endian::little);
    std::string json((values.size_bytes() + 2) / 3 * 4 + 2, '"');
    EVP_EncodeBlock(reinterpret_cast<unsigned char*>(&json[1]), reinterpret_cast<const unsigned char*>(values.data()),
                    static_cast<int>(values.size_bytes()));
    json.back() = '"';  // overwrites the terminating NUL
    return json;
}

}  // namespace

std::string handle_embeddings(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const JsonNode input = select_present({request["input"], request["content"]});
    const EmbedRequest embed_request = read_embed_request(service, request, input, service.get_options().retrieval);
    const JsonNode format = request["encoding_format"];
    format.check_value(!format || format == "float" || format == "base64", "float or base64");

    JsonWriter out(writer.on_part);
    out.begin_object({{"object", "list"}, {"model", service.get_name()}}, "data");
    const int64_t token_count =
        write_embeddings(service, embed_request, writer, out, [&](size_t index, std::span<float> vector) {
            out.begin_object({{"object", "embedding"}, {"index", index}}, "embedding");
            out.write_raw(format == "base64" ? serialize_base64(vector) : serialize_vector(vector));
            out.end_object();
        });
    out.end_object({{"usage", {{"prompt_tokens", token_count}, {"total_tokens", token_count}}}});
    return out.take_text();
}

}  // namespace runnel::openai
