// The input is a Hugging Face directory in the format of write_model_directory, or one safetensors file.

#include "formats/safetensors.h"
#include "fuzz_target.h"
#include "model_files.h"

namespace runnel::fuzz {
namespace {

void fuzz_safetensors(std::string_view input) {
    const std::filesystem::path directory = write_model_directory(input, "model.safetensors");
    if (!exists(directory / "config.json")) {
        return check_checkpoint({.tensors = read_safetensors(directory / "model.safetensors")});
    }
    check_checkpoint(open_checkpoint(directory));
    if (const std::optional<Checkpoint> tower = open_hf_vision_checkpoint(directory)) check_checkpoint(*tower);
}

const Target safetensors_target("safetensors", Target::InputFormat::Json, fuzz_safetensors);

}  // namespace
}  // namespace runnel::fuzz
