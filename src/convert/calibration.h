#pragma once

#include "base/log.h"
#include "convert/layerwise_pass.h"
#include "convert/row_chunks.h"

namespace runnel {

/// A Hessian from fewer tokens overfits them, so such a matrix is quantized without GPTQ.
constexpr int min_calibration_tokens = 256;

/// Returns a text model's tensors, with each matrix quantized in memory to its entry in `types` by GPTQ. Each layer is
/// calibrated on the activations that the preceding, already quantized layers compute from `sequences`.
std::vector<Tensor> quantize_calibrated(Checkpoint model, std::span<const BlockType> types,
                                        const TokenSequences& sequences, int thread_count,
                                        const ProgressCallback& progress, const LogSink& log);

}  // namespace runnel
