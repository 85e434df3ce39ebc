"""`runnel inspect`."""

import re

import numpy as np
import pytest

from support.checkpoints import run_expecting_error, run_runnel
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file
from support.models_random import RANDOM_MODELS


def run_inspect(*arguments):
    result = run_runnel("inspect", *arguments)
    assert result.returncode == 0, result.stderr
    return " ".join(result.stdout.split())


@pytest.mark.parametrize("get_model_path", [make_gguf_file, make_hf_directory])
def test_inspect_reports_text_model_properties(get_model_path):
    text = run_inspect(get_model_path("moe"), "--verify")
    parameter_count = sum(values.size for values in RANDOM_MODELS["moe"]().tensors.values())
    assert "architecture lfm2moe" in text
    assert "5 (3 convolution, 2 attention), width 192 experts 4 of 8" in text
    assert f"parameters {parameter_count / 1e6:.1f} million" in text
    assert "512.0 KiB of KV cache per 1024 tokens" in text  # 2 layers x (K and V) x 64 values x 2 bytes
    assert text.endswith("faults none")


def test_inspect_reports_lfm3_properties():
    text = run_inspect(make_hf_directory("lfm3-vl"), "--verify")
    assert "architecture lfm3" in text and "5 (3 convolution, 2 attention)" in text
    assert "1.0 MiB of KV cache per 1024 tokens" in text  # 2 layers x (K and V) x 128 values x 2 bytes
    assert "needs a text model of width 192" in text and text.endswith("faults none")


def test_inspect_reports_requirements_of_mmproj_and_drafter():
    assert "needs a text model of width 192" in run_inspect(make_mmproj_file("vl"))
    assert "needs a text model of width 192" in run_inspect(make_hf_directory("vl"))
    assert "with hidden states from layers 1 2 4" in run_inspect(make_gguf_file("drafter"))


def test_inspect_reports_drafter_memory_after_4_bit_quantization():
    """Only the Markov head's embedding table keeps its stored type."""
    path = make_gguf_file("drafter")
    sizes = [
        values.size * (4 if values.ndim == 1 else 2 if "markov_w1" in name else 18 / 32)
        for name, values in RANDOM_MODELS["drafter"]().tensors.items()
    ]
    amount, unit = re.search(r"([\d.]+) (.)iB for the weights", run_inspect(path)).groups()
    assert float(amount) * {"K": 2**10, "M": 2**20}[unit] == pytest.approx(sum(sizes), rel=0.05)


def test_inspect_lists_keys_and_tensors():
    text = run_inspect(make_gguf_file("dense", "Q4_0"), "--keys", "--tensors")
    assert "lfm2.attention.head_count_kv = [0, 2, 0, 2, 0]" in text
    assert "blk.0.shortconv.in_proj.weight Q4_0 [192, 576]" in text


def test_inspect_prints_partial_report_when_tensor_is_missing(copy_checkpoint):
    directory = copy_checkpoint("dense")
    del directory.tensors["model.layers.2.ffn_norm.weight"]
    assert "lfm2" in run_runnel("inspect", directory.save()).stdout
    assert "blk.2.ffn_norm.weight is missing" in run_expecting_error("inspect", directory.path)


def test_inspect_reports_template_syntax_error(copy_checkpoint):
    directory = copy_checkpoint("dense").path
    (directory / "chat_template.jinja").write_text("\n{% if %}")
    assert "line 2" in run_expecting_error("inspect", directory)


def test_inspect_reads_weights_only_with_verify(copy_checkpoint):
    directory = copy_checkpoint("dense")
    directory.tensors["model.layers.2.conv.in_proj.weight"][7, 9] = np.nan
    assert "faults none (--verify" in run_inspect(directory.save())
    assert "in_proj.weight contains NaN at row 7, column 9" in run_expecting_error(
        "inspect", directory.path, "--verify"
    )
