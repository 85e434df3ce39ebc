#include "base/file.h"
#include "base/os/os.h"
#include "base/text.h"
#include "hub/hub.h"

namespace runnel::hub {
namespace {

/// Returns the trimmed value of the first non-blank environment variable in `names`, or `fallback`.
std::string get_first_env(std::initializer_list<const char*> names, std::string fallback = "") {
    for (const char* name : names) {
        const std::string value = os::get_env(name).value_or("");
        if (!trim(value).empty()) return std::string(trim(value));
    }
    return fallback;
}

/// Parses a boolean environment variable as huggingface_hub does: unrecognized values are false.
bool is_env_enabled(std::initializer_list<const char*> names) {
    const std::string value = to_lower(get_first_env(names));
    return value == "1" || value == "true" || value == "on" || value == "yes";
}

std::filesystem::path expand_home(const std::string& path) {
    if (path != "~" && !path.starts_with("~/")) return path;
    return os::get_home_directory().string() + path.substr(1);
}

}  // namespace

Settings read_environment_settings() {
    const std::string home = get_first_env({"HF_HOME"}, get_first_env({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");

    Settings settings;
    settings.endpoint = get_first_env({"MODEL_ENDPOINT", "HF_ENDPOINT"}, "https://huggingface.co");
    while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
    settings.cache_directory =
        expand_home(get_first_env({"LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home + "/hub"));

    settings.is_offline = is_env_enabled({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});

    // huggingface_hub treats both HF_TOKEN and the token file as implicit tokens.
    settings.allows_implicit_token = !is_env_enabled({"HF_HUB_DISABLE_IMPLICIT_TOKEN"});
    if (!settings.allows_implicit_token) return settings;
    settings.token = get_first_env({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
    const std::filesystem::path token_file = expand_home(get_first_env({"HF_TOKEN_PATH"}, home + "/token"));
    if (settings.token.empty() && os::is_readable(token_file)) {
        settings.token = trim(read_text_file(token_file, 1 << 16));
    }
    return settings;
}

}  // namespace runnel::hub
