#include "wire/tei/handlers.h"

#include <nlohmann/json.hpp>

#include "wire/embedding_json.h"
#include "wire/rerank/handlers.h"

namespace runnel::tei {

std::string handle_embed(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const EmbedRequest embed_request = read_embed_request(service, request, request["inputs"], {.truncate = true});
    JsonWriter out(writer.on_part);
    write_embeddings(service, embed_request, writer, out);
    return out.take_text();
}

std::string handle_rerank(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const RerankRequest rerank_request = rerank::read_request(service, request, request["texts"]);
    const bool returns_text = request["return_text"].value_or(false);
    const Ranking ranking = rerank::rank_top_n(service, rerank_request, request, writer);

    JsonWriter out(writer.on_part);
    out.write_array(ranking.documents, [&](const RankedDocument& document) {
        out.begin_object({{"index", document.index}}, "score");
        out.write_value(document.score);
        if (returns_text) {
            out.write_key("text");
            out.write_long_string(rerank_request.documents[document.index]);
        }
        out.end_object();
    });
    return out.take_text();
}

std::string serialize_failure(const Failure& failure) {
    const char* const type = failure.status == 429 ? "Overloaded" : failure.status < 500 ? "Validation" : "Backend";
    return dump_json({{"error", failure.message}, {"error_type", type}});
}

}  // namespace runnel::tei
