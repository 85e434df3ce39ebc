#pragma once

#include <memory>
#include <optional>

#include "engine/engine_options.h"
#include "engine/model_info.h"
#include "models/decoder.h"
#include "models/drafter.h"
#include "models/encoder.h"
#include "models/vision_tower.h"
#include "tokenizer/tokenizer.h"

namespace runnel {

/// A regular text model that proposes draft tokens for a target model with the same vocabulary.
struct DraftModel {
    Decoder decoder;
    CacheLayout cache;
    int vocab_size = 0;  ///< the smaller of the two models' sizes
    int max_context_length = 0;
    bool matches_target_layout = false;
};

/// A text model and its optional vision tower and drafter, validated against each other and loaded into memory.
struct LoadedModel {
    std::unique_ptr<Backend> backend;
    ModelInfo info;
    CacheLayout cache_layout;
    Metadata metadata;
    Tokenizer tokenizer;
    Decoder decoder;
    std::optional<VisionTower> vision_tower;
    std::optional<Drafter> drafter;  ///< DSpark
    std::optional<DraftModel> draft_model;
    std::optional<Encoder> encoder;  ///< replaces `decoder` if the model is not a generator
    Sha256 files_digest{};           ///< computed only if the disk cache is enabled
};

SamplingVocabulary make_sampling_vocabulary(const Tokenizer& tokenizer, int vocab_size);

/// Opens the vision tower that load_model would load, if any.
std::optional<Checkpoint> open_vision_checkpoint(const ModelFiles& files);

/// Validates every file, and the total size against the available memory, before reading any weights.
LoadedModel load_model(const ModelFiles& files, const EngineOptions& options);

}  // namespace runnel
