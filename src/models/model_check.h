#pragma once

#include <cstdint>

#include "formats/checkpoint.h"
#include "models/retrieval_settings.h"

namespace runnel {

enum class ModelKind { Text, Vision, Drafter };

struct ModelSummary {
    ModelKind kind = ModelKind::Text;
    int layer_count = 0;
    int attention_layer_count = 0;
    int hidden_size = 0;
    int output_size = 0;      ///< vision tower only: the hidden size of the matching text model
    int vocabulary_size = 0;  ///< for a drafter, the target's if the file states it
    int expert_count = 0;
    int active_expert_count = 0;
    int trained_context_length = 0;
    bool needs_bos = false;  ///< see DecoderWeights::needs_bos
    TextModelKind text_kind = TextModelKind::Generator;
    RetrievalSettings retrieval;
    int64_t parameter_count = 0;
    int64_t weight_bytes = 0;        ///< after packing for the CPU
    int64_t kv_bytes_per_token = 0;  ///< with an F16 KV cache
};

/// Validates a text model, mmproj or drafter without reading its matrices. Throws Error if loading would fail.
ModelSummary check_model(const Checkpoint& checkpoint);

/// Throws Error with the reason if `drafter` is incompatible with `target`.
void check_drafter_pair(const Checkpoint& drafter, const Checkpoint& target);

}  // namespace runnel
