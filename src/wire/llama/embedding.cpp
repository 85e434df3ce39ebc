#include <nlohmann/json.hpp>

#include "wire/embedding_json.h"
#include "wire/llama/handlers.h"

namespace runnel::llama {

std::string handle_embedding(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const JsonNode input = select_present({request["content"], request["input"]});
    EmbedRequest embed_request = read_embed_request(service, request, input, service.get_options().retrieval);
    embed_request.allows_token_embeddings = true;

    JsonWriter out(writer.on_part);
    write_embeddings(service, embed_request, writer, out, [&](size_t index, std::span<float> vectors) {
        out.begin_object({{"index", index}}, "embedding");
        write_vectors(out, vectors, std::min<size_t>(service.get_info().retrieval.embedding_size, vectors.size()));
        out.end_object();
    });
    return out.take_text();
}

}  // namespace runnel::llama
