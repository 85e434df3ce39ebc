// Handlers for /api/version, /api/tags, /api/ps and /api/show.
#include <chrono>
#include <format>

#include <nlohmann/json.hpp>

#include "wire/ollama/handlers.h"

namespace runnel::ollama {
namespace {

Json serialize_details(const ModelDescription& model) {
    const double millions = static_cast<double>(model.parameter_count) / 1e6;
    std::error_code ignored_error;
    return {{"parent_model", ""},
            {"format", std::filesystem::is_directory(model.path, ignored_error) ? "safetensors" : "gguf"},
            {"family", model.architecture},
            {"families", Json::array({model.architecture})},
            {"parameter_size",
             millions < 1000 ? std::format("{:.2f}M", millions) : std::format("{:.1f}B", millions / 1000)},
            {"quantization_level", model.weight_type}};
}

std::string add_default_tag(const std::string& name) {
    return name + (name.contains(':') ? "" : ":latest");
}

/// Hashes only the name and size: clients use the digest just to distinguish models, so the weights are not read.
std::string make_model_digest(const std::string& name, const ModelDescription& model) {
    const std::string identity = std::format("{} {} {}", name, model.parameter_count, model.weight_type);
    return std::format("{0:016x}{0:016x}{0:016x}{0:016x}", std::hash<std::string>()(identity));
}

Json make_tag_entry(const std::string& name, const ModelDescription& model, std::time_t modified_at) {
    return {{"name", name},
            {"model", name},
            {"modified_at", format_rfc3339(modified_at)},
            {"size", model.weight_bytes},
            {"digest", make_model_digest(add_default_tag(name), model)},
            {"details", serialize_details(model)}};
}

}  // namespace

std::string format_rfc3339(std::time_t time) {
    return std::format("{:%FT%TZ}", std::chrono::sys_seconds(std::chrono::seconds(time)));
}

Json describe_model(const Service& service, const std::string& name) {
    return make_tag_entry(name, describe_service(service), service.get_created_time());
}

Json describe_tagged_model(const Service& service) {
    return describe_model(service, add_default_tag(service.get_name()));
}

Json describe_unloaded_model(const std::string& name, const ModelDescription& description) {
    return make_tag_entry(add_default_tag(name), description, 0);
}

Json describe_running_model(const Service& service) {
    constexpr std::time_t century_seconds = 100LL * 365 * 24 * 60 * 60;  // Ollama's value for "never expires"
    const ModelInfo& info = service.get_info();
    Json model = describe_tagged_model(service);
    model["expires_at"] = format_rfc3339(service.get_created_time() + century_seconds);
    model["size_vram"] = info.capabilities.uses_host_memory ? 0 : info.weight_bytes;
    model["context_length"] = info.context_length;
    return model;
}

std::string handle_version(const Service& /*service*/, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return version_response;
}

std::string handle_tags(const Service& service, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return dump_json({{"models", Json::array({describe_tagged_model(service)})}});
}

std::string handle_ps(const Service& service, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return dump_json({{"models", Json::array({describe_running_model(service)})}});
}

std::string serialize_model_details(const ModelDescription& description, std::time_t modified_at) {
    Json capabilities = Json::array({"completion", "tools"});
    if (description.has_reasoning) capabilities.push_back("thinking");
    if (description.has_vision) capabilities.push_back("vision");
    if (!description.is_generator) capabilities = Json::array({"embedding"});
    return dump_json({{"template", description.chat_template},
                      {"modified_at", format_rfc3339(modified_at)},
                      {"details", serialize_details(description)},
                      {"capabilities", capabilities},
                      {"model_info",
                       {{"general.architecture", description.architecture},
                        {"general.parameter_count", description.parameter_count},
                        {description.architecture + ".context_length", description.context_length},
                        {description.architecture + ".embedding_length", description.hidden_size}}}});
}

std::string handle_show(const Service& service, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return serialize_model_details(describe_service(service), service.get_created_time());
}

}  // namespace runnel::ollama
