#include "convert/convert.h"

#include <algorithm>
#include <deque>
#include <format>
#include <ranges>

#include "base/error.h"
#include "convert/gguf_writer.h"
#include "convert/lora.h"
#include "formats/gguf.h"
#include "formats/hf_directory.h"
#include "models/model_check.h"
#include "tokenizer/tokenizer.h"

namespace runnel {
namespace {

constexpr uint32_t ggml_quantization_version = 2;

struct PlannedFile {
    std::filesystem::path path;
    Checkpoint model;
    const QuantizationPreset* preset;
};

/// Treats every file in `directory` as an input, except GGUF files, because outputs are often written there.
void add_directory_inputs(const std::filesystem::path& directory, Paths& inputs) {
    std::error_code ignored_error;
    for (const auto& entry : std::filesystem::directory_iterator(directory, ignored_error)) {
        if (entry.path().extension() != ".gguf") inputs.push_back(entry.path());
    }
}

bool contains_file(const Paths& paths, const std::filesystem::path& file) {
    std::error_code ignored_error;
    return std::ranges::any_of(
        paths, [&](const auto& path) { return std::filesystem::equivalent(file, path, ignored_error); });
}

GgufWriter make_writer(const PlannedFile& plan, const LogSink& log) {
    const std::vector<TypeChoice> choices = choose_types(plan.model, *plan.preset);
    std::vector<BlockType> types;
    int fallback_count = 0;
    int requantized_count = 0;
    for (size_t t = 0; t < choices.size(); ++t) {
        const BlockType input_type = plan.model.tensors[t].type;
        types.push_back(choices[t].type);
        if (choices[t].is_fallback) ++fallback_count;
        if (is_quantized(input_type) && is_quantized(types.back()) && input_type != types.back()) ++requantized_count;
    }
    const std::string name = plan.path.filename().string();
    if (fallback_count > 0) {
        log(std::format("{}: {} tensors get a fallback type, as their rows are not a multiple of the block size", name,
                        fallback_count));
    }
    if (requantized_count > 0) {
        log(std::format("warning: {} tensors are already quantized, so errors accumulate; prefer a 16-bit input",
                        requantized_count));
    }

    Metadata metadata = plan.model.metadata;
    metadata.set("general.file_type", plan.preset->file_type);
    metadata.set("general.quantization_version", ggml_quantization_version);
    return {metadata, plan.model.tensors, std::move(types)};
}

void check_calibration_options(const PlannedFile& plan, const OutputOptions& output) {
    if (!output.calibration && output.imatrix.empty()) return;
    if (output.calibration && !output.imatrix.empty()) throw_error("use either --calibration or --imatrix, not both");
    if (!is_quantized(plan.preset->main_type)) {
        throw_error("{} is for quantized types, such as Q4_0, but the type is {}",
                    output.calibration ? "--calibration" : "--imatrix", output.type);
    }
    if (output.calibration && check_model(plan.model).kind != ModelKind::Text)
        throw_error("--calibration is for text models, and {} is a drafter or an mmproj", plan.model.path.string());
}

ImportanceMatrix read_importance(const Checkpoint& model, std::span<const BlockType> types,
                                 const OutputOptions& output) {
    if (output.imatrix.empty()) return {};
    ImportanceMatrix importance = read_imatrix(output.imatrix);
    int quantized_count = 0;
    int covered_count = 0;
    for (size_t t = 0; t < types.size(); ++t) {
        const Tensor& tensor = model.tensors[t];
        if (!is_quantized(types[t])) continue;
        ++quantized_count;
        const auto entry = importance.find(tensor.name);
        if (entry == importance.end()) continue;
        ++covered_count;
        if (const int64_t expected = tensor.count_columns() * (tensor.count_rows() / tensor.shape[1]);
            std::ssize(entry->second) != expected) {
            throw_error("{} is for another model: it has {} values for tensor {}; expected {}", output.imatrix.string(),
                        entry->second.size(), tensor.name, expected);
        }
    }
    if (covered_count == 0)
        throw_error("{} is for another model: it covers none of the quantized tensors", output.imatrix.string());
    output.log(std::format("the importance matrix covers {} of {} quantized tensors", covered_count, quantized_count));
    return importance;
}

/// Commits the files only after all are complete. Calibration and the importance matrix apply to the first file.
Paths write_files(std::vector<PlannedFile> plans, Paths inputs, const OutputOptions& output) {
    check_calibration_options(plans.front(), output);
    inputs.push_back(output.calibration ? output.calibration->file : output.imatrix);
    std::deque<OutputFile> files;
    std::vector<GgufWriter> writers;
    for (const PlannedFile& plan : plans) {
        if (contains_file(inputs, plan.path))
            throw_error("{} is an input, and is never overwritten; choose another output", plan.path.string());
        if (check_model(plan.model).kind == ModelKind::Text) const Tokenizer validated(plan.model.metadata);
        files.emplace_back(plan.path, output.overwrite);
    }
    for (size_t i = 0; i < plans.size(); ++i) {
        writers.push_back(make_writer(plans[i], output.log));
        files[i].reserve(writers[i].get_file_size());
    }

    Checkpoint& main_model = plans.front().model;
    const ImportanceMatrix importance = read_importance(main_model, writers.front().get_types(), output);
    if (const auto& calibration = output.calibration) {
        main_model.tensors =
            quantize_calibrated(main_model, writers.front().get_types(), calibration->read_sequences(main_model),
                                output.thread_count, calibration->progress, output.log);
    }

    ThreadPool pool(output.thread_count);
    int64_t total_bytes = 0;
    for (const PlannedFile& plan : plans) total_bytes += sum_tensor_bytes(plan.model.tensors);
    int64_t finished_bytes = 0;
    const ProgressCallback progress = [&](int64_t done, int64_t /*file_total*/) {
        if (output.progress) output.progress(finished_bytes + done, total_bytes);
    };
    for (size_t i = 0; i < plans.size(); ++i) {
        writers[i].write(files[i], plans[i].model.tensors, i == 0 ? importance : ImportanceMatrix(), pool, progress);
        files[i].flush();
        finished_bytes += sum_tensor_bytes(plans[i].model.tensors);
    }
    progress(0, 0);  // the callback may throw to cancel before the commit

    for (OutputFile& file : files) file.commit();
    return plans | std::views::transform(&PlannedFile::path) | std::ranges::to<Paths>();
}

/// A drafter's directory has no tokenizer, so its GGUF file stores the tokenizer of the target model.
void copy_target_tokenizer(Checkpoint& drafter, const Checkpoint& target) {
    check_drafter_pair(drafter, target);
    for (const MetadataEntry& entry : target.metadata.get_entries()) {
        if (entry.key.starts_with("tokenizer.") && !drafter.metadata.contains(entry.key)) drafter.metadata.set(entry);
    }
}

}  // namespace

Paths convert_hf_directory(const ConvertSource& source, const OutputOptions& output) {
    const QuantizationPreset& preset = find_quantization_preset(output.type);
    if (!std::filesystem::is_directory(source.directory)) {
        read_gguf(source.directory);  // throws a specific Error if the file is not GGUF
        throw_error("{} is already a GGUF file; change its type with `runnel quantize`", source.directory.string());
    }
    HfDirectory hf_model = read_hf_directory(source.directory);
    const std::string name = source.directory.string();
    const bool is_drafter = hf_model.family == ModelFamily::Drafter;
    if (is_drafter && source.target.empty())
        throw_error("{} is a drafter; name the model that it drafts for with --target-model-dir", name);
    if (!is_drafter && !source.target.empty())
        throw_error("--target-model-dir is for drafters, and {} is not one", name);
    if (!source.lora.empty()) merge_lora(hf_model, source.lora);

    Paths inputs = hf_model.files;
    for (const auto& directory : {source.directory, source.lora, source.target})
        add_directory_inputs(directory, inputs);
    std::vector<PlannedFile> plans;
    plans.push_back({output.path, make_text_checkpoint(hf_model), &preset});
    inputs.append_range(plans.front().model.files);
    if (!source.target.empty()) {
        const Checkpoint target = open_checkpoint(source.target);
        copy_target_tokenizer(plans.front().model, target);
        inputs.append_range(target.files);
    }
    if (std::optional<Checkpoint> vision = make_vision_checkpoint(hf_model)) {
        // Vision towers are small and degrade below 8 bits; Liquid AI publishes none below Q8_0 either.
        plans.push_back({output.path.parent_path() / ("mmproj-" + output.path.filename().string()), *std::move(vision),
                         is_quantized(preset.main_type) ? &find_quantization_preset("Q8_0") : &preset});
    }
    return write_files(plans, inputs, output);
}

Paths quantize_gguf(const std::filesystem::path& input, const OutputOptions& output) {
    const QuantizationPreset& preset = find_quantization_preset(output.type);
    if (std::filesystem::is_directory(input)) {
        throw_error("{} is a directory; use `runnel convert {} -o {} --type {}`", input.string(), input.string(),
                    output.path.string(), output.type);
    }
    const Checkpoint model = read_gguf(input);
    return write_files({{output.path, model, &preset}}, model.files, output);
}

}  // namespace runnel
