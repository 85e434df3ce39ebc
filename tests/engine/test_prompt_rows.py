"""Logits for a range of prompt positions."""

from types import SimpleNamespace

import numpy as np
import pytest

from support.models import make_gguf_file
from support.parity import F16_TOLERANCE, compute_row_errors, load_reference_model, make_random_tokens, run_driver

TOKENS = make_random_tokens(130, seed=94)  # more rows than one step delivers


def run_rows_driver(model, start, end, scenario="alone"):
    values = run_driver("rows", model, start, end, scenario, stdin=TOKENS)
    rows = values[2:-3].reshape(end - start, -1) if end > start else values[2:-3].reshape(0, 1)
    assert list(rows[:, 0]) == list(range(start, end))
    return SimpleNamespace(cached=values[0], preemptions=values[1], rows=rows[:, 1:], logprobs=values[-3:])


@pytest.mark.parametrize("name", ["dense", "llama"])
def test_prompt_rows_match_transformers(name):
    import torch

    expected = load_reference_model(name)(torch.tensor([TOKENS])).logits[0].numpy()
    assert compute_row_errors(run_rows_driver(make_gguf_file(name), 0, 130).rows, expected).max() < F16_TOLERANCE


@pytest.mark.parametrize(("start", "end"), [(25, 130), (26, 70), (129, 130)])
def test_prompt_rows_are_invariant_to_range_cache_batching_and_preemption(start, end):
    model = make_gguf_file("dense", "Q4_0")
    all_rows, without_rows = run_rows_driver(model, 0, 130), run_rows_driver(model, 0, 0)
    results = {
        scenario: run_rows_driver(model, start, end, scenario)
        for scenario in ("alone", "cached", "crowded", "preempted")
    }
    for scenario, result in results.items():
        np.testing.assert_array_equal(result.rows, all_rows.rows[start:end], scenario)
        np.testing.assert_array_equal(result.logprobs, without_rows.logprobs, scenario)
    assert 0 < results["cached"].cached <= start and results["preempted"].preemptions > 0


@pytest.mark.parametrize(("start", "end"), [(-1, 5), (6, 5), (0, 131)])
def test_prompt_rows_reject_range_outside_prompt(start, end):
    with pytest.raises(AssertionError, match="expected a range within the prompt's 130"):
        run_rows_driver(make_gguf_file("dense"), start, end)
