#pragma once

#include <string>

#include "frontend/flags.h"
#include "hub/hub.h"

namespace runnel {

/// Declares --hf-token and --offline, and downloads models with those settings and a progress bar.
class HubFlags {
public:
    /// `flags` must outlive every call of fetch_model().
    void declare_flags(Flags& flags);
    hub::ModelPaths fetch_model(const hub::ModelSpec& spec) const;

private:
    const Flags* flags_ = nullptr;
    std::string token_;
    bool is_offline_ = false;
};

/// Makes all current and future downloads of the process throw Error, for shutdown. Thread-safe.
void interrupt_downloads();

/// Returns the names of the models in the Hugging Face cache, for Flag::set_completer.
std::vector<std::string> list_cached_model_names();

}  // namespace runnel
