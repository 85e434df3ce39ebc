#include "engine/loaded_model.h"

#include <algorithm>
#include <format>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "engine/backend_selection.h"
#include "engine/disk/model_digest.h"
#include "engine/drafting/vocabulary_match.h"
#include "models/adapters.h"
#include "models/default_sampling.h"

namespace runnel {
namespace {

/// A longer context improves draft acceptance too little to justify its time and memory.
constexpr int max_draft_context_length = 4096;

struct Checkpoints {
    Checkpoint text;
    std::optional<Checkpoint> vision;
    std::optional<Checkpoint> drafter;
};

struct Networks {
    CacheLayout cache_layout;
    CacheLayout draft_cache_layout;
    DecoderWeights text;
    std::optional<VisionWeights> vision;
    std::optional<DrafterWeights> drafter;
    std::optional<DecoderWeights> draft_model;
    int64_t text_parameter_count = 0;
    int64_t text_bytes = 0;
    MemoryFootprint footprint;

    void add_footprint(const WeightLoader& loader) {
        footprint.matrices.insert(footprint.matrices.end(), loader.get_matrices().begin(), loader.get_matrices().end());
        footprint.other_bytes += loader.get_vector_bytes();
    }
};

/// Calls `read`, and prefixes file.path to any Error that does not already contain it.
template <typename File, typename Read>
auto with_path_in_errors(const File& file, const Read& read) {
    try {
        return read();
    } catch (const Error& error) {
        if (std::string_view(error.what()).contains(file.path.string())) throw;
        throw_error("{}: {}", file.path.string(), error.what());
    }
}

bool is_dspark(const Checkpoint& drafter) {
    return drafter.metadata.get<std::string>("general.architecture") == "dflash";
}

void check_drafter_kind(const Checkpoint& drafter, std::optional<DrafterKind> expected) {
    if (!expected || (expected == DrafterKind::Dspark) == is_dspark(drafter)) return;
    if (expected == DrafterKind::Dspark)
        throw_error("--spec-type draft-dspark expects a DSpark drafter, not a text model; use draft-simple or omit it");
    throw_error("--spec-type draft-simple expects a text model, not a DSpark drafter; use draft-dspark or omit it");
}

void add_drafter(const Checkpoint& drafter, std::optional<BlockType> quantize, Backend* backend, Networks& networks) {
    WeightLoader loader(drafter, backend,
                        is_dspark(drafter) ? drafter_quantization : WeightLoader::QuantizationOptions{quantize});
    if (is_dspark(drafter)) {
        networks.drafter = load_drafter(loader, networks.cache_layout);
        check_drafter_compatibility(*networks.drafter, networks.text);
    } else {
        networks.draft_model = load_decoder(loader, networks.draft_cache_layout);
        if (const TextModelKind kind = networks.draft_model->kind; kind != TextModelKind::Generator)
            throw_error("the draft model is {}; expected a text generation model", describe_kind(kind));
    }
    networks.add_footprint(loader);
}

/// If `backend` is null, only validates the weights and computes their footprint.
Networks load_networks(const Checkpoints& checkpoints, std::optional<BlockType> quantize, Backend* backend,
                       KvLayout kv_layout) {
    Networks networks{.cache_layout = {kv_layout}, .draft_cache_layout = {kv_layout}};
    with_path_in_errors(checkpoints.text, [&] {
        WeightLoader loader(checkpoints.text, backend, {quantize});
        networks.text = load_decoder(loader, networks.cache_layout);
        networks.text_parameter_count = loader.get_parameter_count();
        networks.text_bytes = loader.get_total_bytes();
        networks.add_footprint(loader);
    });
    if (const auto& vision = checkpoints.vision) {
        with_path_in_errors(*vision, [&] {
            WeightLoader loader(*vision, backend, {});
            networks.vision = load_vision_weights(loader);
            networks.add_footprint(loader);
            if (networks.vision->get_output_size() != networks.text.get_hidden_size()) {
                throw_error("this mmproj belongs to another model: its embedding size is {}; expected {}",
                            networks.vision->get_output_size(), networks.text.get_hidden_size());
            }
        });
    }
    if (const auto& drafter = checkpoints.drafter)
        with_path_in_errors(*drafter, [&] { add_drafter(*drafter, quantize, backend, networks); });
    return networks;
}

/// If `backend` is null, only validates the adapters and computes their footprint.
void load_adapters(const ModelFiles& files, const Checkpoint& text, Networks& networks, Backend* backend) {
    if (const TextModelKind kind = networks.text.kind; kind != TextModelKind::Generator && !files.adapters.empty()) {
        throw_error("the model is {} and does not support adapters; merge with `runnel convert --lora`",
                    describe_kind(kind));
    }
    const auto architecture = text.metadata.get<std::string>("general.architecture");
    for (int i = 0; i < std::ssize(files.adapters); ++i) {
        networks.footprint.has_adapters = true;
        networks.footprint.other_bytes += with_path_in_errors(files.adapters[i], [&] {
            AdapterFile adapter = open_adapter(files.adapters[i].path, architecture);
            // With vision disabled, images are rejected, so the tower's LoRA weights cannot affect any output.
            if (!files.load_vision)
                std::erase_if(adapter.pairs, [](const auto& pair) { return is_tower_tensor(pair.first); });
            return attach_adapter(adapter, i, networks.text, networks.vision ? &*networks.vision : nullptr, backend);
        });
    }
}

BlockType select_kv_cache_type(BlockType requested, std::string_view name, const LogSink& log) {
    const BlockType type = is_quantized(requested) ? BlockType::Q8_0 : BlockType::F16;
    if (type != requested) {
        log(std::format("note: {} are cached as {}, the nearest type to {}", name, to_lower(get_block_info(type).name),
                        to_lower(get_block_info(requested).name)));
    }
    return type;
}

Tokenizer load_tokenizer(const Metadata& metadata, int vocab_size) {
    Tokenizer tokenizer(metadata);
    if (tokenizer.size() > vocab_size) {
        throw_error("the tokenizer has {} tokens, but tensor token_embd.weight has only {} rows", tokenizer.size(),
                    vocab_size);
    }
    return tokenizer;
}

BlockType find_dominant_type(const Checkpoint& checkpoint) {
    std::map<BlockType, int64_t> counts;
    for (const Tensor& tensor : checkpoint.tensors) counts[tensor.type] += tensor.count_rows() * tensor.count_columns();
    return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })->first;
}

ModelInfo make_model_info(const Checkpoint& checkpoint, const Networks& networks, const Backend& backend,
                          const EngineOptions& options) {
    const DecoderWeights& text = networks.text;
    const int default_max_sequences = backend.get_capabilities().default_max_sequences;
    return {.architecture = checkpoint.metadata.get<std::string>("general.architecture"),
            .vocab_size = text.get_vocab_size(),
            .hidden_size = text.get_hidden_size(),
            .trained_context_length = text.trained_context_length,
            .context_length =
                options.context_length > 0 ? std::min(options.context_length, 1 << 30) : text.trained_context_length,
            .max_sequences = options.max_sequences > 0 ? options.max_sequences : default_max_sequences,
            .thread_count = backend.get_pool().size(),
            .parameter_count = networks.text_parameter_count,
            .weight_bytes = networks.text_bytes,
            .active_weight_bytes = text.compute_active_bytes(backend),
            .kv_bytes_per_token = static_cast<int64_t>(networks.cache_layout.kv.get_page_bytes() / tokens_per_page),
            .capabilities = backend.get_capabilities(),
            .instruction_set = backend.get_name(),
            .default_sampling = get_default_sampling(checkpoint, text.get_vocab_size(), networks.vision.has_value())};
}

/// Exceeding `trained_length` requires -ub as well as -c, as in llama-server, where scripts routinely pass a large -c.
int compute_max_input_tokens(int trained_length, const EngineOptions& options) {
    if (options.context_length <= 0) return trained_length;
    const int batch_tokens = options.get_max_batch_tokens();  // the limit must not depend on the device
    const bool is_batch_raised = batch_tokens > EngineOptions().get_max_batch_tokens();
    return std::min(options.context_length, is_batch_raised ? std::max(trained_length, batch_tokens) : trained_length);
}

void set_retrieval_info(const Networks& networks, const EngineOptions& options, ModelInfo& info) {
    info.kind = networks.text.kind;
    if (networks.vision || networks.drafter || networks.draft_model)
        info.throw_unsupported("supports neither an mmproj nor a drafter");
    info.retrieval = networks.text.retrieval;
    info.retrieval.pooling = options.pooling.value_or(info.retrieval.pooling);
    if (info.retrieval.pooling != Pooling::None) {
        info.kind = TextModelKind::Embedder;
    } else if (info.kind == TextModelKind::Embedder) {
        info.kind = TextModelKind::Encoder;
    }
    info.trained_context_length = std::min(info.trained_context_length, info.retrieval.max_tokens);
    info.context_length = compute_max_input_tokens(info.trained_context_length, options);
}

}  // namespace

SamplingVocabulary make_sampling_vocabulary(const Tokenizer& tokenizer, int vocab_size) {
    SamplingVocabulary vocabulary{.size = vocab_size,
                                  .get_piece = [&tokenizer](TokenId token) { return tokenizer.get_piece(token); }};
    for (TokenId token = 0; token < vocab_size; ++token) {
        if (tokenizer.is_unused(token)) vocabulary.unused_tokens.push_back(token);
        if (tokenizer.is_eog(token)) vocabulary.end_tokens.push_back(token);
    }
    return vocabulary;
}

std::optional<Checkpoint> open_vision_checkpoint(const ModelFiles& files) {
    if (!files.load_vision) return std::nullopt;
    const std::filesystem::path& path = files.mmproj.empty() ? files.model : files.mmproj;
    std::optional<Checkpoint> vision = is_directory(path) ? open_hf_vision_checkpoint(path) : std::nullopt;
    if (!vision && !files.mmproj.empty()) vision = open_checkpoint(path);
    return vision;
}

LoadedModel load_model(const ModelFiles& files, const EngineOptions& options) {
    const KvLayout kv_layout{select_kv_cache_type(options.key_type, "keys", options.log),
                             select_kv_cache_type(options.value_type, "values", options.log)};
    Checkpoints checkpoints{open_checkpoint(files.model), open_vision_checkpoint(files)};
    if (!files.drafter.empty() && options.speculation.is_enabled) {
        const Checkpoint& drafter = checkpoints.drafter.emplace(open_checkpoint(files.drafter));
        with_path_in_errors(drafter, [&] { check_drafter_kind(drafter, options.speculation.drafter_kind); });
    }

    Networks planned = load_networks(checkpoints, files.quantize, nullptr, kv_layout);
    load_adapters(files, checkpoints.text, planned, nullptr);
    const int vocab_size = planned.text.get_vocab_size();
    const bool is_generator = planned.text.kind == TextModelKind::Generator;
    std::unique_ptr<Backend> owned_backend = select_backend(options, planned.footprint);
    Backend& backend = *owned_backend;
    const Tokenizer tokenizer =
        with_path_in_errors(checkpoints.text, [&] { return load_tokenizer(checkpoints.text.metadata, vocab_size); });
    ModelInfo info = make_model_info(checkpoints.text, planned, backend, options);
    info.weight_type = get_block_info(files.quantize.value_or(find_dominant_type(checkpoints.text))).name;
    if (!is_generator) set_retrieval_info(planned, options, info);
    info.chat_needs_bos = tokenizer.get_bos() && (planned.text.needs_bos || tokenizer.should_add_bos());
    if (const auto& vision = checkpoints.vision)
        info.vision = with_path_in_errors(*vision, [&] { return read_tiling_options(*vision, vocab_size); });
    if (const auto& draft = checkpoints.drafter; planned.draft_model)
        with_path_in_errors(*draft, [&] { check_same_vocabulary(draft->metadata, checkpoints.text.metadata); });
    if (planned.drafter && planned.drafter->confidence_weights.empty() && options.speculation.min_confidence > 0)
        throw_error("--spec-draft-p-min needs a confidence head, and {} has none", files.drafter.string());

    Networks loaded = load_networks(checkpoints, files.quantize, &backend, kv_layout);
    load_adapters(files, checkpoints.text, loaded, &backend);
    backend.finish_loading();
    Sha256 files_digest{};
    if (is_generator && !options.cache_directory.empty()) {
        if (!loaded.drafter) checkpoints.drafter.reset();  // only DSpark writes to the target's KV cache pages
        files_digest =
            compute_files_digest(checkpoints.text, checkpoints.vision, checkpoints.drafter, files, backend.get_pool());
    }
    LoadedModel model{std::move(owned_backend),
                      std::move(info),
                      loaded.cache_layout,
                      std::move(checkpoints.text.metadata),
                      tokenizer,
                      Decoder(backend, loaded.text, loaded.drafter ? loaded.drafter->aux_layers : std::vector<int>())};
    model.files_digest = files_digest;
    if (loaded.vision) model.vision_tower.emplace(backend, std::move(*loaded.vision));
    if (loaded.drafter) model.drafter.emplace(backend, std::move(*loaded.drafter), loaded.text);
    if (const auto& draft = loaded.draft_model) {
        model.draft_model.emplace(DraftModel{Decoder(backend, *draft), loaded.draft_cache_layout,
                                             std::min(draft->get_vocab_size(), vocab_size),
                                             std::min(draft->trained_context_length, max_draft_context_length),
                                             has_same_cache_layout(*draft, loaded.text)});
    }
    if (!is_generator) model.encoder.emplace(backend, std::move(loaded.text), model.info.retrieval.pooling);
    return model;
}

}  // namespace runnel
