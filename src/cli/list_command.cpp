#include <algorithm>
#include <format>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/json.h"
#include "cli/commands.h"
#include "frontend/console.h"
#include "hub/cached_models.h"
#include "hub/hub.h"

namespace runnel {

int execute_list_command(const Arguments& arguments) {
    Flags flags("list", "List the models in the Hugging Face cache, with their -hf names and sizes.");
    bool as_json = false;
    flags.add_option("--json", as_json, "print JSON, with each model's path");
    flags.parse(arguments);

    const std::filesystem::path cache_directory = hub::read_environment_settings().cache_directory;
    const std::vector<hub::CachedModel> models = hub::list_cached_models(cache_directory);
    if (models.empty())
        log_line(std::format("no models in {}; download one with `runnel pull`", cache_directory.string()));
    if (as_json) {
        Json rows = Json::array();
        for (const hub::CachedModel& model : models)
            rows.push_back({{"name", model.name}, {"bytes", model.size_bytes}, {"path", model.path.string()}});
        write_output(dump_json(rows) + "\n");
        return 0;
    }
    size_t name_width = 0;
    for (const hub::CachedModel& model : models) name_width = std::max(name_width, model.name.size());
    std::string text;
    for (const hub::CachedModel& model : models) {
        text += std::format("{:<{}}  {:>10}{}{}\n", model.name, name_width, format_bytes(model.size_bytes),
                            model.has_mmproj ? "  with mmproj" : "", model.is_drafter ? "  drafter" : "");
    }
    write_output(escape_control_chars(text));
    return 0;
}

}  // namespace runnel
