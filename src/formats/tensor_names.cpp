#include "formats/tensor_names.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <format>
#include <optional>
#include <ranges>

#include "base/error.h"
#include "base/format.h"

namespace runnel {
namespace {

enum class Transform {
    None,
    Rope,        ///< permutes Q, K and their norms if the checkpoint's RoPE layout differs from GGUF's
    ConvKernel,  ///< reshapes [K, 1, D] to [K, D]
    Patch,       ///< converts channels-last to channels-first
    FirstFrame,  ///< selects one frame of a two-frame video kernel
    SecondFrame,
    Expert,     ///< stacks the per-expert matrices
    FusedGate,  ///< selects the first half of each expert's rows
    FusedUp,    ///< selects the second half
    DraftIds,   ///< converts offsets to absolute token IDs
};

/// Maps a Hugging Face name to a GGUF name. # is the layer index, @ the expert index, and a final * "weight" or "bias".
struct NameRule {
    int family_mask;
    std::string_view hf_pattern;
    std::string_view gguf_pattern;
    Transform transform = Transform::None;
};

constexpr int in_moe = static_cast<int>(ModelFamily::Lfm2Moe);
constexpr int in_lfm2 = static_cast<int>(ModelFamily::Lfm2) | in_moe;
constexpr int in_lfm3 = static_cast<int>(ModelFamily::Lfm3);
constexpr int in_lfm = in_lfm2 | in_lfm3;
constexpr int in_drafter = static_cast<int>(ModelFamily::Drafter);
constexpr int in_llama_like = static_cast<int>(ModelFamily::Llama) | in_drafter;
constexpr int in_text = in_lfm | in_llama_like;
constexpr int in_lfm2_tower = static_cast<int>(ModelFamily::Lfm2Tower);
constexpr int in_lfm3_tower = static_cast<int>(ModelFamily::Lfm3Tower);
constexpr int in_tower = in_lfm2_tower | in_lfm3_tower;

constexpr auto name_rules = std::to_array<NameRule>({
    {in_text, "embed_tokens.weight", "token_embd.weight"},
    {in_text, "lm_head.weight", "output.weight"},
    {in_text, "layers.#.self_attn.q_proj.weight", "blk.#.attn_q.weight", Transform::Rope},
    {in_text, "layers.#.self_attn.k_proj.weight", "blk.#.attn_k.weight", Transform::Rope},
    {in_text, "layers.#.self_attn.v_proj.weight", "blk.#.attn_v.weight"},

    {in_lfm2, "embedding_norm.weight", "token_embd_norm.weight"},
    {in_lfm2, "layers.#.self_attn.q_layernorm.weight", "blk.#.attn_q_norm.weight"},
    {in_lfm2, "layers.#.self_attn.k_layernorm.weight", "blk.#.attn_k_norm.weight"},
    {in_lfm2, "layers.#.self_attn.out_proj.weight", "blk.#.attn_output.weight"},

    {in_lfm3, "embedding_norm.weight", "output_norm.weight"},
    {in_lfm3, "layers.#.post_operator_norm.weight", "blk.#.post_attention_norm.weight"},
    {in_lfm3, "layers.#.post_ffn_norm.weight", "blk.#.post_ffw_norm.weight"},
    {in_lfm3, "layers.#.self_attn.gate_proj.weight", "blk.#.attn_gate.weight"},
    {in_lfm3 | in_llama_like, "layers.#.self_attn.o_proj.weight", "blk.#.attn_output.weight"},
    {in_lfm3 | in_drafter, "layers.#.self_attn.q_norm.weight", "blk.#.attn_q_norm.weight", Transform::Rope},
    {in_lfm3 | in_drafter, "layers.#.self_attn.k_norm.weight", "blk.#.attn_k_norm.weight", Transform::Rope},

    {in_lfm, "layers.#.operator_norm.weight", "blk.#.attn_norm.weight"},
    {in_lfm, "layers.#.conv.in_proj.weight", "blk.#.shortconv.in_proj.weight"},
    {in_lfm, "layers.#.conv.conv.weight", "blk.#.shortconv.conv.weight", Transform::ConvKernel},
    {in_lfm, "layers.#.conv.out_proj.weight", "blk.#.shortconv.out_proj.weight"},
    {in_lfm, "layers.#.ffn_norm.weight", "blk.#.ffn_norm.weight"},
    {in_lfm, "layers.#.feed_forward.w1.weight", "blk.#.ffn_gate.weight"},
    {in_lfm, "layers.#.feed_forward.w3.weight", "blk.#.ffn_up.weight"},
    {in_lfm, "layers.#.feed_forward.w2.weight", "blk.#.ffn_down.weight"},

    {in_moe, "layers.#.feed_forward.gate.weight", "blk.#.ffn_gate_inp.weight"},
    {in_moe, "layers.#.feed_forward.expert_bias", "blk.#.exp_probs_b.bias"},
    {in_moe, "layers.#.feed_forward.experts.@.w1.weight", "blk.#.ffn_gate_exps.weight", Transform::Expert},
    {in_moe, "layers.#.feed_forward.experts.@.w3.weight", "blk.#.ffn_up_exps.weight", Transform::Expert},
    {in_moe, "layers.#.feed_forward.experts.@.w2.weight", "blk.#.ffn_down_exps.weight", Transform::Expert},
    {in_moe, "layers.#.feed_forward.experts.gate_up_proj", "blk.#.ffn_gate_exps.weight", Transform::FusedGate},
    {in_moe, "layers.#.feed_forward.experts.gate_up_proj", "blk.#.ffn_up_exps.weight", Transform::FusedUp},
    {in_moe, "layers.#.feed_forward.experts.down_proj", "blk.#.ffn_down_exps.weight"},

    {in_llama_like, "norm.weight", "output_norm.weight"},
    {in_llama_like, "layers.#.input_layernorm.weight", "blk.#.attn_norm.weight"},
    {in_llama_like, "layers.#.post_attention_layernorm.weight", "blk.#.ffn_norm.weight"},
    {in_llama_like, "layers.#.mlp.gate_proj.weight", "blk.#.ffn_gate.weight"},
    {in_llama_like, "layers.#.mlp.up_proj.weight", "blk.#.ffn_up.weight"},
    {in_llama_like, "layers.#.mlp.down_proj.weight", "blk.#.ffn_down.weight"},

    {in_drafter, "fc.weight", "fc.weight"},
    {in_drafter, "hidden_norm.weight", "enc.output_norm.weight"},
    {in_drafter, "markov_head.markov_w1.weight", "markov_w1.weight"},
    {in_drafter, "markov_head.markov_w2.weight", "markov_w2.weight"},
    {in_drafter, "confidence_head.proj.*", "conf_proj.*"},
    {in_drafter, "d2t", "d2t", Transform::DraftIds},

    {in_lfm2_tower, "vision_tower.embeddings.patch_embedding.weight", "v.patch_embd.weight", Transform::Patch},
    {in_lfm2_tower, "vision_tower.embeddings.patch_embedding.bias", "v.patch_embd.bias"},
    {in_lfm2_tower, "vision_tower.embeddings.position_embedding.weight", "v.position_embd.weight"},
    {in_lfm2_tower, "vision_tower.encoder.layers.#.layer_norm1.*", "v.blk.#.ln1.*"},
    {in_lfm2_tower, "vision_tower.encoder.layers.#.self_attn.q_proj.*", "v.blk.#.attn_q.*"},
    {in_lfm2_tower, "vision_tower.encoder.layers.#.self_attn.k_proj.*", "v.blk.#.attn_k.*"},
    {in_lfm2_tower, "vision_tower.encoder.layers.#.self_attn.v_proj.*", "v.blk.#.attn_v.*"},
    {in_lfm2_tower, "vision_tower.encoder.layers.#.self_attn.out_proj.*", "v.blk.#.attn_out.*"},
    {in_lfm2_tower, "vision_tower.encoder.layers.#.layer_norm2.*", "v.blk.#.ln2.*"},
    {in_lfm2_tower, "vision_tower.encoder.layers.#.mlp.fc1.*", "v.blk.#.ffn_up.*"},
    {in_lfm2_tower, "vision_tower.encoder.layers.#.mlp.fc2.*", "v.blk.#.ffn_down.*"},
    {in_lfm2_tower, "vision_tower.post_layernorm.*", "v.post_ln.*"},
    {in_lfm2_tower, "multi_modal_projector.linear_1.*", "mm.1.*"},

    {in_lfm3_tower, "vision_tower.patchifier.weight", "v.patch_embd.weight", Transform::FirstFrame},
    {in_lfm3_tower, "vision_tower.patchifier.weight", "v.patch_embd.weight.1", Transform::SecondFrame},
    {in_lfm3_tower, "vision_tower.embedding_norm.weight", "v.embedding_norm.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.operator_norm.weight", "v.blk.#.ln1.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.conv.in_proj.weight", "v.blk.#.conv2d_in_proj.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.conv.spatial_conv.weight", "v.blk.#.conv2d_spatial.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.conv.out_proj.weight", "v.blk.#.conv2d_out_proj.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.self_attn.q_proj.weight", "v.blk.#.attn_q.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.self_attn.k_proj.weight", "v.blk.#.attn_k.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.self_attn.v_proj.weight", "v.blk.#.attn_v.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.self_attn.out_proj.weight", "v.blk.#.attn_out.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.self_attn.q_layernorm.weight", "v.blk.#.attn_q_norm.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.self_attn.k_layernorm.weight", "v.blk.#.attn_k_norm.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.ffn_norm.weight", "v.blk.#.ln2.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.feed_forward.w1.weight", "v.blk.#.ffn_gate.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.feed_forward.w3.weight", "v.blk.#.ffn_up.weight"},
    {in_lfm3_tower, "vision_tower.layers.#.feed_forward.w2.weight", "v.blk.#.ffn_down.weight"},
    {in_lfm3_tower, "multi_modal_projector.linear_1.*", "mm.0.*"},

    {in_tower, "multi_modal_projector.layer_norm.*", "mm.input_norm.*"},
    {in_tower, "multi_modal_projector.linear_2.*", "mm.2.*"},
});

struct NameMatch {
    int64_t layer = -1;
    int64_t expert = -1;
    std::string_view suffix;  ///< the text that * matched
};

std::optional<NameMatch> match_rule(const NameRule& rule, ModelFamily family, std::string_view name) {
    if ((rule.family_mask & static_cast<int>(family)) == 0) return std::nullopt;
    NameMatch match;
    for (const char c : rule.hf_pattern) {
        if (c == '*') {
            match.suffix = name;
            return name == "weight" || name == "bias" ? std::optional(match) : std::nullopt;
        }
        size_t matched_size = name.starts_with(c) ? 1 : 0;
        if (c == '#' || c == '@') {
            uint16_t number = 0;
            const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
            matched_size = error == std::errc() ? end - name.data() : 0;
            (c == '#' ? match.layer : match.expert) = number;
        }
        if (matched_size == 0) return std::nullopt;
        name.remove_prefix(matched_size);
    }
    return name.empty() ? std::optional(match) : std::nullopt;
}

std::string expand_pattern(std::string_view pattern, const NameMatch& match) {
    std::string name;
    for (const char c : pattern) {
        if (c == '#' || c == '@') {
            name += std::to_string(c == '#' ? match.layer : match.expert);
        } else {
            name += c == '*' ? match.suffix : std::string_view(&c, 1);
        }
    }
    return name;
}

/// Returns false for vision tensors in a text `family` and vice versa, and for buffers and heads that are never read.
bool is_used_by_family(ModelFamily family, std::string_view name) {
    const bool is_vision = is_vision_tensor_name(name);
    return is_vision == ((static_cast<int>(family) & in_tower) != 0) && !name.starts_with("vision_tower.head.") &&
           !name.ends_with("rotary_emb.inv_freq") && !name.ends_with(".position_ids") && name != "t2d";
}

[[noreturn]] void throw_invalid_hf_shape(const Tensor& tensor, std::string_view expected) {
    throw_error("tensor {} has shape {}, but it must be {}", tensor.name,
                format_shape({tensor.shape.rbegin(), tensor.shape.rend()}), expected);
}

Tensor to_channels_first(const Tensor& weight, int64_t patch_size) {
    const int64_t pixel_count = patch_size * patch_size;
    if (weight.shape.size() != 2 || weight.count_columns() % 3 != 0 || weight.count_columns() / 3 != pixel_count)
        throw_invalid_hf_shape(weight, std::format("[hidden_size, 3 x {}]", pixel_count));
    Tensor planes = weight;
    planes.read_rows = [weight, pixel_count](int64_t first_row, int64_t row_count, std::byte* out) {
        const size_t value_bytes = get_block_info(weight.type).block_bytes;
        std::vector<std::byte> rows(row_count * weight.get_row_bytes());
        weight.read_rows(first_row, row_count, rows.data());
        for (int64_t plane = 0; plane < 3 * row_count; ++plane) {
            const std::byte* source = &rows[(plane / 3 * 3 * pixel_count + plane % 3) * value_bytes];
            for (int64_t i = 0; i < pixel_count; ++i, out += value_bytes)
                std::memcpy(out, source + 3 * i * value_bytes, value_bytes);
        }
    };
    return reshape(planes, {patch_size, patch_size, 3, weight.count_rows()});
}

/// Returns the patch kernel of `frame`. Each row of `weight` has the layout [channel][frame][y][x].
Tensor select_frame(const Tensor& weight, int frame, int64_t patch_size) {
    const int64_t pixel_count = patch_size * patch_size;
    if (weight.shape.size() != 2 || weight.count_columns() % 6 != 0 || weight.count_columns() / 6 != pixel_count)
        throw_invalid_hf_shape(weight, std::format("[hidden_size, 3 x 2 x {}]", pixel_count));
    const auto read_planes = [planes = reshape(weight, {pixel_count, 6 * weight.count_rows()}), frame](
                                 int64_t first_row, int64_t row_count, std::byte* out) {
        for (int64_t i = 0; i < row_count; ++i)
            planes.read_rows(2 * (first_row + i) + frame, 1, out + i * planes.get_row_bytes());
    };
    return reshape({weight.name, weight.type, {pixel_count, 3 * weight.count_rows()}, read_planes},
                   {patch_size, patch_size, 3, weight.count_rows()});
}

Tensor split_fused_experts(const Tensor& fused, int half, int64_t expert_count) {
    if (fused.shape.size() != 3 || fused.shape[1] % 2 != 0 || fused.shape[2] != expert_count)
        throw_invalid_hf_shape(fused, std::format("[{}, 2 x moe_intermediate_size, hidden_size]", expert_count));
    const int64_t row_count = fused.shape[1] / 2;
    std::vector<Tensor> matrices;
    matrices.reserve(expert_count);
    for (int64_t e = 0; e < expert_count; ++e)
        matrices.push_back(slice_rows(fused, (2 * e + half) * row_count, row_count));
    return stack_matrices(std::move(matrices));
}

Tensor stack_experts(const std::map<std::string, Tensor>& weights, const NameRule& rule, NameMatch match,
                     int64_t expert_count) {
    std::vector<Tensor> matrices;
    for (match.expert = 0; match.expert < expert_count; ++match.expert) {
        const std::string name = expand_pattern(rule.hf_pattern, match);
        if (!weights.contains(name)) throw_error("tensor {} is missing", name);
        matrices.push_back(weights.at(name));
    }
    return stack_matrices(std::move(matrices));
}

Tensor to_absolute_draft_ids(const Tensor& offsets) {
    if (offsets.shape.size() != 1) throw_invalid_hf_shape(offsets, "a vector");
    std::vector<int64_t> ids;
    for (const float offset : offsets.to_floats()) {  // exact, since vocabulary sizes are far below 2^24
        if (!(offset > -0x1p24F && offset < 0x1p24F))
            throw_error("tensor {} contains {}; expected a token ID offset below 2^24 in magnitude", offsets.name,
                        format_float(offset));
        ids.push_back(std::ssize(ids) + static_cast<int64_t>(offset));
    }
    return make_memory_tensor(offsets.name, BlockType::I64, offsets.shape, std::as_bytes(std::span(ids)));
}

Tensor apply_transform(const Tensor& tensor, Transform transform, const ModelLayout& layout) {
    if (transform != Transform::DraftIds && (tensor.type == BlockType::I32 || tensor.type == BlockType::I64))
        throw_error("tensor {} contains integers, but weights must be BF16, F16 or F32", tensor.name);
    switch (transform) {
        case Transform::Rope:
            if (layout.permuted_head_size == 0) return tensor;
            return permute_for_rope(tensor, layout.permuted_head_size, layout.rope_layout);
        case Transform::ConvKernel:
            if (tensor.shape.size() != 3 || tensor.shape[1] != 1)
                throw_invalid_hf_shape(tensor, "[hidden_size, 1, kernel_size]");
            return reshape(tensor, {tensor.count_columns(), tensor.count_rows()});
        case Transform::Patch:
            return to_channels_first(tensor, layout.patch_size);
        case Transform::FirstFrame:
            return select_frame(tensor, 0, layout.patch_size);
        case Transform::SecondFrame:
            return select_frame(tensor, 1, layout.patch_size);
        case Transform::FusedGate:
            return split_fused_experts(tensor, 0, layout.expert_count);
        case Transform::FusedUp:
            return split_fused_experts(tensor, 1, layout.expert_count);
        case Transform::DraftIds:
            return to_absolute_draft_ids(tensor);
        default:
            return tensor;
    }
}

/// Maps the internal module names of transformers, which adapters and trainer checkpoints use, to the published names.
std::string to_published_name(std::string name) {
    const auto replace_first = [&name](std::string_view from, std::string_view to) {
        if (const size_t offset = name.find(from); offset != std::string::npos) name.replace(offset, from.size(), to);
    };
    replace_first(".self_attn.g_proj", ".self_attn.gate_proj");
    if (!name.starts_with("vision_tower.")) return name;
    replace_first(".vision_model.", ".");
    replace_first("vision_tower.patch_embed", "vision_tower.patchifier");
    replace_first(".q_norm", ".q_layernorm");
    replace_first(".k_norm", ".k_layernorm");
    return name;
}

}  // namespace

std::string normalize_hf_name(std::string_view full_name) {
    // torch.compile, FSDP and activation checkpointing insert wrapper modules at any depth.
    std::string unwrapped;
    for (std::string_view rest = full_name; !rest.empty();) {
        const std::string_view part = rest.substr(0, std::min(rest.find('.'), rest.size() - 1) + 1);
        if (part != "_orig_mod." && !part.ends_with("_wrapped_module.")) unwrapped += part;
        rest.remove_prefix(part.size());
    }
    std::string_view name = unwrapped;
    for (const std::string_view wrapper :
         {"module.", "base_model.model.", "model.", "language_model.", "model.", "lfm2."}) {
        if (name.starts_with(wrapper)) name.remove_prefix(wrapper.size());
    }
    return to_published_name(std::string(name));
}

bool is_vision_tensor_name(std::string_view name) {
    return name.starts_with("vision_tower.") || name.starts_with("multi_modal_projector.");
}

std::optional<std::string> to_gguf_name(std::string_view name, ModelFamily family) {
    for (const NameRule& rule : name_rules) {
        if (const auto match = match_rule(rule, family, name)) return expand_pattern(rule.gguf_pattern, *match);
    }
    return std::nullopt;
}

std::vector<Tensor> to_gguf_tensors(const std::map<std::string, Tensor>& weights, const ModelLayout& layout) {
    std::map<std::pair<int64_t, std::string>, Tensor> ordered;
    for (const auto& [name, source] : weights) {
        if (!is_used_by_family(layout.family, name)) continue;
        bool is_known = false;
        for (const NameRule& rule : name_rules) {
            const auto match = match_rule(rule, layout.family, name);
            if (!match) continue;
            is_known = true;
            // Layers after vision_feature_layer are unused.
            if (match->layer >= layout.layer_count && layout.family == ModelFamily::Lfm2Tower) continue;
            if (match->layer >= layout.layer_count || match->expert >= layout.expert_count) {
                throw_error("tensor {} is beyond the {} layers and {} experts of config.json", source.name,
                            layout.layer_count, layout.expert_count);
            }
            const std::pair key(match->layer, expand_pattern(rule.gguf_pattern, *match));
            const bool is_expert = rule.transform == Transform::Expert;
            if (is_expert && ordered.contains(key)) continue;
            Tensor tensor = is_expert ? stack_experts(weights, rule, *match, layout.expert_count) : source;
            tensor = apply_transform(tensor, rule.transform, layout);
            tensor.name = key.second;
            if (is_kept_in_f32(tensor)) tensor = convert_type(tensor, BlockType::F32);
            if (!ordered.emplace(key, std::move(tensor)).second)
                throw_error("two tensors map to the GGUF name {}", key.second);
        }
        if (!is_known) throw_error("unexpected tensor {} for this architecture", source.name);
    }
    return std::ranges::to<std::vector>(std::views::values(ordered));
}

bool is_kept_in_f32(const Tensor& tensor) {
    if (tensor.type == BlockType::I32 || tensor.type == BlockType::I64) return false;
    return tensor.shape.size() == 1 || tensor.name.ends_with(".shortconv.conv.weight") ||
           tensor.name.ends_with(".conv2d_spatial.weight") || tensor.name.ends_with(".ffn_gate_inp.weight") ||
           tensor.name == "v.position_embd.weight";
}

Tensor make_zero_vector(std::string name, int64_t size) {
    return {std::move(name), BlockType::F32, {size}, [size](int64_t /*first_row*/, int64_t row_count, std::byte* out) {
                std::memset(out, 0, row_count * size * sizeof(float));
            }};
}

}  // namespace runnel
