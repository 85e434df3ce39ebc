"""Tests the scripts that `make benchmarks` runs."""

import collections
import math
import subprocess
import sys

import gguf
import numpy as np
import pytest

from support.models import make_gguf_file
from support.programs import ROOT, find_program

sys.path.append(str(ROOT / "benchmarks"))
from peers import format_comparison
from random_models import SHAPES, TensorSpec, generate_values, get_block_layout


def list_tensors(shape, quantization):
    architecture, describe_model = SHAPES[shape]
    return list(describe_model(gguf.GGUFWriter(None, architecture), quantization))


def test_random_models_match_published_tensor_types_and_sizes():
    dense, experts = list_tensors("1.2B", "Q4_0"), list_tensors("8B-A1B", "Q4_K_M")
    assert collections.Counter(tensor.type_name for tensor in dense) == {"F32": 55, "Q4_0": 92, "Q6_K": 1}
    assert round(sum(math.prod(get_block_layout(tensor)) for tensor in dense) / 2**20, 2) == 661.25
    assert collections.Counter(tensor.type_name for tensor in experts) == {"F32": 123, "Q4_K": 118, "Q6_K": 15}


@pytest.mark.parametrize("type_name", ["F32", "F16", "Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_random_matrix_has_unit_row_norm_and_zero_mean(type_name):
    stored = generate_values(TensorSpec("matrix", (512, 1024), type_name), np.random.default_rng(0))
    matrix = gguf.dequantize(stored, gguf.GGMLQuantizationType[type_name])
    assert matrix.shape == (512, 1024)
    assert np.linalg.norm(matrix, axis=1).mean() == pytest.approx(1, abs=0.1)
    assert abs(matrix.mean()) < 0.05 * matrix.std()


def test_comparison_reports_median_of_per_pair_ratios():
    assert format_comparison([[10, 40, 30], [10, 10, 20]]) == ["30.0", "10.0", "1.50 (1.00 to 4.00)"]
    assert format_comparison([[2], [5]], is_time=True) == ["2.00", "5.00", "2.50 (2.50 to 2.50)"]


def test_peers_times_runnel_on_existing_model_when_no_peer_is_specified(tmp_path):
    (tmp_path / "350M-F16.gguf").symlink_to(make_gguf_file("dense"))
    flags = [
        "--runnel",
        find_program("runnel"),
        "--models",
        tmp_path,
        "--pairs",
        "1",
        "--tokens",
        "2",
        "--threads",
        "1",
    ]
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks/peers.py", *flags, "bench/350M"], text=True)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()[-2:]]
    assert [row[:2] + row[3:] for row in rows] == [["Prefill", "350M F16", "", ""], ["Decode", "350M F16", "", ""]]
    assert all(float(row[2]) > 0 for row in rows)
