#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>

#include "base/log.h"

namespace runnel::hub {

struct Settings {
    std::string endpoint;
    std::string token;
    bool allows_implicit_token = true;      ///< whether the environment may supply `token`
    std::filesystem::path cache_directory;  ///< contains the models--OWNER--NAME directories
    bool is_offline = false;
    LogSink log = discard_log;
    /// Receives the download progress of each file, in bytes. `log` receives one line before each file.
    std::function<void(const std::string& file, int64_t done, int64_t total)> progress;
    std::stop_token stop;  ///< makes every transfer and retry delay throw Error
};

/// Reads HF_ENDPOINT, HF_TOKEN, HF_HOME, HF_HUB_OFFLINE and the other variables of huggingface_hub and llama.cpp.
Settings read_environment_settings();

struct ModelSpec {
    std::string repository;           ///< OWNER/NAME
    std::string quant;                ///< such as Q4_0; empty for the default
    std::string file;                 ///< a GGUF file's path in the repository, instead of `quant`
    bool includes_mmproj = true;      ///< also fetch the matching mmproj, if there is one
    bool is_drafter = false;          ///< select a drafter instead of a model
    bool forces_safetensors = false;  ///< select safetensors even if there are GGUF files
    bool allows_stale = true;         ///< use a cached revision if the update fails
};

/// Parses OWNER/NAME[:QUANT] or the URL of a repository's page.
ModelSpec parse_model_spec(std::string_view text);

struct ModelPaths {
    std::filesystem::path path;     ///< a GGUF file (the first shard, if it is split) or a safetensors directory
    std::filesystem::path mmproj;   ///< empty if there is none
    std::string quantization_type;  ///< safetensors only: the requested Q4_0 or Q8_0, which the caller applies at load
};

/// Downloads the missing files of a model into the standard Hugging Face cache. Returns a complete cached copy instead
/// in offline mode, or if the download fails and spec.allows_stale is set.
ModelPaths fetch_model(const ModelSpec& spec, const Settings& settings);

}  // namespace runnel::hub
