// Handlers for /lora-adapters.
#include <nlohmann/json.hpp>

#include "wire/fields.h"
#include "wire/llama/handlers.h"

namespace runnel::llama {

std::string handle_get_adapters(const Service& service, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    const std::vector<float> scales = service.get_adapter_scales().get_defaults();
    const std::vector<AdapterConfig>& adapters = service.get_options().files.adapters;
    Json list = Json::array();
    for (size_t id = 0; id < scales.size(); ++id) {
        list.push_back({{"id", id}, {"path", adapters[id].path.string()}, {"scale", scales[id]}});
    }
    return dump_json(list);
}

std::string handle_set_adapters(const Service& service, const JsonNode& request, const ResponseWriter& /*writer*/) {
    service.get_adapter_scales().set_defaults(read_adapter_scales(service, request));
    return R"({"success":true})";
}

}  // namespace runnel::llama
