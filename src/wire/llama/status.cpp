// Handlers for /health, /props and /slots.
#include <ranges>

#include "wire/llama/handlers.h"
#include "wire/llama/sampling_json.h"

namespace runnel::llama {

std::string handle_health(const Service& /*service*/, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return health_response;
}

std::string handle_props(const Service& service, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    const ModelInfo& info = service.get_info();
    const Tokenizer& tokenizer = service.get_tokenizer();
    const GenerationSettings defaults = service.make_default_settings();
    Json params = serialize_sampling(defaults.sampling);
    params["n_predict"] = defaults.max_tokens.value_or(-1);

    // These describe what the server accepts, which is more than the chat template alone supports.
    Json capabilities;
    for (const char* name : {"supports_string_content", "supports_typed_content", "supports_system_role",
                             "supports_tools", "supports_tool_calls", "supports_parallel_tool_calls"}) {
        capabilities[name] = true;
    }
    capabilities["supports_preserve_reasoning"] = service.get_chat_template().get_capabilities().prints_reasoning;

    return dump_json({{"default_generation_settings", {{"n_ctx", info.context_length}, {"params", params}}},
                      {"total_slots", info.max_sequences},
                      {"model_alias", service.get_name()},
                      {"model_path", service.get_options().files.model.string()},
                      {"modalities", {{"vision", info.vision.has_value()}, {"audio", false}}},
                      {"chat_template", service.get_chat_template().get_source()},
                      {"chat_template_caps", capabilities},
                      {"bos_token", tokenizer.get_piece(tokenizer.get_bos().value_or(no_token))},
                      {"eos_token", tokenizer.get_piece(tokenizer.get_eos().value_or(no_token))},
                      {"build_info", "runnel-" RUNNEL_VERSION}});
}

/// Sequences are not assigned to slots, so the first running_count slots are reported as busy.
std::string handle_slots(const Service& service, const JsonNode& /*request*/, const ResponseWriter& writer) {
    const ModelInfo& info = service.get_info();
    const int running_count = service.get_stats().running_count;
    // Any non-empty value enables fail_on_no_slot, matching llama-server.
    if (running_count >= info.max_sequences && !writer.get_query_parameter("fail_on_no_slot").empty()) {
        throw NoFreeSlot("no slot is free");
    }
    JsonWriter out;
    out.write_array(std::views::iota(0, info.max_sequences), [&](int id) {
        out.write_value({{"id", id},
                         {"n_ctx", info.context_length},
                         {"speculative", service.get_options().engine.speculation.is_enabled},
                         {"is_processing", id < running_count}});
    });
    return out.take_text();
}

}  // namespace runnel::llama
