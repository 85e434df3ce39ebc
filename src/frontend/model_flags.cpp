#include "frontend/model_flags.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "base/error.h"
#include "base/format.h"
#include "base/text.h"

namespace runnel {
namespace {

/// Returns a callback that stores an integer in `target`, mapping llama-server's -1 (automatic) to 0.
auto store_int_or_auto(int& target) {
    return [&target](const std::string& text) { target = std::max(parse_as<int>(text), 0); };
}

/// The flag's choices must all be block type names.
auto store_block_type(auto& target) {
    return [&target](const std::string& text) { target = BlockType{find_block_type(text).value()}; };
}

/// Parses -ngl. Partial offload is not supported, so any positive layer count offloads the entire model.
GpuPolicy parse_gpu_layers(const std::string& layers) {
    if (to_lower(layers) == "auto" || layers == "-1") return GpuPolicy::IfItFits;
    if (to_lower(layers) == "all") return GpuPolicy::Always;
    return parse_as<double>(layers) == 0 ? GpuPolicy::Never : GpuPolicy::Always;
}

/// Parses PATH or PATH:SCALE. The text after the last colon is a scale only if it starts like a number.
AdapterConfig parse_adapter(const std::string& text) {
    const size_t colon = text.rfind(':');
    if (colon == std::string::npos || text.find_first_of("+-.0123456789", colon) != colon + 1) return {text};
    const auto scale = parse_as<float>(text.substr(colon + 1));
    if (!(std::abs(scale) <= max_adapter_scale))
        throw_error("the scale is {}; expected {} to {}", format_float(scale), -max_adapter_scale, max_adapter_scale);
    return {.path = text.substr(0, colon), .scale = scale};
}

}  // namespace

ModelFlags::ModelFlags(Flags& flags) {
    options_.log = flags.get_log();
    declare_model_flags(flags);
    declare_engine_flags(flags);
    declare_speculation_flags(flags);
    flags.begin_section("Options");
}

void ModelFlags::set_throughput_defaults() {
    options_.max_sequences = 32;
    parallel_flag_->set_help("maximum number of concurrent sequences (default: 32)");
    options_.limit_evictable_pages = true;
}

void ModelFlags::declare_model_flags(Flags& flags) {
    const auto store_adapters = [this](const std::string& text) {
        for (const std::string& item : split_list(text)) files_.adapters.push_back(parse_adapter(item));
    };
    flags.begin_section("Model");
    model_flag_ = &flags.add_option("-m, --model PATH", files_.model, "GGUF file or Hugging Face model directory")
                       .set_env("LLAMA_ARG_MODEL");
    repository_flag_ =
        &flags.add_option("-hf, -hfr, --hf-repo REPO", repository_, "Hugging Face repository, as OWNER/NAME[:QUANT]")
             .set_completer(list_cached_model_names)
             .reject_repeats()
             .set_env("LLAMA_ARG_HF_REPO");
    flags.add_option("-hff, --hf-file FILE", repository_file_, "GGUF file in --hf-repo; overrides :QUANT")
        .reject_repeats()
        .set_env("LLAMA_ARG_HF_FILE");
    hub_.declare_flags(flags);
    flags
        .add_callback("--quantize TYPE", "quantize 16-bit weights at load: Q4_0 or Q8_0",
                      store_block_type(files_.quantize))
        .set_choices({"Q4_0", "Q8_0"});
    flags.add_option("-mm, --mmproj FILE", files_.mmproj, "multimodal projector GGUF file").set_env("LLAMA_ARG_MMPROJ");
    flags
        .add_option("--mmproj-auto | --no-mmproj, --no-mmproj-auto", files_.load_vision,
                    "load the multimodal projector of -hf or a model directory (default: on)")
        .set_env("LLAMA_ARG_MMPROJ_AUTO");
    // Both names share one flag, so that adapter ids follow the command-line order.
    flags.add_callback("--lora, --lora-scaled PATH[:SCALE]",
                       "LoRA adapter: GGUF file or PEFT directory; may be repeated", store_adapters);
    flags.add_option("--lora-init-without-apply", init_lora_without_apply_, "load LoRA adapters with scale 0");
}

void ModelFlags::declare_engine_flags(Flags& flags) {
    const std::vector<std::string> cache_types{"f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"};
    const auto store_cache_ram = [this](const std::string& text) {
        const int mebibytes = parse_as<int>(text);
        options_.max_cache_bytes = int64_t{mebibytes < 0 ? INT_MAX : mebibytes} << 20;
        options_.limit_evictable_pages = false;
    };

    flags.begin_section("Engine");
    flags
        .add_callback("-t, --threads N", "number of CPU threads (default: physical cores)",
                      store_int_or_auto(options_.thread_count))
        .set_range(-1, 1024)
        .set_env("LLAMA_ARG_THREADS");
    flags
        .add_callback(
            "-ngl, --gpu-layers, --n-gpu-layers N",
            "above 0 or all: offload all layers to an NVIDIA GPU (experimental); auto: if they fit (default: 0)",
            [this](const std::string& text) { options_.gpu = parse_gpu_layers(text); })
        .set_env("LLAMA_ARG_N_GPU_LAYERS");
    flags.add_option("--gpu-exact", options_.gpu_batch_invariant,
                     "batch-invariant GPU output, at the cost of slower prefill");
    flags.add_option("-c, --ctx-size N", options_.context_length, "context length in tokens (default: 0, model limit)")
        .set_range(0, 1 << 24)
        .set_env("LLAMA_ARG_CTX_SIZE");
    parallel_flag_ =
        &flags.add_callback("-np, --parallel N", "maximum number of concurrent sequences (default: 16, or 64 on a GPU)",
                            store_int_or_auto(options_.max_sequences));
    parallel_flag_->set_range(-1, 1024).set_env("LLAMA_ARG_N_PARALLEL");
    flags.add_option("-ub, --ubatch-size N", options_.ubatch_size, "maximum tokens per step (default: 512; GPU: 2048)")
        .set_range(1, 1 << 20)
        .set_env("LLAMA_ARG_UBATCH");
    flags.add_option("-b, --batch-size N", options_.batch_size, "upper bound on --ubatch-size, in tokens")
        .set_range(1, 1 << 20)
        .set_env("LLAMA_ARG_BATCH");
    flags
        .add_callback("-ctk, --cache-type-k TYPE",
                      "KV cache data type for K: f16 (default) or q8_0; other types map to the closer one",
                      store_block_type(options_.key_type))
        .set_choices(cache_types)
        .set_env("LLAMA_ARG_CACHE_TYPE_K");
    flags
        .add_callback("-ctv, --cache-type-v TYPE", "KV cache data type for V; same values as -ctk",
                      store_block_type(options_.value_type))
        .set_choices(cache_types)
        .set_env("LLAMA_ARG_CACHE_TYPE_V");
    flags
        .add_callback("-cram, --cache-ram MIB",
                      "prefix cache size in MiB (default: 8192; -1 = unlimited; 0 = recent prompts only)",
                      store_cache_ram)
        .set_range(-1, INT_MAX)
        .set_env("LLAMA_ARG_CACHE_RAM");
    flags.add_option("--cache-dir DIR", options_.cache_directory, "persist the prefix cache in DIR across restarts");
    flags.add_option("--cache-dir-size MIB", options_.max_disk_cache_mib, "disk cache size limit (default: 8192)")
        .set_range(1, INT_MAX);
}

void ModelFlags::declare_speculation_flags(Flags& flags) {
    SpeculationOptions& speculation = options_.speculation;
    const auto store_types = [this](const std::string& text) {
        for (std::string& type : split_list(text)) {
            if (type != "none" && type != "draft-simple" && type != "draft-dspark" && !type.starts_with("ngram-")) {
                throw_error("{} is not supported; expected none, draft-simple, draft-dspark or ngram-*", type);
            }
            spec_types_.push_back(std::move(type));
        }
    };

    flags.begin_section("Speculative decoding");
    flags
        .add_option("-md, --model-draft, --spec-draft-model PATH", files_.drafter,
                    "draft model with the same vocabulary, or DSpark drafter: GGUF file or directory")
        .set_env("LLAMA_ARG_SPEC_DRAFT_MODEL");
    flags
        .add_option("-hfd, -hfrd, --hf-repo-draft, --spec-draft-hf REPO", drafter_repository_,
                    "Hugging Face repository of the draft model")
        .set_completer(list_cached_model_names)
        .reject_repeats()
        .set_env("LLAMA_ARG_SPEC_DRAFT_HF_REPO");
    flags
        .add_callback(
            "--spec-type TYPES",
            "draft methods: none, draft-simple, draft-dspark or ngram-* (default: n-gram and any draft model)",
            store_types)
        .set_env("LLAMA_ARG_SPEC_TYPE");
    flags
        .add_option("--spec-draft-n-max, --draft-max, --draft-n, --draft N", speculation.max_draft_tokens,
                    "maximum draft tokens per step (default: the drafter's block size, or 8)")
        .set_range(0, 1024)
        .set_env("LLAMA_ARG_SPEC_DRAFT_N_MAX");
    flags
        .add_option("--spec-draft-n-min, --draft-min, --draft-n-min N", speculation.min_draft_tokens,
                    "minimum draft length in tokens; shorter drafts are discarded (default: 0)")
        .set_range(0, 1024)
        .set_env("LLAMA_ARG_SPEC_DRAFT_N_MIN");
    flags
        .add_option("--spec-draft-p-min, --draft-p-min P", speculation.min_confidence,
                    "end a draft at the first token with draft probability below P (default: 0)")
        .set_range(0, 1)
        .set_env("LLAMA_ARG_SPEC_DRAFT_P_MIN");
    flags.add_option("--spec-fixed", speculation.is_fixed,
                     "always draft --spec-draft-n-max tokens; no adaptive draft length");
}

std::string ModelFlags::get_repository() const {
    if (files_.model.empty()) return repository_.empty() ? default_repository_ : repository_;
    if (repository_.empty()) return "";
    // A command-line flag overrides the environment variable of the other flag.
    const bool is_explicit = repository_flag_->get_source().starts_with('-');
    if (is_explicit == model_flag_->get_source().starts_with('-')) {
        throw_error("{} and {} both name a model; specify only one", model_flag_->get_source(),
                    repository_flag_->get_source());
    }
    return is_explicit ? repository_ : "";
}

bool ModelFlags::has_spec_type(std::string_view prefix) const {
    return std::ranges::any_of(spec_types_, [&](const std::string& type) { return type.starts_with(prefix); });
}

/// Returns nullopt if --spec-type leaves the kind to be detected from the file.
std::optional<DrafterKind> ModelFlags::get_drafter_kind() const {
    if (has_spec_type("draft-simple") == has_spec_type("draft-dspark")) return std::nullopt;
    return has_spec_type("draft-simple") ? DrafterKind::Model : DrafterKind::Dspark;
}

ModelFiles ModelFlags::resolve_files() const {
    ModelFiles files = files_;
    resolve_drafter(files);
    resolve_model(files);
    if (!files.load_vision) files.mmproj.clear();
    if (init_lora_without_apply_) {
        for (AdapterConfig& adapter : files.adapters) adapter.scale = 0;
    }
    return files;
}

void ModelFlags::resolve_model(ModelFiles& files) const {
    if (repository_.empty() && !repository_file_.empty())
        throw_error("--hf-file needs a repository; use -hf OWNER/NAME");
    const std::string source = get_repository();
    if (source.empty()) {
        if (files.model.empty()) throw_error("no model specified; use -m PATH or -hf OWNER/NAME[:QUANT]");
        return;
    }
    hub::ModelSpec spec = hub::parse_model_spec(source);
    spec.file = repository_file_;
    spec.includes_mmproj = files.load_vision && files.mmproj.empty();
    const hub::ModelPaths model = hub_.fetch_model(spec);
    files.model = model.path;
    if (spec.includes_mmproj) files.mmproj = model.mmproj;
    if (!files.quantize) files.quantize = find_block_type(model.quantization_type);
}

void ModelFlags::resolve_drafter(ModelFiles& files) const {
    const bool has_drafter = !files.drafter.empty() || !drafter_repository_.empty();
    for (const std::string& type : spec_types_) {
        if (!has_drafter && type.starts_with("draft-"))
            throw_error("--spec-type {} needs a drafter; use -md PATH or -hfd REPO", type);
    }
    if (has_drafter && !spec_types_.empty() && !has_spec_type("draft-")) {
        options_.log("note: the drafter is unused because --spec-type has neither draft-simple nor draft-dspark");
        files.drafter.clear();
    } else if (!drafter_repository_.empty() && !std::filesystem::exists(files.drafter)) {
        hub::ModelSpec spec = hub::parse_model_spec(drafter_repository_);
        spec.file = files.drafter.generic_string();
        spec.includes_mmproj = false;
        spec.is_drafter = get_drafter_kind() != DrafterKind::Model;
        files.drafter = hub_.fetch_model(spec).path;
    }
}

EngineOptions ModelFlags::get_engine_options() const {
    EngineOptions options = options_;
    // With --cache-ram 0, llama-server still reuses the last prompt of each slot.
    if (options.max_cache_bytes == 0 && options.cache_directory.empty()) {
        options.max_cache_bytes = EngineOptions().max_cache_bytes;
        options.limit_evictable_pages = true;
    }
    options.speculation.is_enabled = options.speculation.max_draft_tokens != 0 &&
                                     (spec_types_.empty() || has_spec_type("draft-") || has_spec_type("ngram-"));
    options.speculation.drafter_kind = get_drafter_kind();
    return options;
}

}  // namespace runnel
