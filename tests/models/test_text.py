"""Logits at every position against transformers."""

import numpy as np
import pytest

from support.models import make_gguf_file, make_hf_directory
from support.parity import F16_TOLERANCE, compute_row_errors, load_reference_model, make_random_tokens, run_driver

# More than two pages. With this seed no expert selection is within 0.001 of a tie, which rounding could flip.
TOKENS = make_random_tokens(75, seed=94)


def compute_reference_logits(model):
    import torch

    return model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize("name", ["dense", "moe", "llama", "vl", "lfm3", "lfm3-vl"])
@pytest.mark.parametrize("source", ["directory", "F32", "F16", "BF16"])
def test_logits_match_transformers(name, source):
    path = make_hf_directory(name) if source == "directory" else make_gguf_file(name, source)
    actual = run_driver("text", path, len(TOKENS), stdin=TOKENS)
    assert compute_row_errors(actual, compute_reference_logits(load_reference_model(name))).max() < F16_TOLERANCE


@pytest.mark.parametrize("name", ["dense", "moe", "lfm3"])
@pytest.mark.parametrize("matrix_type", ["F16", "Q4_0"])
def test_logits_are_invariant_to_chunk_size(name, matrix_type):
    single_chunk, *chunked = (
        run_driver("text", make_gguf_file(name, matrix_type), chunk_size, stdin=TOKENS) for chunk_size in (75, 1, 7)
    )
    for logits in chunked:
        np.testing.assert_array_equal(logits, single_chunk)


def test_lfm3_tolerance_detects_full_rope():
    """transformers rotates every pair of dimensions when it loads the published config unmodified."""
    import torch
    import transformers

    expected = compute_reference_logits(load_reference_model("lfm3"))
    full_rope_model = transformers.AutoModelForCausalLM.from_pretrained(make_hf_directory("lfm3"), dtype=torch.float32)
    assert (
        compute_row_errors(compute_reference_logits(full_rope_model.requires_grad_(False)), expected).mean()
        > 10 * F16_TOLERANCE
    )


@pytest.mark.parametrize("matrix_type", ["Q8_0", "Q4_0"])
def test_quantized_logits_match_transformers_on_same_weights(matrix_type):
    """The only error is 8-bit activation rounding, so the bound is twice the error of Q8_0 weights."""
    import copy

    import gguf
    import torch

    def compute_quantized_logits(quant_type):
        model = copy.deepcopy(load_reference_model("dense"))
        for weights in model.parameters():
            if weights.ndim == 2:
                weights.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weights.numpy(), quant_type), quant_type)))
        return compute_reference_logits(model)

    types = gguf.GGMLQuantizationType
    q8_error = compute_row_errors(
        compute_quantized_logits(types.Q8_0), compute_reference_logits(load_reference_model("dense"))
    ).mean()
    actual = run_driver("text", make_gguf_file("dense", matrix_type), len(TOKENS), stdin=TOKENS)
    assert compute_row_errors(actual, compute_quantized_logits(types[matrix_type])).mean() < 2 * q8_error
