#include "cli/serve_flags.h"

#include "base/error.h"
#include "base/file.h"

namespace runnel {
namespace {

constexpr size_t max_key_file_bytes = 1 << 20;

/// Throws Error if `keys` is empty, which would silently disable authentication.
void add_api_keys(const std::vector<std::string>& keys, ServerOptions& server) {
    if (keys.empty()) throw_error("no API key specified");
    server.api_keys.append_range(keys);
}

std::vector<std::string> read_key_file(const std::string& path) {
    std::vector<std::string> lines = split_list(read_text_file(path, max_key_file_bytes), "\r\n");
    std::erase_if(lines, [](const std::string& line) { return line.starts_with('#'); });
    return lines;
}

auto store_list(std::vector<std::string>& target) {
    return [&target](const std::string& text) { target.append_range(split_list(text)); };
}

void declare_network_flags(Flags& flags, ServerOptions& server) {
    const auto store_keys = [&server](const std::string& text) { add_api_keys(split_list(text), server); };
    const auto store_key_file = [&server](const std::string& path) { add_api_keys(read_key_file(path), server); };
    const auto store_timeout = [&server](const std::string& text) {
        server.timeout = std::chrono::seconds(parse_as<int>(text));
    };
    flags.begin_section("Network");
    flags.add_option("--host HOST", server.host, "address to listen on (default: 127.0.0.1)").set_env("LLAMA_ARG_HOST");
    flags.add_option("--port PORT", server.port, "port to listen on (default: 8080; 0 = any free port)")
        .set_range(0, 65535)
        .set_env("LLAMA_ARG_PORT");
    flags.add_callback("--api-key KEYS", "API keys for authentication, comma-separated", store_keys)
        .set_env("LLAMA_API_KEY");
    flags.add_callback("--api-key-file FILE", "file of API keys, one per line", store_key_file)
        .set_env("LLAMA_ARG_API_KEY_FILE");
    flags.add_callback("-to, --timeout SECONDS", "client read and write timeout (default: 600)", store_timeout)
        .set_range(1, 1e9)
        .set_env("LLAMA_ARG_TIMEOUT");
    flags
        .add_callback("--cors-origins LIST", "allowed CORS origins, comma-separated; or localhost or * (default: none)",
                      store_list(server.cors_origins))
        .set_env("LLAMA_ARG_CORS_ORIGINS");
    flags.add_callback("--allowed-hosts LIST", "Host header values allowed on loopback besides localhost, or *",
                       store_list(server.allowed_hosts));
    flags.add_option("--ui, --webui | --no-ui, --no-webui", server.has_web_page, "serve the web UI (default: on)")
        .set_env("LLAMA_ARG_UI");
}

}  // namespace

ServeFlags::ServeFlags(const Arguments& arguments, const std::vector<PresetValue>& presets)
    : flags("serve",
            "Serve one or more models over HTTP, with the OpenAI and llama-server APIs and a web UI.\n"
            "Other llama-server flags are ignored if they cannot affect the output, and rejected otherwise.") {
    declare_process_flags();
    declare_network_flags(flags, server);
    declare_multi_model_flags();
    service = std::make_unique<ServiceFlags>(flags);
    service->declare_request_flags(flags);
    const CompatFlags compat_flags(flags);
    for (const PresetValue& preset : presets) flags.apply_preset(preset);
    flags.parse(arguments);
    notice = compat_flags.format_notice();
}

void ServeFlags::declare_process_flags() {
    flags.add_option("--log-disable", disable_log, "disable logging");
    flags.add_option("--log-file FILE", log_file, "also append the log to FILE").set_env("LLAMA_ARG_LOG_FILE");
    const auto store = [&](const std::string& mib) { server.memory_budget_bytes = int64_t{parse_as<int>(mib)} << 20; };
    flags
        .add_callback("--memory-budget MIB", "memory limit for requests and caches in MiB (default: free memory)",
                      store)
        .set_range(1, 1e9);
}

void ServeFlags::declare_multi_model_flags() {
    flags.begin_section("Multiple models (instead of -m)");
    flags.add_option("--models-dir DIR", models_directory, "serve the GGUF files and model directories in DIR")
        .set_env("LLAMA_ARG_MODELS_DIR");
    flags.add_option("--models-preset FILE", presets_path, "INI file with one section of flags per model")
        .set_env("LLAMA_ARG_MODELS_PRESET");
    flags.add_option("--models-max N", pool.max_loaded_models, "maximum loaded models (default: 4; 0 = unlimited)")
        .set_env("LLAMA_ARG_MODELS_MAX");
    flags.add_option("--models-autoload | --no-models-autoload", pool.autoload, "load models on demand (default: on)")
        .set_env("LLAMA_ARG_MODELS_AUTOLOAD");
}

}  // namespace runnel
