#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/engine_options.h"
#include "frontend/flags.h"
#include "frontend/hub_flags.h"

namespace runnel {

/// The flags that select a model and configure the engine, shared by every command that loads a model.
class ModelFlags {
public:
    /// Declares the flags. The getters are valid after flags.parse(), for the lifetime of `flags`.
    explicit ModelFlags(Flags& flags);
    ModelFlags(const ModelFlags&) = delete;
    ModelFlags& operator=(const ModelFlags&) = delete;

    /// Sets the Hugging Face repository to use if neither -m nor -hf is specified, which is otherwise an Error.
    void set_default_repository(std::string repository) { default_repository_ = std::move(repository); }

    /// Selects defaults for offline batch inference: throughput over latency. Must be called before parsing.
    void set_throughput_defaults();

    /// Returns the model files, downloading them if needed.
    ModelFiles resolve_files() const;

    /// Returns the paths as specified, without downloading.
    const ModelFiles& get_specified_files() const { return files_; }

    EngineOptions get_engine_options() const;

    /// Returns REPO[:QUANT], or "" for a local model. Throws Error if -m and -hf conflict.
    std::string get_repository() const;

private:
    void declare_model_flags(Flags& flags);
    void declare_engine_flags(Flags& flags);
    void declare_speculation_flags(Flags& flags);

    void resolve_model(ModelFiles& files) const;
    void resolve_drafter(ModelFiles& files) const;
    bool has_spec_type(std::string_view prefix) const;
    std::optional<DrafterKind> get_drafter_kind() const;

    HubFlags hub_;
    const Flag* model_flag_ = nullptr;
    const Flag* repository_flag_ = nullptr;
    Flag* parallel_flag_ = nullptr;
    ModelFiles files_;
    EngineOptions options_;
    std::string repository_;
    std::string repository_file_;
    std::string drafter_repository_;
    std::string default_repository_;
    bool init_lora_without_apply_ = false;
    std::vector<std::string> spec_types_;
};

}  // namespace runnel
