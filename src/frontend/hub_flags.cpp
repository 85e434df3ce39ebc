#include "frontend/hub_flags.h"

#include <ranges>

#include "frontend/progress_bar.h"
#include "hub/cached_models.h"

namespace runnel {
namespace {

std::stop_source& get_download_stop_source() {
    static std::stop_source source;
    return source;
}

}  // namespace

void HubFlags::declare_flags(Flags& flags) {
    flags_ = &flags;
    flags.add_option("-hft, --hf-token TOKEN", token_,
                     "Hugging Face access token (default: HF_TOKEN or `hf auth login`)");
    flags.add_option("--offline", is_offline_, "use only cached models; no downloads").set_env("LLAMA_ARG_OFFLINE");
}

hub::ModelPaths HubFlags::fetch_model(const hub::ModelSpec& spec) const {
    hub::Settings settings = hub::read_environment_settings();
    if (!token_.empty()) settings.token = token_;
    settings.is_offline = settings.is_offline || is_offline_;
    settings.stop = get_download_stop_source().get_token();

    std::optional<ProgressBar> bar;
    settings.log = [&](std::string_view line) {
        bar.reset();
        flags_->get_log()(line);
    };
    settings.progress = [&](const std::string& file, int64_t done, int64_t total) {
        if (!flags_->is_command()) return;
        if (!bar) bar.emplace(file, ProgressBar::Unit::Bytes);
        bar->update(done, total);
    };
    return hub::fetch_model(spec, settings);
}

void interrupt_downloads() {
    get_download_stop_source().request_stop();
}

std::vector<std::string> list_cached_model_names() {
    const auto models = hub::list_cached_models(hub::read_environment_settings().cache_directory);
    return models | std::views::transform(&hub::CachedModel::name) | std::ranges::to<std::vector>();
}

}  // namespace runnel
