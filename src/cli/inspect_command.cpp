#include <format>
#include <map>

#include "base/file.h"
#include "base/format.h"
#include "base/machine.h"
#include "chat/chat_format.h"
#include "chat/chat_template.h"
#include "cli/commands.h"
#include "convert/row_chunks.h"
#include "frontend/console.h"
#include "frontend/progress_bar.h"
#include "image/tiling.h"
#include "models/model_check.h"
#include "tokenizer/tokenizer.h"

namespace runnel {
namespace {

struct InspectOptions {
    bool list_keys = false;
    bool list_tensors = false;
    bool verify_weights = false;
};

template <typename... Args>
void print_field(std::string_view label, std::format_string<Args...> text, Args&&... args) {
    const std::string value = std::format(text, std::forward<Args>(args)...);
    write_output(escape_control_chars(std::format("{:<14}{}\n", label, value)));
}

/// Prints the properties of any readable checkpoint, even if it is not a supported model.
void print_contents(const Checkpoint& model, const InspectOptions& options) {
    std::map<std::string_view, int> tensors_by_type;
    for (const Tensor& tensor : model.tensors) ++tensors_by_type[get_block_info(tensor.type).name];
    std::string counts;
    for (const auto& [type, count] : tensors_by_type) counts += std::format(", {} {}", count, type);

    if (const auto name = model.metadata.find<std::string>("general.name")) print_field("name", "{}", *name);
    print_field("format", "{}{}", std::filesystem::is_directory(model.path) ? "safetensors" : "GGUF",
                model.files.size() > 1 ? std::format(", in {} files", model.files.size()) : "");
    print_field("architecture", "{}", model.metadata.find<std::string>("general.architecture").value_or("not stated"));
    print_field("tensors", "{} in {}{}", model.tensors.size(), format_bytes(sum_tensor_bytes(model.tensors)),
                counts.empty() ? "" : ":" + counts.substr(1));
    if (options.list_keys) {
        for (const MetadataEntry& entry : model.metadata.get_entries())
            print_field("key", "{} = {}", entry.key, format_value(entry));
    }
    if (options.list_tensors) {
        for (const Tensor& tensor : model.tensors) {
            print_field("tensor", "{:<36} {:<7} {}", tensor.name, get_block_info(tensor.type).name,
                        format_shape(tensor.shape));
        }
    }
}

void print_text_model(const Checkpoint& model, const ModelSummary& summary) {
    const bool is_generative = summary.text_kind == TextModelKind::Generator;
    print_field("kind", "{}", is_generative ? "text model" : describe_kind(summary.text_kind));
    print_field("layers", "{} ({} convolution, {} attention), width {}", summary.layer_count,
                summary.layer_count - summary.attention_layer_count, summary.attention_layer_count,
                summary.hidden_size);
    if (summary.expert_count > 0)
        print_field("experts", "{} of {} for each token", summary.active_expert_count, summary.expert_count);
    print_field("context", "{} tokens", is_generative ? summary.trained_context_length : summary.retrieval.max_tokens);

    const Tokenizer tokenizer(model.metadata);
    const auto get_piece = [&](std::optional<TokenId> token) { return token ? tokenizer.get_piece(*token) : ""; };
    print_field("vocabulary", "{} tokens", summary.vocabulary_size);
    if (!is_generative) {
        const bool has_pooling = summary.retrieval.pooling != Pooling::None;
        return print_field("gives", "{} values for each {}", summary.retrieval.default_dimensions,
                           has_pooling ? "text" : "token");
    }
    std::vector<std::string_view> stop_pieces;
    for (const TokenId token : tokenizer.get_eog_tokens()) stop_pieces.push_back(tokenizer.get_piece(token));
    print_field("stops at", "{}", stop_pieces.empty() ? "no token" : join_items(stop_pieces, " "));

    const auto source = model.metadata.find<std::string>("tokenizer.chat_template").value_or("");
    const ChatTemplate chat_template(source, get_piece(tokenizer.get_bos()), get_piece(tokenizer.get_eos()));
    print_field("chat template", "{}; tool call format {}",
                source.empty() ? "none, so the built-in one is used" : "from the model",
                chat_template.get_format().get_name());
    for (const std::string& defect : chat_template.get_defects())
        print_field("note", "the chat template {}; messages are rewritten before rendering", defect);
}

void print_vision_tower(const Checkpoint& model, const ModelSummary& summary) {
    print_field("kind", "vision tower and projector (mmproj)");
    print_field("layers", "{}, width {}", summary.layer_count, summary.hidden_size);
    print_field("needs", "a text model of width {}", summary.output_size);
    check_tiling_options(read_tiling_options(model, 0));
}

void print_drafter(const Checkpoint& model, const ModelSummary& summary) {
    print_field("kind", "drafter, for blocks of {} tokens", model.metadata.get<int64_t>("dflash.block_size"));
    print_field("layers", "{}, width {}", summary.layer_count, summary.hidden_size);
    print_field("needs", "its target model, of width {}, with hidden states from layers {}", summary.hidden_size,
                join_items(model.metadata.get<std::vector<int64_t>>("dflash.target_layers"), " "));
}

void print_memory(const ModelSummary& summary) {
    const int64_t kv_bytes = 1024 * summary.kv_bytes_per_token;
    const std::string kv_cache_text =
        kv_bytes > 0 ? std::format(", and {} of KV cache per 1024 tokens", format_bytes(kv_bytes)) : "";
    print_field("parameters", "{:.1f} million", static_cast<double>(summary.parameter_count) / 1e6);
    print_field("memory", "{} for the weights{}", format_bytes(summary.weight_bytes), kv_cache_text);
    if (const int64_t available = query_available_memory(); available < summary.weight_bytes) {
        print_field("note", "only {} of memory is available here", format_bytes(available));
    }
}

void verify_finite_weights(const Checkpoint& model) {
    ThreadPool pool(0);
    ProgressBar bar("verifying", ProgressBar::Unit::Bytes);
    stream_row_chunks(
        model.tensors, pool, [&](int64_t done, int64_t total) { bar.update(done, total); }, [](const RowChunk&) {});
}

/// Prints incrementally, so that an Error follows all the properties that were read before it.
void inspect_checkpoint(const Checkpoint& model, const InspectOptions& options) {
    print_contents(model, options);
    const ModelSummary summary = check_model(model);
    if (summary.kind == ModelKind::Text) print_text_model(model, summary);
    if (summary.kind == ModelKind::Vision) print_vision_tower(model, summary);
    if (summary.kind == ModelKind::Drafter) print_drafter(model, summary);
    print_memory(summary);
    if (options.verify_weights) verify_finite_weights(model);
    print_field("faults", "none{}", options.verify_weights ? "" : " (--verify also reads every weight)");
}

}  // namespace

int execute_inspect_command(const Arguments& arguments) {
    Flags flags("inspect", "Print a model's architecture and memory requirements, and validate it without loading.");
    std::filesystem::path path;
    InspectOptions options;
    flags.add_option("FILE", path, "GGUF file or safetensors directory").set_required();
    flags.add_option("--keys", options.list_keys, "list the metadata keys and values");
    flags.add_option("--tensors", options.list_tensors, "list each tensor's name, type and shape");
    flags.add_option("--verify", options.verify_weights, "check all weights for NaN and infinity");
    flags.parse(arguments);

    inspect_checkpoint(open_checkpoint(path), options);
    if (!std::filesystem::is_directory(path)) return 0;
    if (const std::optional<Checkpoint> vision = open_hf_vision_checkpoint(path)) {
        write_output("\n");
        inspect_checkpoint(*vision, options);
    }
    return 0;
}

}  // namespace runnel
