#include "cli/commands.h"
#include "frontend/console.h"
#include "frontend/hub_flags.h"

namespace runnel {

int execute_pull_command(const Arguments& arguments) {
    Flags flags("pull", "Download a model into the Hugging Face cache, and print the paths of its files.");
    std::string repository;
    std::string file;
    bool includes_mmproj = true;
    HubFlags hub;
    flags.add_option("REPO", repository, "OWNER/NAME[:QUANT], such as LiquidAI/LFM2.5-1.2B-Instruct-GGUF:Q4_0")
        .set_required()
        .set_completer(list_cached_model_names);
    flags.add_option("-hff, --hf-file FILE", file, "GGUF file in the repository; overrides :QUANT");
    flags.add_option("--mmproj-auto | --no-mmproj", includes_mmproj,
                     "also download the multimodal projector (default: on)");
    hub.declare_flags(flags);
    flags.parse(arguments);

    hub::ModelSpec spec = hub::parse_model_spec(repository);
    spec.file = file;
    spec.includes_mmproj = includes_mmproj;
    spec.allows_stale = false;
    const hub::ModelPaths model = hub.fetch_model(spec);
    write_output(model.path.string() + "\n");
    if (!model.mmproj.empty()) write_output(model.mmproj.string() + "\n");
    return 0;
}

}  // namespace runnel
