#include "convert/layerwise_pass.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "base/error.h"
#include "models/decoder.h"
#include "models/layer_caches.h"
#include "ops/cpu/cpu_backend.h"
#include "ops/cpu/gram.h"
#include "ops/rows.h"

namespace runnel {
namespace {

constexpr size_t min_batch_tokens = 2048;  // enough for a few hundred tokens per expert

Rows to_rows(std::vector<float>& values, int column_count) {
    return {values.data(), static_cast<int>(values.size() / column_count), column_count};
}

void accumulate_hessian(cpu::GramAccumulator& gram, ConstRows x, Hessian& hessian) {
    hessian.values.resize(size_t{1} * x.column_count * x.column_count);
    hessian.token_count += x.row_count;
    gram.add_rows(x, to_rows(hessian.values, x.column_count));
}

void check_finite_hessians(const SharedInput& input) {
    for (const Hessian& hessian : input.hessians) {
        if (std::isfinite(find_max_abs(hessian.values))) continue;
        throw_error("the inputs of tensor {} overflow on this text, so the model cannot be calibrated",
                    input.tensor_names.front());
    }
}

}  // namespace

/// A model in which only the matrices whose names start with `prefix` are loaded.
struct LayerwisePass::PartialModel {
    PartialModel(const LayerwisePass& pass, std::string prefix)
        : backend(pass.thread_count_, pass.kernels_), loader(pass.model_, &backend, {}, std::move(prefix)) {
        CacheLayout cache;
        weights = load_decoder(loader, cache);
    }

    CpuBackend backend;
    WeightLoader loader;
    DecoderWeights weights;
};

LayerwisePass::LayerwisePass(const Checkpoint& model, const TokenSequences& sequences, int thread_count)
    : model_(model), thread_count_(thread_count) {
    PartialModel partial(*this, "token_embd.");
    const int64_t vocab_size = partial.weights.get_vocab_size();
    const int hidden_size = partial.weights.get_hidden_size();
    for (auto it = sequences.begin(); it != sequences.end();) {
        Batch& batch = batches_.emplace_back();
        std::vector<TokenId> tokens;
        for (; it != sequences.end() && tokens.size() < min_batch_tokens; ++it) {
            batch.sequence_lengths.push_back(static_cast<int>(it->size()));
            tokens.insert(tokens.end(), it->begin(), it->end());
        }
        if (const TokenId max_token = std::ranges::max(tokens); max_token >= vocab_size)
            throw_error("the calibration text has token ID {}, but the vocabulary size is {}", max_token, vocab_size);
        batch.residual.resize(tokens.size() * hidden_size);
        partial.backend.embed_tokens(partial.weights.embedding, tokens, to_rows(batch.residual, hidden_size));
    }
}

void LayerwisePass::run_batches(PartialModel& partial, bool updates_residual, const FractionCallback& on_progress) {
    const Layer& layer = partial.weights.layers[next_layer_];
    LayerRunner runner(partial.backend);
    LayerCaches caches(partial.backend.get_memory());
    std::vector<float> discarded;
    for (size_t i = 0; i < batches_.size(); ++i) {
        on_progress(static_cast<double>(i) / static_cast<double>(batches_.size()));
        std::vector<SequenceSlice> slices;
        for (int row = 0; const int length : batches_[i].sequence_lengths) {
            slices.push_back({.first_row = row, .row_count = length});
            row += length;
        }
        runner.set_slices(caches.attach_caches(slices, layer));
        if (!updates_residual) discarded = batches_[i].residual;
        std::vector<float>& residual = updates_residual ? batches_[i].residual : discarded;
        runner.run_layer(layer, to_rows(residual, partial.weights.get_hidden_size()));
    }
}

std::vector<SharedInput> LayerwisePass::collect_layer_hessians(const FractionCallback& on_progress) {
    PartialModel partial(*this, std::format("blk.{}.", next_layer_));
    cpu::GramAccumulator gram(kernels_, partial.backend.get_pool());
    std::vector<SharedInput> inputs;
    partial.backend.set_input_observer([&](std::span<const Matrix* const> matrices, int expert, ConstRows x) {
        std::vector<std::string> names;
        for (const Matrix* const matrix : matrices) {
            if (matrix != nullptr) names.push_back(partial.loader.get_tensor_name(*matrix));
        }
        auto input = std::ranges::find(inputs, names, &SharedInput::tensor_names);
        if (input == inputs.end())
            input = inputs.insert(input, {names, std::vector<Hessian>(matrices.front()->stack_size)});
        accumulate_hessian(gram, x, input->hessians[expert]);
    });
    run_batches(partial, false, on_progress);
    std::ranges::for_each(inputs, check_finite_hessians);
    return inputs;
}

void LayerwisePass::run_layer(const FractionCallback& on_progress) {
    PartialModel partial(*this, std::format("blk.{}.", next_layer_));
    run_batches(partial, true, on_progress);
    ++next_layer_;
}

SharedInput LayerwisePass::collect_head_hessian() {
    PartialModel partial(*this, "output_norm.");  // this prefix matches no matrix
    cpu::GramAccumulator gram(kernels_, partial.backend.get_pool());
    SharedInput input{{model_.find_tensor("output.weight") != nullptr ? "output.weight" : "token_embd.weight"}, {{}}};
    for (Batch& batch : std::exchange(batches_, {})) {
        const Rows hidden = to_rows(batch.residual, partial.weights.get_hidden_size());
        partial.backend.apply_rms_norm(hidden, partial.weights.final_norm, hidden);
        accumulate_hessian(gram, hidden, input.hessians.front());
    }
    check_finite_hessians(input);
    return input;
}

}  // namespace runnel
