#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <format>
#include <memory>
#include <tuple>

#include "base/error.h"
#include "base/os/os.h"
#include "cli/commands.h"
#include "cli/model_catalog.h"
#include "cli/serve_flags.h"
#include "frontend/log_stream.h"

namespace runnel {
namespace {

/// Returns a sink that writes to stderr and, unless `path` is empty, appends to that file.
LogSink open_log(const std::filesystem::path& path) {
    LogSink to_stderr = [log = std::make_shared<LogStream>(stderr)](std::string_view line) { log->write(line); };
    if (path.empty()) return to_stderr;
    FILE* raw_file = std::fopen(path.string().c_str(), "ab");
    if (raw_file == nullptr) throw_error("cannot open the log file {}: {}", path.string(), std::strerror(errno));
    const std::shared_ptr<FILE> file(raw_file, std::fclose);
    return [to_stderr, file, log = std::make_shared<LogStream>(raw_file)](std::string_view line) {
        to_stderr(line);
        log->write(line);
    };
}

/// Returns the process-wide settings, except the API keys, as a tuple for comparison.
auto tie_server_settings(const ServeFlags& flags) {
    const ServerOptions& server = flags.server;
    return std::tie(server.host, server.port, server.timeout, server.cors_origins, server.allowed_hosts,
                    server.has_web_page, server.memory_budget_bytes, flags.disable_log, flags.log_file,
                    flags.models_directory, flags.presets_path, flags.pool.max_loaded_models, flags.pool.autoload);
}

/// Validates the flags of `entry` now. The model files are validated at load time.
ModelSource make_model_source(const CatalogEntry& entry, const Arguments& arguments, int thread_count,
                              const ServeFlags& server_flags) try {
    auto flags = std::make_shared<ServeFlags>(arguments, entry.settings);
    std::vector<PresetValue> offline_settings = entry.settings;
    offline_settings.push_back({"offline", "true"});
    auto offline_flags = std::make_shared<ServeFlags>(arguments, offline_settings);
    if (tie_server_settings(*flags) != tie_server_settings(server_flags)) {
        throw_error("a flag of the whole server, such as host, port or models-max, must be set on the command line");
    }
    if (flags->server.api_keys != server_flags.server.api_keys)
        throw_error("API keys must be set on the command line or in the environment");
    ModelFlags& model_flags = flags->service->get_model_flags();
    const ModelFiles& files = model_flags.get_specified_files();
    if (files.model.empty() && model_flags.get_repository().empty()) {
        if (!entry.name.contains('/')) throw_error("no model specified; set the key model or hf-repo");
        model_flags.set_default_repository(entry.name);
        offline_flags->service->get_model_flags().set_default_repository(entry.name);
    }
    if (!flags->notice.empty()) server_flags.server.log(std::format("{}: {}", entry.name, flags->notice));
    const auto resolve_options = [flags, thread_count] {
        ServiceOptions options = flags->service->resolve_options();
        options.engine.thread_count = thread_count;  // models share a thread pool only if the counts match
        return options;
    };
    return {.name = entry.name,
            .aliases = flags->service->get_aliases(),
            .path = files.model,
            .has_vision = files.load_vision && !files.mmproj.empty(),
            .loads_on_startup = entry.load_on_startup,
            .make_options = resolve_options,
            .get_offline_options = [offline_flags] { return offline_flags->service->resolve_options(); },
            .adapters = files.adapters};
} catch (const Error& error) {
    throw_error("[{}] {}", entry.name, error.what());
}

PoolOptions make_pool_options(ServeFlags& flags, const Arguments& arguments) {
    const ModelFlags& model_flags = flags.service->get_model_flags();
    if (!model_flags.get_specified_files().model.empty() || !model_flags.get_repository().empty()) {
        throw_error("--models-dir and --models-preset cannot be combined with -m or -hf");
    }
    const ModelCatalog catalog = read_model_catalog(flags.models_directory, flags.presets_path);
    const int thread_count =
        ServeFlags(arguments, catalog.common).service->get_model_flags().get_engine_options().thread_count;
    PoolOptions pool = flags.pool;
    pool.log = flags.server.log;
    pool.interrupt_downloads = interrupt_downloads;
    for (const CatalogEntry& entry : catalog.entries)
        pool.models.push_back(make_model_source(entry, arguments, thread_count, flags));
    return pool;
}

}  // namespace

int execute_serve_command(const Arguments& arguments) {
    // Exit on these signals until the server handles them: PID 1 in a container ignores a signal without a handler.
    for (const int signal : {os::get_termination_signal(), SIGINT})
        std::signal(signal, [](int /*signal*/) { std::_Exit(0); });
    ServeFlags flags(arguments);
    ServerOptions& server = flags.server;
    // Other empty variables count as unset, but ignoring this one would disable authentication.
    if (server.api_keys.empty() && os::get_env("LLAMA_API_KEY")) {
        throw_error("LLAMA_API_KEY: no API key specified; unset the variable to disable authentication");
    }
    if (!flags.disable_log) server.log = open_log(flags.log_file);
    if (flags.is_multi_model()) {
        serve(server, make_pool_options(flags, arguments));
        return 0;
    }
    ServiceOptions service = flags.service->resolve_options();
    service.engine.log = server.log;
    if (!flags.notice.empty()) server.log(flags.notice);
    serve(server, service);
    return 0;
}

}  // namespace runnel
