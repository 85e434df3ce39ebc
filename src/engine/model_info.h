#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "image/tiling.h"
#include "models/retrieval_settings.h"
#include "ops/capabilities.h"
#include "ops/sampling/sampling_options.h"

namespace runnel {

struct ModelInfo {
    std::string architecture;  ///< for display only
    std::string weight_type;   ///< the most common weight type; for display only
    int vocab_size = 0;        ///< logits per row; every token ID is less than this
    int hidden_size = 0;
    int trained_context_length = 0;
    int context_length = 0;  ///< the configured limit
    int max_sequences = 0;   ///< the configured limit on running sequences
    int thread_count = 0;
    int64_t parameter_count = 0;
    int64_t weight_bytes = 0;
    int64_t active_weight_bytes = 0;  ///< bytes read to decode one token
    int64_t kv_bytes_per_token = 0;
    Capabilities capabilities;
    std::string instruction_set;          ///< the CPU instruction set or the GPU name
    std::optional<TilingOptions> vision;  ///< image tiling; empty for a text-only model
    SamplingOptions default_sampling;
    bool chat_needs_bos = false;  ///< a chat prompt needs exactly one BOS, whatever the template emits
    TextModelKind kind = TextModelKind::Generator;
    RetrievalSettings retrieval;  ///< used unless `kind` is Generator; context_length then limits each text

    // Each throws Error, naming the model kind, if the model does not support the feature.
    void require_generator() const;
    void require_embeddings() const;
    void require_reranker() const;
    [[noreturn]] void throw_unsupported(std::string_view reason) const;
};

}  // namespace runnel
