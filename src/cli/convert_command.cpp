#include <algorithm>
#include <format>

#include "base/error.h"
#include "base/format.h"
#include "cli/commands.h"
#include "cli/output_flags.h"
#include "frontend/hub_flags.h"

namespace runnel {
namespace {

/// Returns true for an https URL or OWNER/NAME. If OWNER exists locally, `text` is treated as a path instead.
bool is_repository_name(const std::string& text) {
    if (text.starts_with("https://")) return true;
    std::error_code ignored_error;
    return std::count(text.begin(), text.end(), '/') == 1 && !text.starts_with('/') && !text.ends_with('/') &&
           !text.ends_with(".gguf") && !std::filesystem::exists(text.substr(0, text.find('/')), ignored_error);
}

}  // namespace

int execute_convert_command(const Arguments& arguments) {
    Flags flags("convert", "Convert a Hugging Face model to GGUF. A vision tower is written to mmproj-OUT.");
    std::string model;
    std::string target;
    ConvertSource source;
    OutputOptions output;
    HubFlags hub;
    flags.add_option("DIR|REPO", model, "safetensors directory, or OWNER/NAME on Hugging Face").set_required();
    flags.add_option("-o, --outfile OUT", output.path, "output GGUF file").set_required();
    const std::vector<std::string> types = list_quantization_presets();
    const std::string type_help =
        std::format("quantization type: {} (default: {})", join_items(types, ", "), output.type);
    flags.add_option("--type, --outtype TYPE", output.type, type_help).set_choices(types);
    flags.add_option("--lora DIR", source.lora, "PEFT LoRA adapter to merge into the weights");
    flags.add_option("--target-model-dir MODEL", target, "target model of a drafter: directory, GGUF or OWNER/NAME")
        .reject_repeats();
    OutputFlags output_flags(flags, output);
    hub.declare_flags(flags);
    flags.parse(arguments);

    const auto resolve_path = [&](const std::string& text, bool safetensors) -> std::filesystem::path {
        if (!is_repository_name(text)) return text;
        hub::ModelSpec spec = hub::parse_model_spec(text);
        spec.includes_mmproj = false;
        spec.forces_safetensors = safetensors;
        spec.allows_stale = false;
        return hub.fetch_model(spec).path;
    };
    source.directory = resolve_path(model, true);
    source.target = resolve_path(target, false);
    return output_flags.write_with_progress(
        "converting", output, [&](const OutputOptions& options) { return convert_hf_directory(source, options); });
}

}  // namespace runnel
