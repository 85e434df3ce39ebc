#pragma once

#include "frontend/flags.h"
#include "frontend/model_flags.h"
#include "service/service_options.h"

namespace runnel {

/// The model, sampling, chat and image flags that `run`, `serve`, `batch` and the C API share.
class ServiceFlags {
public:
    explicit ServiceFlags(Flags& flags);

    ModelFlags& get_model_flags() { return model_flags_; }

    /// Declares the additional flags of the front ends that accept JSON requests: `serve`, `batch` and the C API.
    void declare_request_flags(Flags& flags);

    const std::set<std::string>& get_aliases() const { return options_.aliases; }

    /// Returns the parsed options, downloading the model if needed.
    ServiceOptions resolve_options() const;

private:
    void declare_sampling_flags(Flags& flags);
    void declare_grammar_flags(Flags& flags);
    void declare_chat_flags(Flags& flags);
    void declare_image_flags(Flags& flags);

    ModelFlags model_flags_;
    ServiceOptions options_;
    std::optional<Pooling> pooling_;
    int max_queue_ = EngineOptions().max_queue_size;
};

}  // namespace runnel
