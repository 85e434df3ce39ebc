#include "convert/calibration.h"

#include <cmath>
#include <format>
#include <utility>

#include "models/model_check.h"

namespace runnel {
namespace {

/// A subrange of the overall progress, which runs from 0 to 1.
struct ProgressRange {
    const ProgressCallback& progress;
    double start = 0;
    double end = 1;

    ProgressRange slice(double from, double to) const {
        return {progress, std::lerp(start, end, from), std::lerp(start, end, to)};
    }

    ProgressRange slice_evenly(size_t index, size_t count) const {
        const double size = 1 / static_cast<double>(count);
        return slice(static_cast<double>(index) * size, static_cast<double>(index + 1) * size);
    }

    void operator()(double fraction) const {
        constexpr int64_t step_count = 1'000'000;
        if (progress) progress(std::llround(std::lerp(start, end, fraction) * step_count), step_count);
    }
};

class Calibrator {
public:
    Calibrator(Checkpoint& model, std::span<const BlockType> types, ThreadPool& pool)
        : model_(model), types_(types), pool_(pool) {}

    void quantize_tensors(const SharedInput& input, const ProgressRange& range) {
        const size_t tensor_count = input.tensor_names.size();
        for (size_t i = 0; i < tensor_count; ++i) {
            const size_t index = model_.find_tensor(input.tensor_names[i]) - model_.tensors.data();
            Tensor& tensor = model_.tensors[index];
            if (!is_quantized(types_[index]) || types_[index] == tensor.type) continue;
            tensor = quantize_tensor(tensor, types_[index], input.hessians, range.slice_evenly(i, tensor_count));
        }
    }

    int expert_count = 0;
    int uncalibrated_count = 0;  ///< experts with fewer than min_calibration_tokens

private:
    Tensor quantize_tensor(const Tensor& tensor, BlockType type, std::span<const Hessian> hessians,
                           const ProgressRange& range) {
        const int64_t row_count = tensor.count_rows() / std::ssize(hessians);
        const size_t matrix_bytes = row_count * get_stored_size(type, tensor.count_columns());
        std::vector<std::byte> blocks(hessians.size() * matrix_bytes);
        for (size_t m = 0; m < hessians.size(); ++m) {
            const Tensor matrix = slice_rows(tensor, static_cast<int64_t>(m) * row_count, row_count);
            std::byte* const out = &blocks[m * matrix_bytes];
            if (hessians[m].token_count < min_calibration_tokens) {
                convert_type(matrix, type).read_rows(0, row_count, out);
            } else {
                quantize_gptq(matrix, type, hessians[m], pool_, range.slice_evenly(m, hessians.size()), out);
            }
        }
        if (tensor.name.ends_with("ffn_down_exps.weight")) {  // count each layer's experts once
            expert_count += static_cast<int>(hessians.size());
            for (const Hessian& hessian : hessians)
                uncalibrated_count += hessian.token_count < min_calibration_tokens ? 1 : 0;
        }
        return make_memory_tensor(tensor.name, type, tensor.shape, blocks);
    }

    Checkpoint& model_;
    std::span<const BlockType> types_;
    ThreadPool& pool_;
};

}  // namespace

std::vector<Tensor> quantize_calibrated(Checkpoint model, std::span<const BlockType> types,
                                        const TokenSequences& sequences, int thread_count,
                                        const ProgressCallback& progress, const LogSink& log) {
    const ModelSummary summary = check_model(model);
    const std::shared_ptr<ThreadPool> pool = ThreadPool::get_shared(thread_count);
    // Validate the weights now; GgufWriter would reject them only after the slow calibration.
    stream_row_chunks(model.tensors, *pool, {}, [&](const RowChunk& chunk) {
        check_value_range(model.tensors[chunk.tensor_index], types[chunk.tensor_index], chunk);
    });

    const ProgressRange overall{progress};
    Calibrator calibrator(model, types, *pool);
    LayerwisePass pass(model, sequences, thread_count);
    for (int layer = 0; layer < summary.layer_count; ++layer) {
        const ProgressRange range = overall.slice(0, 0.98).slice_evenly(layer, summary.layer_count);
        std::vector<SharedInput> inputs = pass.collect_layer_hessians(range.slice(0, 0.65));
        const ProgressRange gptq_range = range.slice(0.65, 0.8);
        for (size_t i = 0; i < inputs.size(); ++i)
            calibrator.quantize_tensors(std::exchange(inputs[i], {}), gptq_range.slice_evenly(i, inputs.size()));
        pass.run_layer(range.slice(0.8, 1));
    }
    if (summary.text_kind == TextModelKind::Generator)
        calibrator.quantize_tensors(pass.collect_head_hessian(), overall.slice(0.98, 1));
    overall(1);
    if (calibrator.expert_count > 0) {
        log(std::format("{} of {} experts saw fewer than {} tokens, and were quantized without calibration",
                        calibrator.uncalibrated_count, calibrator.expert_count, min_calibration_tokens));
    }
    return std::move(model.tensors);
}

}  // namespace runnel
