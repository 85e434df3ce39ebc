#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/token.h"
#include "convert/gptq.h"
#include "formats/checkpoint.h"
#include "ops/cpu/kernels.h"

namespace runnel {

using TokenSequences = std::vector<std::vector<TokenId>>;

/// Tensors that are multiplied by the same input, and the Hessian of that input.
struct SharedInput {
    std::vector<std::string> tensor_names;
    std::vector<Hessian> hessians;  ///< one per expert, or one for a dense matrix
};

/// Runs all sequences through a text model one layer at a time, and holds their residual stream. A layer's weights are
/// loaded only during a call, so the model's tensors may be replaced between calls.
class LayerwisePass {
public:
    /// Receives the completed fraction of one call.
    using FractionCallback = std::function<void(double)>;

    LayerwisePass(const Checkpoint& model, const TokenSequences& sequences, int thread_count);

    /// Returns the input Hessians of the next layer, without advancing. Throws Error if one is not finite.
    std::vector<SharedInput> collect_layer_hessians(const FractionCallback& on_progress);
    void run_layer(const FractionCallback& on_progress);
    /// Call this once, after the last layer: it consumes the residual stream.
    SharedInput collect_head_hessian();

private:
    struct PartialModel;
    struct Batch {
        std::vector<int> sequence_lengths;
        std::vector<float> residual;
    };

    void run_batches(PartialModel& partial, bool updates_residual, const FractionCallback& on_progress);

    const Checkpoint& model_;
    const cpu::Kernels kernels_ = cpu::select_kernels();
    int thread_count_;
    int next_layer_ = 0;
    std::vector<Batch> batches_;
};

}  // namespace runnel
