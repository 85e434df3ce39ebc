"""Writes test models as GGUF with the `gguf` package, independently of Runnel's converter."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from support.models_random import Config, Model, Tensors
from support.models_tokenizer import BOS, EOS, PAD, PADDED_VOCAB_SIZE, get_tokenizer_and_template

# Regex substitutions from Hugging Face tensor names to GGUF names, applied in order.
_TEXT_NAMES = {
    r"^(model\.)?(language_model\.)?": "",
    r"^layers": "blk",
    r"^embed_tokens": "token_embd",
    r"^embedding_norm": "token_embd_norm",
    r"^norm": "output_norm",
    r"^hidden_norm": "enc.output_norm",
    r"^lm_head": "output",
    r"^markov_head\.": "",
    r"^confidence_head\.proj": "conf_proj",
    r"post_operator_norm": "post_attention_norm",
    r"post_ffn_norm": "post_ffw_norm",
    r"self_attn\.g(ate)?_proj": "attn_gate",
    r"operator_norm|input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"\.conv\.(\w+)": r".shortconv.\1",
    r"self_attn\.(out|o)_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"self_attn\.(.)_(layer)?norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"feed_forward\.gate": "ffn_gate_inp",
    r"feed_forward\.expert_bias": "exp_probs_b.bias",
    r"feed_forward\.experts\.\d+\.(w\d)": r"feed_forward.\1_exps",
    r"feed_forward\.w1": "ffn_gate",
    r"feed_forward\.w3": "ffn_up",
    r"feed_forward\.w2": "ffn_down",
}
_VISION_NAMES = {
    r"^model\.vision_tower\.vision_model": "v",
    r"embeddings\.(\w+)_embedding": r"\1_embd",
    r"encoder\.layers": "blk",
    r"post_layernorm": "post_ln",
    r"layer_norm(\d)": r"ln\1",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"^model\.multi_modal_projector\.layer_norm": "mm.input_norm",
    r"^model\.multi_modal_projector\.linear_": "mm.",
}
_LFM3_VISION_NAMES = {
    r"^model\.vision_tower": "v",
    r"patchifier": "patch_embd",
    r"layers": "blk",
    r"operator_norm": "ln1",
    r"ffn_norm": "ln2",
    r"conv\.spatial_conv": "conv2d_spatial",
    r"\.conv\.": ".conv2d_",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"self_attn\.(.)_layernorm": r"attn_\1_norm",
    r"feed_forward\.w1": "ffn_gate",
    r"feed_forward\.w3": "ffn_up",
    r"feed_forward\.w2": "ffn_down",
    r"^model\.multi_modal_projector\.layer_norm": "mm.input_norm",
    r"^model\.multi_modal_projector\.linear_1": "mm.0",
    r"^model\.multi_modal_projector\.linear_2": "mm.2",
}
_ALWAYS_F32 = re.compile(r"shortconv\.conv|conv2d_spatial|ffn_gate_inp|position_embd|conf_proj")


@contextmanager
def open_gguf_writer(path: Path, architecture: str) -> Iterator[Any]:
    writer = gguf.GGUFWriter(path, architecture)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer: Any, source: Tokenizer, pre: str, vocab_size: int) -> None:
    added = source.get_added_tokens_decoder()
    tokens, types = [], []
    for row in range(vocab_size):
        text = source.id_to_token(row)
        tokens.append(f"[PAD{row}]" if text is None else text)
        if row in added:
            types.append(gguf.TokenType.CONTROL if added[row].special else gguf.TokenType.USER_DEFINED)
        else:
            types.append(gguf.TokenType.UNUSED if text is None else gguf.TokenType.NORMAL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in json.loads(source.to_str())["model"]["merges"]])


def _rename_tensor(name: str, replacements: dict[str, str]) -> str:
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name


def to_gguf_name(name: str) -> str:
    """Returns the GGUF name of a text model's tensor. An expert's tensor maps to the stacked `_exps` tensor."""
    return _rename_tensor(name, _TEXT_NAMES)


def _is_vision_tensor(name: str) -> bool:
    return "vision_tower" in name or "multi_modal_projector" in name


def _add_tensors(writer: Any, tensors: Tensors, matrix_type: str) -> None:
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if matrix_type == "F32" else f"MOSTLY_{matrix_type}"])
    for name, values in tensors.items():
        if values.ndim == 1 or _ALWAYS_F32.search(name):
            writer.add_tensor(name, values)
            continue
        tensor_type = gguf.GGMLQuantizationType[matrix_type]
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[tensor_type][0]:
            tensor_type = gguf.GGMLQuantizationType.F16
        writer.add_tensor(name, gguf.quantize(values, tensor_type), raw_dtype=tensor_type)


def _permute_rope(tensors: Tensors, order: NDArray[Any]) -> None:
    """Reorders q, k and their norms within each head."""
    for name, values in tensors.items():
        if re.search(r"attn_[qk][._]", name):
            tensors[name] = values.reshape(-1, len(order), *values.shape[1:])[:, order].reshape(values.shape)


def _collect_text_tensors(model: Model) -> Tensors:
    groups: dict[str, list[NDArray[Any]]] = {}
    for name, values in model.tensors.items():
        if not _is_vision_tensor(name):
            groups.setdefault(to_gguf_name(name), []).append(values[:, 0] if values.ndim == 3 else values)
    return {name: np.stack(group) if "_exps" in name else group[0] for name, group in groups.items()}


def write_adapter_gguf(config: Config, lora_tensors: Tensors, alpha: float, path: Path) -> None:
    """Writes PEFT tensors with the names and layout that llama.cpp reads."""
    config = config.get("text_config", config)
    architecture = config["model_type"].replace("_", "")
    with open_gguf_writer(path, architecture) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for name, values in lora_tensors.items():
            if not (match := re.fullmatch(r"base_model\.model\.(.*)\.lora_(embedding_)?([AB])(\.weight)?", name)):
                continue
            module = to_gguf_name(match[1])
            if architecture == "llama" and match[3] == "B" and module.endswith(("attn_q", "attn_k")):
                half_head_size = config["hidden_size"] // config["num_attention_heads"] // 2
                values = values.reshape(-1, 2, half_head_size, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            is_transposed = match[2] and match[3] == "A"
            writer.add_tensor(f"{module}.weight.lora_{match[3].lower()}", values.T.copy() if is_transposed else values)


def _add_lfm2_keys(writer: Any, config: Config) -> None:
    writer.add_head_count_kv(
        [0 if layer_type == "conv" else config["num_key_value_heads"] for layer_type in config["layer_types"]]
    )
    writer.add_shortconv_l_cache(config["conv_L_cache"])
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_leading_dense_block_count(config["num_dense_layers"])
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def _add_lfm3_keys_and_tensors(writer: Any, config: Config, tensors: Tensors) -> None:
    head_size, rope = config["head_dim"], config["rope_parameters"]
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([layer_type == "sliding_attention" for layer_type in config["layer_types"]])
    writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
    tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")
    tensors["rope_freqs.weight"] = np.repeat(np.array([1, 1e30], np.float32), head_size // 4)


def _add_drafter_keys(writer: Any, config: Config) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_uint32("dflash.block_size", config["block_size"])
    writer.add_array("dflash.target_layers", [layer + 1 for layer in config["dflash_config"]["target_layer_ids"]])
    writer.add_mask_token_id(config["dflash_config"]["mask_token_id"])
    if "sample_from_anchor" in config:
        writer.add_bool("dflash.sample_from_anchor", config["sample_from_anchor"])


def write_text_gguf(model: Model, name: str, matrix_type: str, path: Path) -> None:
    """Writes the text model or drafter in `model` to `path`."""
    config = model.config.get("text_config", model.config)
    architecture = {"lfm2_moe": "lfm2moe", "qwen3": "dflash"}.get(config["model_type"], config["model_type"])
    vocabulary, template = get_tokenizer_and_template(config["model_type"])
    rope = config.get("rope_parameters", config)
    tensors = _collect_text_tensors(model)
    head_size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    evens_first = np.r_[0:head_size:2, 1:head_size:2]
    with open_gguf_writer(path, architecture) as writer:
        writer.add_name(name)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(len(tensors["blk.0.ffn_gate.weight"]))
        writer.add_head_count(config["num_attention_heads"])
        writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
        writer.add_layer_norm_rms_eps(config.get("norm_eps") or config["rms_norm_eps"])
        if architecture == "lfm3":
            _add_lfm3_keys_and_tensors(writer, config, tensors)
        else:
            writer.add_vocab_size(PADDED_VOCAB_SIZE)
        if architecture == "llama":
            writer.add_head_count_kv(config["num_key_value_heads"])
            _permute_rope(tensors, np.argsort(evens_first))  # llama files rotate adjacent pairs
        elif architecture == "dflash":
            _add_drafter_keys(writer, config)
            if not config["rope_is_neox_style"]:
                _permute_rope(tensors, evens_first)  # dflash files rotate halves
            if "d2t" in tensors:
                # token IDs; safetensors stores offsets
                tensors["d2t"] = tensors["d2t"] + np.arange(len(tensors["d2t"]))
        else:
            _add_lfm2_keys(writer, config)
        add_vocabulary(writer, vocabulary, "lfm2", PADDED_VOCAB_SIZE)
        writer.add_bos_token_id(vocabulary.token_to_id(BOS))
        writer.add_eos_token_id(vocabulary.token_to_id(EOS))
        writer.add_pad_token_id(vocabulary.token_to_id(PAD))
        writer.add_add_bos_token(architecture != "lfm3")
        writer.add_chat_template(template)
        _add_tensors(writer, tensors, matrix_type)


def _add_lfm2_tower(writer: Any, model: Model, tensors: Tensors) -> None:
    """Adds the LFM2-VL keys. Like the published files, the output has no resize or tiling keys."""
    config = model.config["vision_config"]
    by_pixel = tensors["v.patch_embd.weight"].reshape(-1, config["patch_size"], config["patch_size"], 3)
    tensors["v.patch_embd.weight"] = np.ascontiguousarray(by_pixel.transpose(0, 3, 1, 2))
    writer.add_clip_projector_type("lfm2")
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(config["layer_norm_eps"])
    writer.add_vision_projector_scale_factor(model.config["downsample_factor"])
    writer.add_vision_image_size(256)


def _add_lfm3_tower(writer: Any, model: Model, tensors: Tensors) -> None:
    config, size = model.config["vision_config"], model.image_processor["size"]
    frames = tensors["v.patch_embd.weight"].reshape(-1, 3, 2, config["patch_size"], config["patch_size"])
    tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = (frames[:, :, i].copy() for i in (0, 1))
    writer.add_string("clip.vision.projector_type", "lfm3vl")
    writer.add_vision_use_silu(True)
    writer.add_vision_attention_layernorm_eps(config["norm_eps"])
    writer.add_uint32("clip.vision.attention.head_count_kv", config["num_key_value_heads"])
    writer.add_vision_spatial_merge_size(model.config["downsample_factor"])
    writer.add_uint32("clip.vision.image_min_pixels", size["shortest_edge"])
    writer.add_uint32("clip.vision.image_max_pixels", size["longest_edge"])
    writer.add_string("clip.vision.image_resize_algo", "bicubic")
    writer.add_vision_image_size(512)


def write_mmproj_gguf(model: Model, matrix_type: str, path: Path) -> None:
    config, is_lfm3 = model.config["vision_config"], model.config["model_type"] == "lfm3_vl"
    names, add_tower = (_LFM3_VISION_NAMES, _add_lfm3_tower) if is_lfm3 else (_VISION_NAMES, _add_lfm2_tower)
    tensors = {_rename_tensor(name, names): values for name, values in model.tensors.items() if _is_vision_tensor(name)}
    with open_gguf_writer(path, "clip") as writer:
        writer.add_type("mmproj")
        writer.add_clip_has_vision_encoder(True)
        add_tower(writer, model, tensors)
        writer.add_vision_embedding_length(config["hidden_size"])
        writer.add_vision_feed_forward_length(config["intermediate_size"])
        writer.add_vision_block_count(config["num_hidden_layers"])
        writer.add_vision_head_count(config["num_attention_heads"])
        writer.add_vision_patch_size(config["patch_size"])
        writer.add_vision_projection_dim(model.config["text_config"]["hidden_size"])
        writer.add_vision_image_mean([0.5] * 3)
        writer.add_vision_image_std([0.5] * 3)
        _add_tensors(writer, tensors, matrix_type)
