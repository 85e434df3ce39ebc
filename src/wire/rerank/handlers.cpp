#include "wire/rerank/handlers.h"

#include <nlohmann/json.hpp>

#include "wire/embedding_json.h"
#include "wire/random_id.h"
#include "wire/tei/handlers.h"

namespace runnel::rerank {
namespace {

std::string_view read_string_view(const JsonNode& node) {
    node.check_value(node.is_string(), "a string");
    return node.get_json()->get_ref<const std::string&>();
}

}  // namespace

RerankRequest read_request(const Service& service, const JsonNode& request, const JsonNode& documents) {
    service.get_info().require_reranker();
    reject_tokenization_fields(request);
    if (const JsonNode fields = request["rank_fields"])
        fields.check_value(*fields.get_json() == Json::array({"text"}), R"(["text"])");
    RerankRequest result{.query = read_string_view(request["query"]),
                         .get_field_name = make_field_namer(documents),
                         .truncate = request["truncate"].value_or(true)};
    if (const JsonNode limit = request["max_tokens_per_doc"]) result.max_document_tokens = limit.get_count();
    documents.check_value(documents.is_array() && !documents.get_json()->empty(), "a list of one or more texts");
    charge_memory(documents.get_json()->size() * sizeof(std::string_view));
    result.documents.reserve(documents.get_json()->size());
    for (const Json& value : *documents.get_json()) {
        const JsonNode document(&value, result.get_field_name(result.documents.size()));
        result.documents.push_back(read_string_view(document.is_object() ? document["text"] : document));
    }
    return result;
}

Ranking rank_top_n(const Service& service, const RerankRequest& rerank_request, const JsonNode& request,
                   const ResponseWriter& writer) {
    const size_t top_n = request["top_n"].get_count_or(INT_MAX, 0);
    Ranking ranking = service.rerank(rerank_request, writer.stop);
    ranking.documents.resize(std::min(ranking.documents.size(), top_n));
    if (!request["raw_scores"].value_or(false)) return ranking;
    for (RankedDocument& document : ranking.documents) document.score *= static_cast<float>(ranking.query_vector_count);
    return ranking;
}

std::string handle_rerank(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    if (request["texts"] && !request["documents"]) return tei::handle_rerank(service, request, writer);
    const RerankRequest rerank_request = read_request(service, request, request["documents"]);
    const bool returns_documents = request["return_documents"].value_or(false);
    const Ranking ranking = rank_top_n(service, rerank_request, request, writer);

    JsonWriter out(writer.on_part);
    out.begin_object({{"id", make_random_id("rerank-")},
                      {"model", service.get_name()},
                      {"object", "list"},
                      {"usage", {{"prompt_tokens", ranking.token_count}, {"total_tokens", ranking.token_count}}},
                      {"meta", {{"tokens", {{"input_tokens", ranking.token_count}}}}}},
                     "results");
    out.write_array(ranking.documents, [&](const RankedDocument& document) {
        out.begin_object({{"index", document.index}}, "relevance_score");
        out.write_value(document.score);
        if (returns_documents) {
            out.write_key("document");
            out.begin_object({}, "text");
            out.write_long_string(rerank_request.documents[document.index]);
            out.end_object();
        }
        out.end_object();
    });
    out.end_object();
    return out.take_text();
}

}  // namespace runnel::rerank
