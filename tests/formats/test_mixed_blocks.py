"""A model with every block type that is widened at load, against its dequantized copy in transformers."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from support.checkpoints import finalize_gguf, read_gguf, run_runnel, save_tensors
from support.models import write_hf_directory
from support.models_gguf import to_gguf_name, write_text_gguf
from support.models_random import RANDOM_MODELS, Model
from support.parity import compute_row_errors, load_transformers_model, make_random_tokens, run_driver

Type = gguf.GGMLQuantizationType
LOADED_BITS_PER_WEIGHT = {
    **dict.fromkeys(["IQ3_S", "IQ3_XXS"], 4.5625),
    **dict.fromkeys(["IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"], 3.5625),
    **dict.fromkeys(["TQ2_0", "TQ1_0"], 2.5),
    "NVFP4": 16,
}
TOKENS = make_random_tokens(240, seed=0)


def make_random_blocks(block_type, shape, rng):
    """Returns blocks of random bytes, with scales that give each row an L2 norm of about 1."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[block_type]
    blocks = rng.integers(0, 256, (np.prod(shape) // block_size, block_bytes), np.uint8)
    if block_type == Type.NVFP4:
        blocks[:, :4] &= 15
        return blocks.reshape(*shape[:-1], -1)

    def set_scales(scale):
        words, half = blocks.view(np.uint16), np.float16(scale).view(np.uint16)
        if block_type == Type.IQ1_M:
            words[:, -4:] = words[:, -4:] & 0xFFF | (half >> np.arange(0, 16, 4) & 15) << 12
        else:
            words[:, -1 if block_type in (Type.TQ1_0, Type.TQ2_0) else 0] = half

    set_scales(1)
    set_scales(shape[-1] ** -0.5 / gguf.dequantize(blocks[:64], block_type).std())
    return blocks.reshape(*shape[:-1], -1)


def write_with_same_metadata(reader, tensors, path):
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=field.types[-1])
    for name, (data, block_type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=block_type)
    finalize_gguf(writer)
    return path


@dataclass
class ModelPair:
    gguf_path: Path
    reference_directory: Path
    values: dict
    types: dict


@pytest.fixture(scope="module")
def model_pair(tmp_path_factory):
    """The small MoE model with dimensions that are multiples of the block size 256."""
    directory, rng, small_model = (
        tmp_path_factory.mktemp("model_pair"),
        np.random.default_rng(0),
        RANDOM_MODELS["moe"](),
    )
    config = small_model.config | {"hidden_size": 256, "moe_intermediate_size": 256, "num_attention_heads": 4}
    wide_tensors = {}
    for name, values in small_model.tensors.items():
        sizes = {192: 256, 576: 768} | ({64: 256} if ".experts." in name else {})
        wide_tensors[name] = np.resize(values, [sizes.get(size, size) for size in values.shape])
    write_text_gguf(Model(config, wide_tensors), "mixed", "F16", directory / "wide.gguf")

    reader, block_types, mixed_tensors = (
        gguf.GGUFReader(directory / "wide.gguf"),
        itertools.cycle(LOADED_BITS_PER_WEIGHT),
        {},
    )
    for tensor in reader.tensors:
        block_type = Type[next(block_types)] if tensor.tensor_type == Type.F16 else Type.F32
        mixed_tensors[tensor.name] = (
            tensor.data if block_type == Type.F32 else make_random_blocks(block_type, tensor.data.shape, rng),
            block_type,
        )
    values = {name: gguf.dequantize(data, block_type) for name, (data, block_type) in mixed_tensors.items()}
    for name, tensor in wide_tensors.items():
        expert = re.search(r"experts\.(\d+)", name)
        wide_tensors[name] = values[to_gguf_name(name)][int(expert[1]) if expert else ...].reshape(tensor.shape)
    write_hf_directory(Model(config, wide_tensors), directory / "reference")
    save_tensors(directory / "reference" / "model.safetensors", wide_tensors)  # in float32
    return ModelPair(
        write_with_same_metadata(reader, mixed_tensors, directory / "mixed.gguf"),
        directory / "reference",
        values,
        {name: block_type.name for name, (_, block_type) in mixed_tensors.items()},
    )


def compute_logits(path, chunk_size=24):
    return run_driver("text", path, chunk_size, stdin=TOKENS).reshape(len(TOKENS), -1)


class Q8MatmulMode(torch.overrides.TorchFunctionMode):
    """Rounds both operands of every matmul to Q8_0, except for the router."""

    def __torch_function__(self, function, _types, arguments=(), options=None):
        if function is torch.nn.functional.linear and len(arguments[1]) > 8:
            operands = (
                gguf.dequantize(gguf.quantize(operand.numpy(), Type.Q8_0), Type.Q8_0) for operand in arguments[:2]
            )
            arguments = tuple(map(torch.from_numpy, operands))
        return function(*arguments, **options or {})


def test_mixed_block_logits_match_dequantized_reference(model_pair):
    """The only error is 8-bit activation rounding, which is smaller than that of rounding both operands."""
    model, _ = load_transformers_model(model_pair.reference_directory)
    model.set_experts_implementation("eager")
    expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    with Q8MatmulMode():
        q8_error = np.median(compute_row_errors(model(torch.tensor([TOKENS])).logits[0].numpy(), expected))
    assert np.median(compute_row_errors(compute_logits(model_pair.gguf_path), expected)) < q8_error < 0.1


def test_mixed_block_logits_are_invariant_to_chunk_size(model_pair):
    for chunk_size in (1, 7):
        np.testing.assert_array_equal(
            compute_logits(model_pair.gguf_path, chunk_size), compute_logits(model_pair.gguf_path)
        )


def test_quantize_to_f32_decodes_every_block_type(model_pair, tmp_path):
    assert run_runnel("quantize", model_pair.gguf_path, tmp_path / "out.gguf", "F32").returncode == 0
    written = read_gguf(tmp_path / "out.gguf").values
    for name, values in model_pair.values.items():
        np.testing.assert_array_equal(written[name], values, err_msg=name)


def test_inspect_reports_memory_after_widening(model_pair):
    report = run_runnel("inspect", model_pair.gguf_path, "--verify").stdout
    assert report.split()[-2:] == ["faults", "none"]
    expected = sum(
        values.size * LOADED_BITS_PER_WEIGHT.get(model_pair.types[name], 32) / 8
        for name, values in model_pair.values.items()
    )
    expected += 3 * (32 - 8) * 256 * 4  # each router's 8 rows are padded to an output tile of 32
    assert float(re.search(r"([\d.]+) MiB for the weights", report)[1]) == pytest.approx(expected / 2**20, abs=0.06)
