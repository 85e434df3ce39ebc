#include "base/format.h"
#include "cli/commands.h"
#include "cli/output_flags.h"

namespace runnel {

int execute_quantize_command(const Arguments& arguments) {
    Flags flags("quantize", "Quantize the weights of a GGUF model.");
    std::filesystem::path input;
    OutputOptions output;
    flags.add_option("IN", input, "input GGUF file, preferably F16 or BF16").set_required();
    flags.add_option("OUT", output.path, "output GGUF file").set_required();
    const std::vector<std::string> types = list_quantization_presets();
    flags.add_option("TYPE", output.type, join_items(types, ", ")).set_required().set_choices(types);
    OutputFlags output_flags(flags, output);
    flags.parse(arguments);

    return output_flags.write_with_progress(
        "quantizing", output, [&](const OutputOptions& options) { return quantize_gguf(input, options); });
}

}  // namespace runnel
