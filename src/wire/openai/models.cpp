#include <nlohmann/json.hpp>

#include "wire/ollama/handlers.h"
#include "wire/openai/handlers.h"

namespace runnel::openai {

Json describe_model_name(const std::string& name, int64_t created) {
    return {{"id", name},
            {"aliases", Json::array({name})},
            {"tags", Json::array()},
            {"object", "model"},
            {"created", created},
            {"owned_by", "runnel"}};
}

Json describe_model(const Service& service) {
    constexpr int bpe_vocab_type = 2;  // LLAMA_VOCAB_TYPE_BPE in llama.cpp
    const ModelInfo& info = service.get_info();
    Json entry = describe_model_name(service.get_name(), service.get_created_time());
    if (!service.get_options().aliases.empty()) entry["aliases"] = service.get_options().aliases;
    entry["meta"] = {{"vocab_type", bpe_vocab_type}, {"n_vocab", info.vocab_size},
                     {"n_ctx", info.context_length}, {"n_ctx_train", info.trained_context_length},
                     {"n_embd", info.hidden_size},   {"n_params", info.parameter_count},
                     {"size", info.weight_bytes},    {"ftype", info.weight_type}};
    return entry;
}

std::string handle_list_models(const Service& service, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    // llama-server also lists the model in Ollama's format.
    Json ollama_entry = ollama::describe_model(service, service.get_name());
    ollama_entry["type"] = "model";
    ollama_entry["description"] = ollama_entry["parameters"] = "";
    ollama_entry["tags"] = Json::array();
    ollama_entry["capabilities"] =
        Json::array({service.get_info().kind == TextModelKind::Generator ? "completion" : "embedding"});
    if (service.get_info().vision) ollama_entry["capabilities"].push_back("multimodal");
    return dump_json({{"object", "list"},
                      {"data", Json::array({describe_model(service)})},
                      {"models", Json::array({ollama_entry})}});
}

std::string handle_get_model(const Service& service, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return dump_json(describe_model(service));
}

}  // namespace runnel::openai
