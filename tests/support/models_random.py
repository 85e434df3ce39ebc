"""Small models with random weights, using Hugging Face tensor names and config keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.models_tokenizer import BOS, CONTROL_TOKENS, EOS, PAD, PADDED_VOCAB_SIZE, get_lfm3_tokenizer, get_tokenizer

Floats = NDArray[np.float32]
Config = dict[str, Any]
Tensors = dict[str, NDArray[Any]]

HIDDEN_SIZE = 192  # shared by all text models, so that one drafter is compatible with all of them
LAYER_TYPES = ["conv", "full_attention", "conv", "full_attention", "conv"]


@dataclass
class Model:
    config: Config
    tensors: Tensors
    image_processor: Config = field(default_factory=dict)


class _WeightBuilder:
    """Generates random tensors that are exact in BF16 and F16, so that both formats store identical weights."""

    def __init__(self, seed: int) -> None:
        self.tensors: Tensors = {}
        self.rng = np.random.default_rng(seed)

    def add_normal(self, name: str, shape: tuple[int, ...], std: Any, mean: float = 0.0) -> None:
        values = (mean + std * self.rng.standard_normal(shape)).astype(np.float32)
        values[np.abs(values) < 2**-14] = 0
        self.tensors[name] = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)

    def add_linear(self, name: str, row_count: int, column_count: int, *, bias: bool = False) -> None:
        self.add_normal(f"{name}.weight", (row_count, column_count), column_count**-0.5)
        if bias:
            self.add_normal(f"{name}.bias", (row_count,), 0.2)

    def add_norm(self, name: str, size: int, *, bias: bool = False) -> None:
        self.add_normal(f"{name}.weight", (size,), 0.3, mean=1.0)
        if bias:
            self.add_normal(f"{name}.bias", (size,), 0.2)

    def add_embedding(self, name: str) -> None:
        """Gives added and partial UTF-8 tokens a small norm, so that greedy output is valid text without EOS."""
        added = get_tokenizer().get_added_tokens_decoder()
        texts = ["" if row in added else get_tokenizer().decode([row]) for row in range(PADDED_VOCAB_SIZE)]
        stds = [[0.15 if text and "\ufffd" not in text else 0.04] for text in texts]
        self.add_normal(f"{name}.weight", (PADDED_VOCAB_SIZE, HIDDEN_SIZE), np.array(stds))

    def add_attention(self, prefix: str, output: str, config: Config) -> int:
        """Returns the head size."""
        hidden_size = config["hidden_size"]
        head_size = config.get("head_dim", hidden_size // config["num_attention_heads"])
        self.add_linear(f"{prefix}.q_proj", config["num_attention_heads"] * head_size, hidden_size)
        self.add_linear(f"{prefix}.k_proj", config["num_key_value_heads"] * head_size, hidden_size)
        self.add_linear(f"{prefix}.v_proj", config["num_key_value_heads"] * head_size, hidden_size)
        self.add_linear(f"{prefix}.{output}", hidden_size, config["num_attention_heads"] * head_size)
        return int(head_size)

    def add_feed_forward(self, prefix: str, size: int, gate: str = "w1", up: str = "w3", down: str = "w2") -> None:
        self.add_linear(f"{prefix}.{gate}", size, HIDDEN_SIZE)
        self.add_linear(f"{prefix}.{up}", size, HIDDEN_SIZE)
        self.add_linear(f"{prefix}.{down}", HIDDEN_SIZE, size)

    def add_convolution(self, layer: str, kernel_size: int) -> None:
        self.add_linear(f"{layer}.conv.in_proj", 3 * HIDDEN_SIZE, HIDDEN_SIZE)
        self.add_normal(f"{layer}.conv.conv.weight", (HIDDEN_SIZE, 1, kernel_size), 0.3)
        self.add_linear(f"{layer}.conv.out_proj", HIDDEN_SIZE, HIDDEN_SIZE)

    def add_llama_layer(self, prefix: str, config: Config) -> None:
        self.add_norm(f"{prefix}.input_layernorm", HIDDEN_SIZE)
        self.add_norm(f"{prefix}.post_attention_layernorm", HIDDEN_SIZE)
        self.add_attention(f"{prefix}.self_attn", "o_proj", config)
        self.add_feed_forward(f"{prefix}.mlp", config["intermediate_size"], "gate_proj", "up_proj", "down_proj")

    def add_lfm2(self, prefix: str, config: Config, dense_size: int) -> None:
        self.add_embedding(f"{prefix}.embed_tokens")
        self.add_norm(f"{prefix}.embedding_norm", HIDDEN_SIZE)
        for index, layer_type in enumerate(config["layer_types"]):
            layer = f"{prefix}.layers.{index}"
            self.add_norm(f"{layer}.operator_norm", HIDDEN_SIZE)
            self.add_norm(f"{layer}.ffn_norm", HIDDEN_SIZE)
            if layer_type == "conv":
                self.add_convolution(layer, config["conv_L_cache"])
            else:
                head_size = self.add_attention(f"{layer}.self_attn", "out_proj", config)
                self.add_norm(f"{layer}.self_attn.q_layernorm", head_size)
                self.add_norm(f"{layer}.self_attn.k_layernorm", head_size)
            if "num_experts" not in config or index < config["num_dense_layers"]:
                self.add_feed_forward(f"{layer}.feed_forward", dense_size)
                continue
            self.add_linear(f"{layer}.feed_forward.gate", config["num_experts"], HIDDEN_SIZE)
            self.add_normal(f"{layer}.feed_forward.expert_bias", (config["num_experts"],), 0.2)
            for expert in range(config["num_experts"]):
                self.add_feed_forward(f"{layer}.feed_forward.experts.{expert}", config["moe_intermediate_size"])

    def add_lfm3(self, prefix: str, config: Config) -> None:
        self.add_embedding(f"{prefix}.embed_tokens")
        self.add_norm(f"{prefix}.embedding_norm", HIDDEN_SIZE)
        for index, layer_type in enumerate(config["layer_types"]):
            layer = f"{prefix}.layers.{index}"
            for norm in ("operator", "post_operator", "ffn", "post_ffn"):
                self.add_norm(f"{layer}.{norm}_norm", HIDDEN_SIZE)
            self.add_feed_forward(f"{layer}.feed_forward", config["intermediate_size"])
            if layer_type == "conv":
                self.add_convolution(layer, config["conv_L_cache"])
                continue
            head_size = self.add_attention(f"{layer}.self_attn", "o_proj", config)
            self.add_norm(f"{layer}.self_attn.q_norm", head_size)
            self.add_norm(f"{layer}.self_attn.k_norm", head_size)
            self.add_linear(f"{layer}.self_attn.gate_proj", config["num_attention_heads"], HIDDEN_SIZE)

    def add_lfm3_tower(self, prefix: str, config: Config) -> None:
        hidden_size, mlp_size = config["hidden_size"], config["intermediate_size"]
        self.add_linear(f"{prefix}.patchifier", hidden_size, 3 * 2 * 16 * 16)
        self.add_norm(f"{prefix}.embedding_norm", hidden_size)
        for index, layer_type in enumerate(config["layer_types"]):
            layer = f"{prefix}.layers.{index}"
            self.add_norm(f"{layer}.operator_norm", hidden_size)
            self.add_norm(f"{layer}.ffn_norm", hidden_size)
            for name, shape in {
                "w1": (mlp_size, hidden_size),
                "w3": (mlp_size, hidden_size),
                "w2": (hidden_size, mlp_size),
            }.items():
                self.add_linear(f"{layer}.feed_forward.{name}", *shape)
            if layer_type == "conv":
                self.add_linear(f"{layer}.conv.in_proj", 3 * hidden_size, hidden_size)
                self.add_normal(f"{layer}.conv.spatial_conv.weight", (hidden_size, 1, 3, 3), 0.3)
                self.add_linear(f"{layer}.conv.out_proj", hidden_size, hidden_size)
                continue
            head_size = self.add_attention(f"{layer}.self_attn", "out_proj", config)
            self.add_norm(f"{layer}.self_attn.q_layernorm", head_size)
            self.add_norm(f"{layer}.self_attn.k_layernorm", head_size)


def _make_text_config(head_count: int, kv_head_count: int, theta: float) -> Config:
    return {
        "vocab_size": PADDED_VOCAB_SIZE,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 256,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "max_position_embeddings": 32768,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "tie_word_embeddings": True,
        "pad_token_id": CONTROL_TOKENS.index(PAD),
        "bos_token_id": CONTROL_TOKENS.index(BOS),
        "eos_token_id": CONTROL_TOKENS.index(EOS),
    }


def make_lfm2_config(head_count: int, kv_head_count: int, layer_types: list[str]) -> Config:
    return _make_text_config(head_count, kv_head_count, 1e6) | {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": 3,
        "conv_bias": False,
        "norm_eps": 1e-5,
    }


def _make_dense() -> Model:
    """Has 3 query heads per KV head. block_auto_adjust_ff_dim reduces intermediate_size from 360 to 256."""
    config: Config = make_lfm2_config(6, 2, LAYER_TYPES) | {
        "intermediate_size": 360,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 64,
    }
    weights = _WeightBuilder(1)
    weights.add_lfm2("model", config, 256)
    return Model(config, weights.tensors)


def _make_moe() -> Model:
    config: Config = make_lfm2_config(3, 1, LAYER_TYPES) | {
        "architectures": ["Lfm2MoeForCausalLM"],
        "model_type": "lfm2_moe",
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
        "num_dense_layers": 2,
        "num_experts": 8,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "use_expert_bias": True,
    }
    weights = _WeightBuilder(2)
    weights.add_lfm2("model", config, config["intermediate_size"])
    return Model(config, weights.tensors)


def _make_llama() -> Model:
    """Has an untied LM head."""
    config: Config = _make_text_config(6, 3, 1e5) | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 3,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }
    weights = _WeightBuilder(3)
    weights.add_embedding("model.embed_tokens")
    weights.add_embedding("lm_head")
    weights.add_norm("model.norm", HIDDEN_SIZE)
    for index in range(config["num_hidden_layers"]):
        weights.add_llama_layer(f"model.layers.{index}", config)
    return Model(config, weights.tensors)


def _make_lfm2_vl(*, projector_norm: bool) -> Model:
    """Has a vision head size of 72 and an MLP size that is not a multiple of 32.

    With `projector_norm`, images are resized with the bicubic filter, as in LFM2-VL.
    """
    hidden_size, mlp_size, projector_size, layer_count = 144, 208, 128, 2
    config: Config = {
        "architectures": ["Lfm2VlForConditionalGeneration"],
        "model_type": "lfm2_vl",
        "image_token_id": CONTROL_TOKENS.index("<image>"),
        "downsample_factor": 2,
        "projector_bias": True,
        "projector_hidden_act": "gelu",
        "projector_hidden_size": projector_size,
        "projector_use_layernorm": projector_norm,
        "tie_word_embeddings": True,
        "text_config": make_lfm2_config(3, 3, LAYER_TYPES),
        "vision_config": {
            "model_type": "siglip2_vision_model",
            "hidden_size": hidden_size,
            "intermediate_size": mlp_size,
            "num_hidden_layers": layer_count,
            "num_attention_heads": 2,
            "num_patches": 256,
            "patch_size": 16,
            "hidden_act": "gelu_pytorch_tanh",
            "layer_norm_eps": 1e-6,
            "vision_use_head": False,
        },
    }
    weights = _WeightBuilder(4)
    weights.add_lfm2("model.language_model", config["text_config"], config["text_config"]["intermediate_size"])
    tower = "model.vision_tower.vision_model"
    weights.add_linear(f"{tower}.embeddings.patch_embedding", hidden_size, 16 * 16 * 3, bias=True)
    weights.add_normal(f"{tower}.embeddings.position_embedding.weight", (256, hidden_size), 0.5)
    weights.add_norm(f"{tower}.post_layernorm", hidden_size, bias=True)
    for layer in (f"{tower}.encoder.layers.{index}" for index in range(layer_count)):
        weights.add_norm(f"{layer}.layer_norm1", hidden_size, bias=True)
        weights.add_norm(f"{layer}.layer_norm2", hidden_size, bias=True)
        for projection in ("q", "k", "v", "out"):
            weights.add_linear(f"{layer}.self_attn.{projection}_proj", hidden_size, hidden_size, bias=True)
        weights.add_linear(f"{layer}.mlp.fc1", mlp_size, hidden_size, bias=True)
        weights.add_linear(f"{layer}.mlp.fc2", hidden_size, mlp_size, bias=True)
    weights.add_linear("model.multi_modal_projector.linear_1", projector_size, 4 * hidden_size, bias=True)
    weights.add_linear("model.multi_modal_projector.linear_2", HIDDEN_SIZE, projector_size, bias=True)
    if projector_norm:
        weights.add_norm("model.multi_modal_projector.layer_norm", 4 * hidden_size, bias=True)
    processor = {"image_processor_type": "Lfm2VlImageProcessor", "resample": 3 if projector_norm else 2}
    return Model(config, weights.tensors, processor)


def _make_lfm3_config(head_count: int, kv_head_count: int) -> Config:
    """Uses low RoPE bases, so that a short prompt measurably rotates every rotary pair.

    rope_type is "default" as in the published configs, although partial_rotary_factor applies.
    """
    return _make_text_config(head_count, kv_head_count, 0) | {
        "architectures": ["Lfm3ForCausalLM"],
        "model_type": "lfm3",
        "num_hidden_layers": len(LAYER_TYPES),
        "layer_types": ["conv", "sliding_attention", "conv", "full_attention", "conv"],
        "head_dim": 128,
        "sliding_window": 21,
        "conv_L_cache": 7,
        "norm_eps": 1e-5,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 4000.0, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    }


def _make_lfm3() -> Model:
    config, weights = _make_lfm3_config(4, 2), _WeightBuilder(6)
    weights.add_lfm3("model", config)
    return Model(config, weights.tensors)


def _make_lfm3_vl() -> Model:
    hidden_size, projector_size = 128, 96
    tower = {
        "model_type": "lfm3_vl_vision",
        "hidden_size": hidden_size,
        "intermediate_size": 160,
        "num_hidden_layers": 4,
        "layer_types": ["conv", "full_attention", "conv", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "patch_size": 16,
        "norm_eps": 1e-5,
    }
    config: Config = {
        "architectures": ["Lfm3VlForConditionalGeneration"],
        "model_type": "lfm3_vl",
        "downsample_factor": 2,
        "projector_hidden_size": projector_size,
        "tie_word_embeddings": True,
        "text_config": _make_lfm3_config(3, 1),
        "vision_config": tower,
    }
    for name in ("image", "video", "vision_start", "vision_end"):
        config[f"{name}_token_id"] = get_lfm3_tokenizer().token_to_id(f"<|{name}|>")
    weights = _WeightBuilder(7)
    weights.add_lfm3("model.language_model", config["text_config"])
    weights.add_lfm3_tower("model.vision_tower", tower)
    weights.add_norm("model.multi_modal_projector.layer_norm", hidden_size, bias=True)
    weights.add_linear("model.multi_modal_projector.linear_1", projector_size, 4 * hidden_size, bias=True)
    weights.add_linear("model.multi_modal_projector.linear_2", HIDDEN_SIZE, projector_size, bias=True)
    processor = {
        "image_processor_type": "Lfm3VlImageProcessor",
        "size": {"shortest_edge": 16 * 32**2, "longest_edge": 16384 * 32**2},
        "patch_size": 16,
        "merge_size": 2,
        "resample": 3,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return Model(config, weights.tensors, processor)


def _make_drafter(*, reduced: bool) -> Model:
    """Follows Liquid AI's drafters. `reduced` selects the alternative for every option of the format."""
    rank, draft_vocab_size = 32, 320 if reduced else PADDED_VOCAB_SIZE
    target_layer_ids = [-1, 3] if reduced else [0, 1, 3]
    config: Config = {
        "architectures": ["Lfm2DSparkDraftModel"],
        "model_type": "qwen3",
        "vocab_size": PADDED_VOCAB_SIZE,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 128,
        "hidden_act": "silu",
        "num_hidden_layers": 2,
        "layer_types": ["full_attention"] * 2,
        "num_attention_heads": 4 if reduced else 3,
        "num_key_value_heads": 2 if reduced else 1,
        "head_dim": 32 if reduced else 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "rope_is_neox_style": reduced,
        "max_position_embeddings": 32768,
        "block_size": 7,
        "markov_rank": rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "dflash_config": {
            "mask_token_id": CONTROL_TOKENS.index("<|mask|>"),
            "target_layer_ids": target_layer_ids,
            "num_target_layers": len(LAYER_TYPES),
        },
    }
    weights = _WeightBuilder(5)
    weights.add_linear("fc", HIDDEN_SIZE, len(target_layer_ids) * HIDDEN_SIZE)
    weights.add_norm("hidden_norm", HIDDEN_SIZE)
    weights.add_norm("norm", HIDDEN_SIZE)
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        weights.add_llama_layer(layer, config)
        weights.add_norm(f"{layer}.self_attn.q_norm", config["head_dim"])
        weights.add_norm(f"{layer}.self_attn.k_norm", config["head_dim"])
    weights.add_normal("markov_head.markov_w1.weight", (PADDED_VOCAB_SIZE, rank), 1.0)
    weights.add_linear("markov_head.markov_w2", draft_vocab_size, rank)
    weights.add_linear("confidence_head.proj", 1, HIDDEN_SIZE if reduced else HIDDEN_SIZE + rank, bias=True)
    if reduced:
        config |= {
            "sample_from_anchor": False,
            "draft_vocab_size": draft_vocab_size,
            "confidence_head_with_markov": False,
        }
        weights.add_normal("lm_head.weight", (draft_vocab_size, HIDDEN_SIZE), 0.15)
        tokens = np.sort(weights.rng.choice(get_tokenizer().get_vocab_size(), draft_vocab_size, replace=False))
        weights.tensors["d2t"] = tokens - np.arange(draft_vocab_size)
    return Model(config, weights.tensors)


RANDOM_MODELS: dict[str, Callable[[], Model]] = {
    "dense": _make_dense,
    "moe": _make_moe,
    "llama": _make_llama,
    "vl": lambda: _make_lfm2_vl(projector_norm=False),
    "vl-norm": lambda: _make_lfm2_vl(projector_norm=True),
    "lfm3": _make_lfm3,
    "lfm3-vl": _make_lfm3_vl,
    "drafter": lambda: _make_drafter(reduced=False),
    "drafter-reduced": lambda: _make_drafter(reduced=True),
}
