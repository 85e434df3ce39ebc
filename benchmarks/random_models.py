#!/usr/bin/env python3
"""Writes GGUF files with the shapes and tensor types of published models, and random weights, for timing.

Example: random_models.py build/models 1.2B-Q4_K_M mmproj-450M-Q8_0 dspark-1.2B-Q4_0
NAME is a model shape followed by a quantization type. Files that exist in the output directory are not rewritten.
"""

import argparse
import functools
import itertools
import json
import math
import string
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.models_gguf import add_vocabulary, open_gguf_writer
from support.models_tokenizer import BOS, CHAT_TEMPLATE, CONTROL_TOKENS, EOS, PAD, train_tokenizer

QUANTIZATION_TYPES = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
VOCABULARY_SIZE = 65536
HEAD_SIZE = 64
KV_HEAD_COUNT = 8

# Maps a block type to {byte offset of an F16 scale: relative magnitude}. Q4_K's second scale (dmin) centers the values.
BLOCK_SCALES = {"Q8_0": {0: 1.0}, "Q4_0": {0: 1.0}, "Q4_K": {0: 1.0, 2: 7.5}, "Q6_K": {208: 1.0}}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]  # columns last
    type_name: str = "F32"
    fill: float | None = None  # None for random values


@functools.cache
def make_tokenizer() -> Tokenizer:
    """Returns a tokenizer with the tests' control tokens, the 256 byte tokens, and synthetic words."""
    description = json.loads(train_tokenizer(["a few merges"], VOCABULARY_SIZE).to_str())
    pieces = description["model"]["vocab"]
    pieces |= {token["content"]: token["id"] for token in description["added_tokens"]}
    for letters in itertools.islice(itertools.product(string.ascii_uppercase, repeat=4), VOCABULARY_SIZE - len(pieces)):
        pieces["Ġ" + "".join(letters)] = len(pieces)
    return Tokenizer.from_str(json.dumps(description))


def generate_blocks(type_name: str, standard_deviation: float, random: np.random.Generator) -> NDArray[Any]:
    """Returns 16,384 encoded blocks, one per row, whose values have mean 0 and the given standard deviation."""
    block_count = 1 << 14
    if type_name not in BLOCK_SCALES:
        dtype = {"F32": np.float32, "F16": np.float16}[type_name]
        return random.normal(0, standard_deviation, (block_count, 1)).astype(dtype)
    block_type = gguf.GGMLQuantizationType[type_name]
    blocks = random.integers(256, size=(block_count, gguf.GGML_QUANT_SIZES[block_type][1]), dtype=np.uint8)
    signs = random.choice([-1, 1], (block_count, 1))

    def set_scales(scale: float) -> None:
        for offset, ratio in BLOCK_SCALES[type_name].items():
            blocks[:, offset : offset + 2] = (signs * scale * ratio).astype(np.float16).view(np.uint8)

    set_scales(1)
    set_scales(standard_deviation / gguf.dequantize(blocks, block_type).std())
    return blocks


def get_block_layout(tensor: TensorSpec) -> tuple[int, int]:
    """Returns the block count and the bytes per block."""
    values_per_block, bytes_per_block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type_name]]
    return math.prod(tensor.shape) // values_per_block, bytes_per_block


def generate_values(tensor: TensorSpec, random: np.random.Generator) -> NDArray[Any]:
    """Scales matrices by fan_in**-0.5, so that activations stay in the range of a trained model."""
    if tensor.fill is not None:
        return np.full(tensor.shape, tensor.fill, np.float32)
    fan_in = math.prod(tensor.shape[1:]) if "patch_embd" in tensor.name else tensor.shape[-1]
    blocks = generate_blocks(tensor.type_name, fan_in**-0.5, random)
    block_indices = random.integers(len(blocks), size=get_block_layout(tensor)[0], dtype=np.uint16)
    rows = blocks.take(block_indices, axis=0).reshape(tensor.shape[0], -1)
    if tensor.name == "token_embd.weight":
        # Tied LM head: partial UTF-8 byte tokens get logit 0, because llama-server fails on output that is not UTF-8.
        rows[[token for token in range(len(CONTROL_TOKENS) + 256) if make_tokenizer().decode([token]) == "\ufffd"]] = 0
    return rows


def generate_bytes(tensor: TensorSpec, random: np.random.Generator, byte_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return generate_values(tensor, random).view(np.uint8).reshape(byte_shape)


def select_matrix_type(quantization: str, index: int | None = None, count: int = 0) -> str:
    """For `attn_v` and `ffn_down`, pass the `index` among `count` such tensors: Q4_K_M stores some in Q6_K."""
    if quantization != "Q4_K_M":
        return quantization
    eighth = count // 8
    uses_more_bits = index is not None and (not eighth <= index < 7 * count // 8 or (index - eighth) % 3 == 2)
    return "Q6_K" if uses_more_bits else "Q4_K"


def make_norm_weight(name: str, size: int) -> TensorSpec:
    return TensorSpec(f"{name}.weight", (size,), fill=1)


def make_bias(name: str, size: int) -> TensorSpec:
    return TensorSpec(f"{name}.bias", (size,), fill=0)


def describe_attention(layer: str, hidden_size: int, type_name: str, value_type_name: str) -> Iterator[TensorSpec]:
    yield from (make_norm_weight(f"{layer}.attn_{part}_norm", HEAD_SIZE) for part in "qk")
    yield from (
        TensorSpec(f"{layer}.attn_{part}.weight", (hidden_size, hidden_size), type_name) for part in ("q", "output")
    )
    yield TensorSpec(f"{layer}.attn_k.weight", (KV_HEAD_COUNT * HEAD_SIZE, hidden_size), type_name)
    yield TensorSpec(f"{layer}.attn_v.weight", (KV_HEAD_COUNT * HEAD_SIZE, hidden_size), value_type_name)


def describe_feed_forward(
    layer: str, shape: tuple[int, ...], type_name: str, down_type_name: str
) -> Iterator[TensorSpec]:
    """`shape` is (intermediate_size, hidden_size), or (expert_count, intermediate_size, hidden_size)."""
    suffix = "_exps.weight" if len(shape) == 3 else ".weight"
    yield from (TensorSpec(f"{layer}.ffn_{part}{suffix}", shape, type_name) for part in ("gate", "up"))
    yield TensorSpec(f"{layer}.ffn_down{suffix}", (*shape[:-2], shape[-1], shape[-2]), down_type_name)


def add_text_metadata(writer: Any, layer_count: int, hidden_size: int, intermediate_size: int) -> None:
    writer.add_block_count(layer_count)
    writer.add_embedding_length(hidden_size)
    writer.add_feed_forward_length(intermediate_size)
    writer.add_head_count(hidden_size // HEAD_SIZE)
    writer.add_context_length(128_000)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY_SIZE)
    add_vocabulary(writer, make_tokenizer(), "lfm2", VOCABULARY_SIZE)
    writer.add_bos_token_id(CONTROL_TOKENS.index(BOS))
    writer.add_eos_token_id(CONTROL_TOKENS.index(EOS))
    writer.add_pad_token_id(CONTROL_TOKENS.index(PAD))
    writer.add_add_bos_token(True)
    writer.add_chat_template(CHAT_TEMPLATE)


def describe_text_model(
    writer: Any,
    quantization: str,
    *,
    pattern: str,
    hidden_size: int,
    intermediate_size: int,
    experts: tuple[int, int] | None = None,
) -> Iterator[TensorSpec]:
    """`pattern` has `c` per convolution layer and `A` per attention layer. `experts` is (count, intermediate size)."""
    dense_layer_count = 2 if experts else len(pattern)
    add_text_metadata(writer, len(pattern), hidden_size, intermediate_size)
    writer.add_head_count_kv([KV_HEAD_COUNT if letter == "A" else 0 for letter in pattern])
    writer.add_shortconv_l_cache(3)
    if experts:
        writer.add_expert_count(experts[0])
        writer.add_expert_feed_forward_length(experts[1])
        writer.add_expert_used_count(4)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_leading_dense_block_count(dense_layer_count)
    type_name = select_matrix_type(quantization)
    yield TensorSpec(
        "token_embd.weight", (VOCABULARY_SIZE, hidden_size), quantization if quantization in ("F16", "Q8_0") else "Q6_K"
    )
    yield make_norm_weight("token_embd_norm", hidden_size)
    for index, letter in enumerate(pattern):
        layer = f"blk.{index}"
        yield from (make_norm_weight(f"{layer}.{part}_norm", hidden_size) for part in ("attn", "ffn"))
        if letter == "A":
            value_type_name = select_matrix_type(quantization, pattern[:index].count("A"), pattern.count("A"))
            yield from describe_attention(layer, hidden_size, type_name, value_type_name)
        else:
            yield TensorSpec(f"{layer}.shortconv.in_proj.weight", (3 * hidden_size, hidden_size), type_name)
            yield TensorSpec(f"{layer}.shortconv.conv.weight", (hidden_size, 3))
            yield TensorSpec(f"{layer}.shortconv.out_proj.weight", (hidden_size, hidden_size), type_name)
        shape: tuple[int, ...] = (intermediate_size, hidden_size)
        if experts and index >= dense_layer_count:
            shape = (*experts, hidden_size)
            yield TensorSpec(f"{layer}.ffn_gate_inp.weight", (experts[0], hidden_size))
            yield make_bias(f"{layer}.exp_probs_b", experts[0])
        yield from describe_feed_forward(layer, shape, type_name, select_matrix_type(quantization, index, len(pattern)))


def describe_drafter(
    writer: Any,
    quantization: str,
    *,
    layer_count: int,
    hidden_size: int,
    intermediate_size: int,
    target_layers: list[int],
) -> Iterator[TensorSpec]:
    type_name, rank = select_matrix_type(quantization), 256
    add_text_metadata(writer, layer_count, hidden_size, intermediate_size)
    writer.add_head_count_kv(KV_HEAD_COUNT)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_mask_token_id(CONTROL_TOKENS.index("<|mask|>"))
    writer.add_uint32("dflash.block_size", 9)
    writer.add_array("dflash.target_layers", target_layers)
    yield TensorSpec("fc.weight", (hidden_size, len(target_layers) * hidden_size), type_name)
    yield from (make_norm_weight(name, hidden_size) for name in ("enc.output_norm", "output_norm"))
    yield from (TensorSpec(f"markov_w{number}.weight", (VOCABULARY_SIZE, rank), type_name) for number in (1, 2))
    yield from (TensorSpec("conf_proj.weight", (1, hidden_size + rank)), make_bias("conf_proj", 1))
    for layer in (f"blk.{index}" for index in range(layer_count)):
        yield from (make_norm_weight(f"{layer}.{part}_norm", hidden_size) for part in ("attn", "ffn"))
        yield from describe_attention(layer, hidden_size, type_name, type_name)
        yield from describe_feed_forward(layer, (intermediate_size, hidden_size), type_name, type_name)


def describe_vision_tower(
    writer: Any,
    quantization: str,
    *,
    layer_count: int,
    hidden_size: int,
    head_count: int,
    intermediate_size: int,
    output_size: int,
) -> Iterator[TensorSpec]:
    """Vision towers are published in F16 and Q8_0. `output_size` is the hidden size of the text model."""
    patch_size, patches_per_side, merge_size, projector_size = 16, 16, 2, 2048
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("lfm2")
    writer.add_vision_block_count(layer_count)
    writer.add_vision_embedding_length(hidden_size)
    writer.add_vision_head_count(head_count)
    writer.add_vision_feed_forward_length(intermediate_size)
    writer.add_vision_projection_dim(output_size)
    writer.add_vision_patch_size(patch_size)
    writer.add_vision_image_size(patch_size * patches_per_side)
    writer.add_vision_projector_scale_factor(merge_size)
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    norms = ["v.post_ln"]
    linears = {"mm.1": (projector_size, merge_size**2 * hidden_size), "mm.2": (output_size, projector_size)}
    for layer in (f"v.blk.{index}" for index in range(layer_count)):
        norms += [f"{layer}.ln1", f"{layer}.ln2"]
        linears |= {f"{layer}.attn_{part}": (hidden_size, hidden_size) for part in ("q", "k", "v", "out")}
        linears |= {
            f"{layer}.ffn_up": (intermediate_size, hidden_size),
            f"{layer}.ffn_down": (hidden_size, intermediate_size),
        }
    yield from (
        TensorSpec("v.patch_embd.weight", (hidden_size, 3, patch_size, patch_size), "F16"),
        make_bias("v.patch_embd", hidden_size),
    )
    yield TensorSpec("v.position_embd.weight", (patches_per_side**2, hidden_size))
    for name in norms:
        yield from (make_norm_weight(name, hidden_size), make_bias(name, hidden_size))
    for name, (rows, columns) in linears.items():
        yield TensorSpec(f"{name}.weight", (rows, columns), "F16" if quantization == "F16" or columns % 32 else "Q8_0")
        yield make_bias(name, rows)


# Maps a shape name to its architecture and a function that adds its metadata to a writer and yields its tensors.
SHAPES: dict[str, tuple[str, Callable[[Any, str], Iterator[TensorSpec]]]] = {
    "350M": (
        "lfm2",
        functools.partial(describe_text_model, pattern="ccAccAccAcAcAcAc", hidden_size=1024, intermediate_size=4608),
    ),
    "1.2B": (
        "lfm2",
        functools.partial(describe_text_model, pattern="ccAccAccAcAcAcAc", hidden_size=2048, intermediate_size=8192),
    ),
    "8B-A1B": (
        "lfm2moe",
        functools.partial(
            describe_text_model,
            pattern="ccAcccAcccAcccAcccAccAcc",
            hidden_size=2048,
            intermediate_size=7168,
            experts=(32, 1792),
        ),
    ),
    "dspark-1.2B": (
        "dflash",
        functools.partial(
            describe_drafter, layer_count=5, hidden_size=2048, intermediate_size=6144, target_layers=[3, 6, 9, 12, 15]
        ),
    ),
    "mmproj-450M": (
        "clip",
        functools.partial(
            describe_vision_tower,
            layer_count=12,
            hidden_size=768,
            head_count=12,
            intermediate_size=3072,
            output_size=1024,
        ),
    ),
    "mmproj-3B": (
        "clip",
        functools.partial(
            describe_vision_tower,
            layer_count=27,
            hidden_size=1152,
            head_count=16,
            intermediate_size=4304,
            output_size=2048,
        ),
    ),
}
MODEL_NAMES = [
    f"{shape}-{quantization}"
    for shape in SHAPES
    for quantization in (QUANTIZATION_TYPES[:2] if shape.startswith("mmproj") else QUANTIZATION_TYPES)
]


def write_model(name: str, path: Path) -> None:
    """Generates each tensor lazily during the write, so that only one is in memory."""
    shape, quantization = name.rsplit("-", 1)
    architecture, describe_model = SHAPES[shape]
    random = np.random.default_rng(0)
    with open_gguf_writer(path, architecture) as writer:
        writer.add_name(f"{name} with random weights")
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization}"])
        for tensor in describe_model(writer, quantization):
            ggml_type = gguf.GGMLQuantizationType[tensor.type_name]
            byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, ggml_type)
            meta = gguf.LazyNumpyTensor.meta_with_dtype_and_shape(np.uint8, byte_shape)
            data = gguf.LazyNumpyTensor(meta=meta, func=functools.partial(generate_bytes, tensor, random, byte_shape))
            writer.add_tensor(tensor.name, data, raw_dtype=ggml_type)


def make_model_file(directory: Path, name: str) -> Path:
    """Returns the path of the model `name` in `directory`, and writes the file if it is missing."""
    path = directory / f"{name}.gguf"
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        directory.mkdir(parents=True, exist_ok=True)
        partial_path = directory / f"{name}.partial"
        write_model(name, partial_path)
        partial_path.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("names", nargs="+", choices=MODEL_NAMES, metavar="NAME", help=", ".join(MODEL_NAMES))
    args = parser.parse_args()
    for name in args.names:
        make_model_file(args.output_directory, name)


if __name__ == "__main__":
    main()
