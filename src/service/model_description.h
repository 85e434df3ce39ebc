#pragma once

#include "service/service.h"

namespace runnel {

/// The properties that the metadata routes report for a loaded or unloaded model.
struct ModelDescription {
    std::filesystem::path path;
    std::string architecture;
    std::string weight_type;
    int64_t parameter_count = 0;
    int64_t weight_bytes = 0;
    int context_length = 0;
    int hidden_size = 0;
    bool is_generator = false;
    bool has_vision = false;
    bool has_reasoning = false;
    std::string chat_template;
};

ModelDescription describe_service(const Service& service);

/// Reads the text model's header without loading its weights. Throws Error if the header is invalid.
ModelDescription read_model_description(const ServiceOptions& options);

}  // namespace runnel
