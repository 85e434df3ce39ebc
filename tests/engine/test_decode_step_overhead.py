"""Decode step overhead, in machine-independent counts of allocations and barriers."""

import json
import subprocess

import gguf
import pytest

from support.models import make_gguf_file
from support.programs import find_program


def measure_step(*arguments):
    return json.loads(subprocess.check_output([find_program("step_driver"), *map(str, arguments)], timeout=120))


@pytest.mark.parametrize("sequence_count", [1, 4])
@pytest.mark.parametrize("name", ["dense", "moe", "llama", "lfm3"])
def test_decode_step_has_no_allocations_and_bounded_barrier_count(name, sequence_count):
    model = make_gguf_file(name, "Q4_0")
    layer_count = next(f.contents() for key, f in gguf.GGUFReader(model).fields.items() if key.endswith(".block_count"))
    step = measure_step(model, sequence_count)
    assert step["allocations"] == 0
    assert 0 < step["barriers"] <= 5 * layer_count + 2  # 2 for the LM head and sampling


@pytest.mark.parametrize("drafter", ["dense", "drafter"])
def test_decode_step_has_no_allocations_with_either_drafter_type(drafter):
    assert measure_step(make_gguf_file("dense"), 2, make_gguf_file(drafter))["allocations"] == 0
