"""The tensor types of each quantization preset, and handling of the output file."""

import os
import resource
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest

from support.checkpoints import convert_and_read, read_gguf, run_expecting_error, run_runnel
from support.models import make_gguf_file, make_hf_directory
from support.models_gguf import write_text_gguf
from support.models_random import RANDOM_MODELS, Model, make_lfm2_config
from support.programs import find_program, require_shared_directory

ATTENTION_LAYERS = (2, 5, 8, 10, 12, 14)


@pytest.fixture(scope="module")
def wide_model_path(tmp_path_factory):
    """A model with the layer layout of LFM2.5-1.2B and hidden size 256, the block size of K-quants."""
    small_tensors, rng, tensors = RANDOM_MODELS["dense"]().tensors, np.random.default_rng(0), {}
    sizes = {192: 256, 576: 768}
    for name, values in small_tensors.items():
        shape = [sizes.get(size, size) for size in values.shape]
        layers = {"0": [i for i in range(16) if i not in ATTENTION_LAYERS], "1": ATTENTION_LAYERS}.get(
            name.split(".")[2], []
        )
        names = [f"model.layers.{i}.{name.split('.', 3)[3]}" for i in layers] if "layers" in name else [name]
        tensors |= {tensor_name: rng.standard_normal(shape, np.float32) for tensor_name in names}
    config = make_lfm2_config(8, 2, ["full_attention" if i in ATTENTION_LAYERS else "conv" for i in range(16)])
    path = tmp_path_factory.mktemp("wide") / "wide.gguf"
    write_text_gguf(Model(config | {"hidden_size": 256}, tensors), "wide", "F16", path)
    return path


@pytest.fixture(scope="module")
def wide_gguf(wide_model_path):
    return read_gguf(wide_model_path)


def run_quantize(source, output_path, quant_type, *flags):
    result = run_runnel("quantize", source, output_path, quant_type, *flags)
    assert (result.returncode, result.stdout) == (0, f"{output_path}\n"), result.stderr
    return read_gguf(output_path)


@pytest.mark.parametrize(
    ("quant_type", "file_type", "type_counts", "max_rms_error"),
    [
        ("Q8_0", 7, {"Q8_0": 93}, 0.006),
        ("q4_0", 2, {"Q4_0": 92, "Q6_K": 1}, 0.09),
        ("Q4_K_M", 15, {"Q4_K": 82, "Q6_K": 11}, 0.075),
        ("Q5_K_M", 17, {"Q5_K": 82, "Q6_K": 11}, 0.04),
        ("Q6_K", 18, {"Q6_K": 93}, 0.02),
        ("BF16", 32, {"BF16": 93}, 0.002),
    ],
)
def test_quantize_selects_tensor_types_of_preset(
    quant_type, file_type, type_counts, max_rms_error, wide_model_path, wide_gguf, output_path
):
    result = run_quantize(wide_model_path, output_path, quant_type)
    assert Counter(result.types.values()) == type_counts | {"F32": 55}
    assert result.metadata == wide_gguf.metadata | {"general.file_type": file_type, "general.quantization_version": 2}
    for name, values in wide_gguf.values.items():
        assert np.sqrt(np.mean((result.values[name] - values) ** 2)) < max_rms_error, name
        if result.types[name] in ("Q4_0", "Q8_0"):
            assert (
                result.raw_bytes[name] == gguf.quantize(values, gguf.GGMLQuantizationType[result.types[name]]).tobytes()
            )
    if quant_type.endswith("_M"):
        q6_k_tensors = [f"blk.{i}.ffn_down" for i in (0, 1, 4, 7, 10, 13, 14, 15)] + [
            "blk.8.attn_v",
            "blk.14.attn_v",
            "token_embd",
        ]
        assert {result.types[f"{name}.weight"] for name in q6_k_tensors} == {"Q6_K"}


@pytest.mark.parametrize("quant_type", ["Q4_0", "Q4_K_M"])
def test_quantize_matches_llama_quantize_types_and_accuracy(quant_type, output_path):
    directory = require_shared_directory() / "models" / "toy-vl"
    source, expected = read_gguf(directory / "toy-vl-F16.gguf"), read_gguf(directory / f"toy-vl-{quant_type}.gguf")
    actual = run_quantize(directory / "toy-vl-F16.gguf", output_path, quant_type)
    assert (actual.types, actual.metadata) == (expected.types, expected.metadata)
    actual_error, reference_error = (
        sum(np.sum((m.values[n] - v) ** 2) for n, v in source.values.items()) for m in (actual, expected)
    )
    assert actual_error <= reference_error


@pytest.mark.parametrize(("quant_type", "fallback"), [("Q4_K_M", "Q5_0"), ("Q5_K_M", "Q5_1"), ("Q6_K", "Q8_0")])
def test_quantize_uses_fallback_type_when_row_is_not_a_multiple_of_block_size(quant_type, fallback, output_path):
    types = convert_and_read(make_hf_directory("vl"), output_path, "--type", quant_type).types
    assert (types["blk.0.ffn_up.weight"], types["token_embd.weight"]) == (fallback, "Q8_0")
    assert types["blk.0.ffn_down.weight"] == quant_type[:4]
    mmproj_types = read_gguf(output_path.with_name("mmproj-m.gguf")).types
    names = ("mm.1.weight", "v.blk.0.ffn_down.weight", "v.patch_embd.weight", "v.position_embd.weight")
    assert [mmproj_types[name] for name in names] == ["Q8_0", "F16", "F32", "F32"]


def test_quantize_keeps_routers_in_float32(output_path):
    types = run_quantize(make_gguf_file("moe"), output_path, "Q4_0").types
    names = ("ffn_gate_inp.weight", "exp_probs_b.bias", "ffn_up_exps.weight")
    assert [types[f"blk.2.{name}"] for name in names] == ["F32", "F32", "Q4_0"]


def test_quantize_keeps_lfm3_conv_weights_and_rope_factors_in_float32(output_path):
    types = run_quantize(make_gguf_file("lfm3"), output_path, "Q4_0").types
    names = ("rope_freqs", "blk.0.shortconv.conv", "blk.1.post_ffw_norm", "blk.1.attn_gate")
    assert [types[f"{name}.weight"] for name in names] == ["F32", "F32", "F32", "Q4_0"]
    convert_and_read(make_hf_directory("lfm3-vl"), output_path, "--type", "Q4_0", "--force")
    mmproj_types = read_gguf(output_path.with_name("mmproj-m.gguf")).types
    names = ("v.blk.0.conv2d_spatial.weight", "v.patch_embd.weight.1", "mm.0.weight")
    assert [mmproj_types[name] for name in names] == ["F32", "F32", "Q8_0"]


def test_quantize_output_is_invariant_to_thread_count(output_path):
    results = set()
    for thread_count in (1, 5):
        assert (
            run_runnel(
                "convert",
                make_hf_directory("moe"),
                "-o",
                output_path,
                "--type",
                "Q4_K_M",
                "--force",
                "-t",
                thread_count,
            ).returncode
            == 0
        )
        results.add(output_path.read_bytes())
    assert len(results) == 1


def test_quantize_warns_when_input_is_already_quantized(output_path):
    assert "already quantized" in run_runnel("quantize", make_gguf_file("dense", "Q8_0"), output_path, "Q4_0").stderr


def test_output_file_is_overwritten_only_with_force(output_path):
    mmproj = output_path.with_name("mmproj-m.gguf")
    mmproj.write_text("precious")
    assert "mmproj-m.gguf already exists" in run_expecting_error("convert", make_hf_directory("vl"), "-o", output_path)
    assert [file.read_text() for file in output_path.parent.iterdir()] == ["precious"]
    convert_and_read(make_hf_directory("vl"), output_path)
    assert mmproj.read_bytes().startswith(b"GGUF")
    assert "not a regular file" in run_expecting_error("quantize", output_path, output_path.parent, "Q8_0", "--force")
    assert "No such file" in run_expecting_error(
        "quantize", output_path, output_path.parent / "absent" / "m.gguf", "Q8_0"
    )


def test_input_file_is_never_overwritten(copy_checkpoint, output_path):
    directory = copy_checkpoint("dense").path
    convert_and_read(directory, output_path)
    original_content = output_path.read_bytes()
    (directory / "link.gguf").symlink_to(output_path)
    for command in [
        ("quantize", output_path, output_path, "Q8_0"),
        ("quantize", directory / "link.gguf", output_path, "Q8_0"),
        ("convert", make_hf_directory("drafter"), "--target-model-dir", output_path, "-o", output_path),
        ("convert", directory, "-o", directory / "model.safetensors"),
        ("convert", directory, "-o", directory / "tokenizer.json"),
    ]:
        assert "is an input" in run_expecting_error(*command, "--force")
    assert output_path.read_bytes() == original_content


def test_quantize_keeps_existing_file_when_write_fails(output_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    output_path.write_text("precious")
    assert "File too large" in run_expecting_error(
        "quantize", make_gguf_file("dense"), output_path, "Q8_0", "--force", preexec_fn=limit_file_size
    )
    assert [file.read_text() for file in output_path.parent.iterdir()] == ["precious"]


def is_writing(process, directory):
    try:
        return any(os.readlink(link).startswith(str(directory)) for link in Path(f"/proc/{process.pid}/fd").iterdir())
    except FileNotFoundError:  # a descriptor was closed during iteration
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_quantize_leaves_no_file_when_interrupted(signal_number, wide_model_path, output_path):
    command = [find_program("runnel"), "quantize", wide_model_path, output_path, "Q4_K_M", "-t", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not is_writing(process, output_path.parent):
            time.sleep(0.001)
        process.send_signal(signal_number)
        assert "interrupted" in process.communicate(timeout=20)[1]
    assert process.returncode == 130
    assert not list(output_path.parent.iterdir())
