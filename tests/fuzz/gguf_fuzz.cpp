// The input is a GGUF file, or the header of one.

#include "fuzz_target.h"
#include "model_files.h"

namespace runnel::fuzz {
namespace {

void fuzz_gguf(std::string_view bytes) {
    const std::filesystem::path path = write_temporary_file("model-00001-of-00002.gguf", bytes);
    try {
        check_checkpoint(open_checkpoint(path));
    } catch (const Error& error) {
        // Append weights only to a complete header. Parsing a truncated one would continue slowly through the zeros.
        if (!std::string_view(error.what()).contains("an incomplete download")) throw;
        append_zero_weights(path);
        check_checkpoint(open_checkpoint(path));
    }
}

const Target gguf_target("gguf", Target::InputFormat::Bytes, fuzz_gguf);

}  // namespace
}  // namespace runnel::fuzz
