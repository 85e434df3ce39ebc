#include "wire/pool_handlers.h"

#include <nlohmann/json.hpp>

#include "hub/http_client.h"
#include "wire/fields.h"
#include "wire/llama/handlers.h"
#include "wire/ollama/handlers.h"
#include "wire/openai/handlers.h"

namespace runnel::pool {
namespace {

Json serialize_model_status(const ModelPool::ModelStatus& status) {
    const auto& [source, is_loading, has_failed, service, expires_at] = status;
    Json entry = service ? openai::describe_model(*service) : openai::describe_model_name(source.name, 0);
    entry["aliases"] = source.aliases;
    entry["status"] = {{"value", service ? "loaded" : is_loading ? "loading" : "unloaded"}};
    if (has_failed && !service && !is_loading) entry["status"]["failed"] = true;
    Json inputs = Json::array({"text"});
    if (service ? service->get_info().vision.has_value() : source.has_vision) inputs.push_back("image");
    entry["architecture"] = {{"input_modalities", inputs}, {"output_modalities", Json::array({"text"})}};
    return entry;
}

ModelDescription require_description(ModelPool& pool, const ModelSource& source) try {
    return pool.read_description(source.name);
} catch (const Error& error) {
    throw_error("the model \"{}\" is not loaded, and its files cannot be read: {}", source.name, error.what());
}

/// Returns a placeholder for a model that is corrupt or not yet downloaded, so that it is still listed.
ModelDescription get_listed_description(ModelPool& pool, const ModelSource& source) try {
    return pool.read_description(source.name);
} catch (const std::runtime_error&) {
    return {.path = source.path, .architecture = "unknown", .weight_type = "unknown"};
}

}  // namespace

std::string handle_health(ModelPool& /*pool*/, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return llama::health_response;
}

std::string handle_version(ModelPool& /*pool*/, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return ollama::version_response;
}

std::string handle_list_models(ModelPool& pool, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    Json data = Json::array();
    for (const ModelPool::ModelStatus& status : pool.list_models()) data.push_back(serialize_model_status(status));
    return dump_json({{"object", "list"}, {"data", data}});
}

std::string handle_get_model(ModelPool& pool, const JsonNode& /*request*/, const ResponseWriter& writer) {
    constexpr std::string_view path_prefix = "/v1/models/";
    return dump_json(serialize_model_status(pool.get_status(unescape_url(writer.path.substr(path_prefix.size())))));
}

std::string handle_tags(ModelPool& pool, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    Json entries = Json::array();
    // Headers are read after the leases are released, so that slow reads do not block eviction.
    std::vector<const ModelSource*> sources;
    for (const ModelPool::ModelStatus& status : pool.list_models()) {
        sources.push_back(&status.source);
        entries.push_back(status.service ? ollama::describe_tagged_model(*status.service) : Json());
    }
    for (size_t i = 0; i < sources.size(); ++i) {
        if (entries[i].is_null())
            entries[i] = ollama::describe_unloaded_model(sources[i]->name, get_listed_description(pool, *sources[i]));
    }
    return dump_json({{"models", entries}});
}

std::string handle_ps(ModelPool& pool, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    Json loaded = Json::array();
    for (const ModelPool::ModelStatus& status : pool.list_models()) {
        if (!status.service) continue;
        loaded.push_back(ollama::describe_running_model(*status.service));
        if (status.expires_at == ModelPool::Clock::time_point::max()) continue;
        const auto ttl = std::chrono::ceil<std::chrono::seconds>(status.expires_at - ModelPool::Clock::now());
        loaded.back()["expires_at"] = ollama::format_rfc3339(std::time(nullptr) + std::max<int64_t>(ttl.count(), 0));
    }
    return dump_json({{"models", loaded}});
}

std::string handle_load(ModelPool& pool, const JsonNode& request, const ResponseWriter& /*writer*/) {
    pool.load_model(require_nonempty_string(request["model"]));
    return R"({"success":true})";
}

std::string handle_unload(ModelPool& pool, const JsonNode& request, const ResponseWriter& writer) {
    pool.unload_model(require_nonempty_string(request["model"]), writer.stop);
    return R"({"success":true})";
}

std::string report_metrics(ModelPool& /*pool*/, const ModelSource& /*source*/) {
    return llama::format_metrics({});
}

std::string report_plain_metrics(ModelPool& /*pool*/, const ModelSource& /*source*/) {
    return llama::format_plain_metrics({});
}

std::string report_props(ModelPool& pool, const ModelSource& source) {
    const ModelDescription description = require_description(pool, source);
    return dump_json(
        {{"default_generation_settings", {{"n_ctx", description.context_length}, {"params", Json::object()}}},
         {"total_slots", 0},
         {"model_alias", source.name},
         {"model_path", description.path.string()},
         {"modalities", {{"vision", description.has_vision}, {"audio", false}}},
         {"chat_template", description.chat_template},
         {"is_sleeping", true},
         {"build_info", "runnel-" RUNNEL_VERSION}});
}

std::string report_slots(ModelPool& /*pool*/, const ModelSource& /*source*/) {
    return "[]";
}

std::string report_adapters(ModelPool& pool, const ModelSource& source) {
    Json list = Json::array();
    for (const AdapterConfig& adapter : pool.get_saved_adapters(source.name)) {
        list.push_back({{"id", list.size()}, {"path", adapter.path.string()}, {"scale", adapter.scale}});
    }
    return dump_json(list);
}

std::string report_details(ModelPool& pool, const ModelSource& source) {
    return ollama::serialize_model_details(require_description(pool, source), 0);
}

}  // namespace runnel::pool
