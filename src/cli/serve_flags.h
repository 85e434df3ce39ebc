#pragma once

#include "cli/compat_flags.h"
#include "frontend/service_flags.h"
#include "server/server.h"

namespace runnel {

/// The parsed flags of `serve`. In multi-model mode, each model has its own instance.
class ServeFlags {
public:
    /// Parses `arguments`, which override `presets`. Throws the same exceptions as Flags::parse.
    explicit ServeFlags(const Arguments& arguments, const std::vector<PresetValue>& presets = {});
    ServeFlags(const ServeFlags&) = delete;
    ServeFlags& operator=(const ServeFlags&) = delete;

    bool is_multi_model() const { return !models_directory.empty() || !presets_path.empty(); }

    ServerOptions server;
    bool disable_log = false;
    std::filesystem::path log_file;

    std::filesystem::path models_directory;
    std::filesystem::path presets_path;
    PoolOptions pool;  ///< pool.models is left empty

    Flags flags;
    std::unique_ptr<ServiceFlags> service;
    std::string notice;  ///< log line that lists the ignored flags

private:
    void declare_process_flags();
    void declare_multi_model_flags();
};

}  // namespace runnel
