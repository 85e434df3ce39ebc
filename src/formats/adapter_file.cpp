#include "formats/adapter_file.h"

#include "base/error.h"
#include "formats/gguf.h"
#include "formats/peft.h"
#include "formats/tensor_names.h"

namespace runnel {
namespace {

constexpr std::string_view token_embedding_name = "token_embd.weight";

ModelFamily to_model_family(const std::string& architecture) {
    if (architecture == "lfm2moe") return ModelFamily::Lfm2Moe;
    if (architecture == "lfm3") return ModelFamily::Lfm3;
    return architecture == "llama" ? ModelFamily::Llama : ModelFamily::Lfm2;
}

[[noreturn]] void throw_merge_required(const std::string& tensor_name, std::string_view description) {
    throw_error("tensor {} is {}, which cannot be applied at run time; merge the adapter with `runnel convert --lora`",
                tensor_name, description);
}

/// Reorders the columns of `lora_a` to [channel][pixel], from [pixel][channel] for LFM2 or [channel][frame][pixel] for
/// LFM3. The two frames are summed, because LFM3 repeats an image in both.
Tensor reorder_patch_columns(const Tensor& lora_a, ModelFamily tower_family) {
    const int64_t frame_count = tower_family == ModelFamily::Lfm3Tower ? 2 : 1;
    const int64_t column_count = lora_a.count_columns();
    if (column_count % (3 * frame_count) != 0)
        throw_error("tensor {} has {} columns; expected a multiple of {}", lora_a.name, column_count, 3 * frame_count);
    const int64_t pixel_count = column_count / (3 * frame_count);
    const std::vector<float> values = lora_a.to_floats();
    std::vector<float> reordered(values.size() / frame_count);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
        const int64_t column = i % column_count;
        const int64_t channel = frame_count == 1 ? column % 3 : column / (frame_count * pixel_count);
        const int64_t pixel = frame_count == 1 ? column / 3 : column % pixel_count;
        reordered[(i / column_count * 3 + channel) * pixel_count + pixel] += values[i];
    }
    return make_memory_tensor(lora_a.name, BlockType::F32, {3 * pixel_count, lora_a.count_rows()},
                              std::as_bytes(std::span(reordered)));
}

/// Restores the second dimension of a matrix with one row, which the GGUF reader removes.
Tensor expand_to_matrix(const Tensor& factor) {
    return factor.shape.size() == 1 ? reshape(factor, {factor.count_columns(), 1}) : factor;
}

AdapterFile open_peft_adapter(const std::filesystem::path& path, const std::string& architecture) {
    const PeftAdapter peft = read_peft_adapter(path);
    for (const auto& [name, tensor] : peft.trained_weights) throw_merge_required(tensor.name, "a fully trained weight");
    AdapterFile adapter{path};
    for (const auto& [name, lora] : peft.lora_modules) {
        if (lora.magnitude) throw_merge_required(lora.magnitude->name, "a DoRA magnitude vector");
        if (name.starts_with("vision_tower.head.")) continue;  // the projector does not use the tower's pooling head
        if (name.contains(".experts")) throw_merge_required(lora.lora_a.name, "for an expert");
        const ModelFamily tower_family = architecture == "lfm3" ? ModelFamily::Lfm3Tower : ModelFamily::Lfm2Tower;
        const std::optional<std::string> target =
            to_gguf_name(name, is_vision_tensor_name(name) ? tower_family : to_model_family(architecture));
        if (!target) {
            throw_error("the adapter is for another model: unexpected tensor {} for architecture {}", lora.lora_a.name,
                        architecture);
        }
        LoraTensors pair{lora.lora_a, lora.lora_b, lora.scale};
        if (target == token_embedding_name) {
            if (peft.config["ensure_weight_tying"].value_or(false))
                throw_merge_required(lora.lora_a.name, "tied to the head by ensure_weight_tying");
            pair = {transpose_matrix(lora.lora_b), transpose_matrix(lora.lora_a), lora.scale};  // rows are inputs
        }
        if (target == "v.patch_embd.weight") pair.lora_a = reorder_patch_columns(lora.lora_a, tower_family);
        adapter.pairs.emplace(*target, std::move(pair));
    }
    return adapter;
}

void check_adapter_key(const Metadata& metadata, std::string_view key, std::string_view expected) {
    if (const std::string value = metadata.find<std::string>(key).value_or(""); value != expected)
        throw_error("not a LoRA adapter: {} is '{}'; expected '{}'", key, value, expected);
}

AdapterFile open_gguf_adapter(const std::filesystem::path& path, const std::string& architecture) {
    const Checkpoint file = read_gguf(path);
    check_adapter_key(file.metadata, "general.type", "adapter");
    check_adapter_key(file.metadata, "adapter.type", "lora");
    if (constexpr std::string_view key = "adapter.alora.invocation_tokens"; file.metadata.contains(key))
        throw_error("the adapter has the key {}, but activated LoRA is not supported", key);
    if (file.tensors.empty()) throw_error("the adapter contains no LoRA matrices");
    if (const auto actual = file.metadata.get<std::string>("general.architecture"); actual != architecture) {
        throw_error("the adapter is for another model: tensor {} is for the {} architecture, not {}",
                    file.tensors[0].name, actual, architecture);
    }
    const double alpha = file.metadata.find<double>("adapter.lora.alpha").value_or(0);  // 0 means alpha = rank

    AdapterFile adapter{path};
    if (architecture == "llama") adapter.rope_layout = RopeLayout::Interleaved;
    for (const Tensor& tensor : file.tensors) {
        if (!tensor.name.ends_with(".lora_a") && !tensor.name.ends_with(".lora_b"))
            throw_error("tensor {} is neither lora_a nor lora_b, so it cannot be applied at run time", tensor.name);
        const std::string target = tensor.name.substr(0, tensor.name.rfind('.'));
        if (target.ends_with("_exps.weight")) throw_merge_required(tensor.name, "for experts");
        const Tensor* const lora_a = file.find_tensor(target + ".lora_a");
        const Tensor* const lora_b = file.find_tensor(target + ".lora_b");
        if (!lora_a || !lora_b) throw_error("the adapter has only one of lora_a and lora_b for {}", target);
        if (&tensor != lora_a) continue;
        const auto scale = static_cast<float>(alpha == 0 ? 1 : alpha / static_cast<double>(lora_b->count_columns()));
        Tensor matrix_a = target == token_embedding_name ? transpose_matrix(*lora_a) : expand_to_matrix(*lora_a);
        adapter.pairs.emplace(target, LoraTensors{std::move(matrix_a), *lora_b, scale});
    }
    return adapter;
}

}  // namespace

AdapterFile open_adapter(const std::filesystem::path& path, const std::string& architecture) {
    std::error_code ignored_error;
    if (is_directory(path, ignored_error)) return open_peft_adapter(path, architecture);
    return open_gguf_adapter(path, architecture);
}

}  // namespace runnel
