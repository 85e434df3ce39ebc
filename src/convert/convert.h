#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/log.h"
#include "convert/calibration.h"
#include "convert/quantization_preset.h"
#include "convert/row_chunks.h"

namespace runnel {

using Paths = std::vector<std::filesystem::path>;

struct CalibrationOptions {
    std::filesystem::path file;
    std::function<TokenSequences(const Checkpoint& model)> read_sequences;
    ProgressCallback progress;  ///< reports arbitrary units, not bytes
};

struct OutputOptions {
    std::filesystem::path path;
    std::string type = "F16";  ///< one of list_quantization_presets()
    bool overwrite = false;    ///< input files are never overwritten
    int thread_count = 0;      ///< 0 for all cores
    std::optional<CalibrationOptions> calibration;
    std::filesystem::path imatrix;  ///< may be empty
    ProgressCallback progress;
    LogSink log = discard_log;
};

struct ConvertSource {
    std::filesystem::path directory;
    std::filesystem::path lora;    ///< a PEFT adapter to merge; may be empty
    std::filesystem::path target;  ///< drafters only: the target model, as a directory or GGUF file
};

// Both functions return the paths written, and leave no output file if they throw. A vision-language model is converted
// to two files in one directory: the text model NAME and mmproj-NAME.
Paths convert_hf_directory(const ConvertSource& source, const OutputOptions& output);
Paths quantize_gguf(const std::filesystem::path& input, const OutputOptions& output);

}  // namespace runnel
