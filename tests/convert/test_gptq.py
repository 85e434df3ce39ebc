"""The solver behind --calibration, against Algorithm 1 of the GPTQ paper (Frantar et al., 2022) in NumPy."""

import subprocess

import gguf
import numpy as np
import pytest

from support.gptq import CODE_LAYOUTS, compute_activation_order, compute_damped_hessian, make_quantizer, quantize_gptq
from support.programs import find_program

Type = gguf.GGMLQuantizationType
ROW_COUNT = 70  # more than one tile, and not a multiple of 4


def run_gptq_driver(quant_type, weights, inputs, thread_count=2):
    command = [find_program("gptq_driver"), quant_type, *weights.shape, len(inputs), thread_count]
    data = weights.astype(np.float32).tobytes() + inputs.astype(np.float32).tobytes()
    output = subprocess.run(list(map(str, command)), input=data, capture_output=True, check=True, timeout=60).stdout
    return np.frombuffer(output, np.uint8).reshape(len(weights), -1)


def make_weights_and_inputs(column_count, token_count):
    """Returns random weights, and inputs that are correlated and vary widely in scale, as in a trained model."""
    rng = np.random.default_rng(column_count)
    sources = rng.standard_normal((token_count, column_count)) / np.arange(1, column_count + 1) ** 0.7
    inputs = sources @ rng.standard_normal((column_count, column_count)) * rng.lognormal(0, 1, column_count)
    return rng.normal(0, 0.05, (ROW_COUNT, column_count)).astype(np.float32), inputs.astype(np.float32).astype(float)


def compute_output_error(weights, quantized_weights, inputs):
    return (((weights - quantized_weights) @ inputs.T) ** 2).sum()


@pytest.mark.parametrize("quant_type", CODE_LAYOUTS)
def test_gptq_matches_reference_algorithm(quant_type):
    block_size = gguf.GGML_QUANT_SIZES[Type[quant_type]][0]
    weights, inputs = make_weights_and_inputs(512 if block_size == 256 else 352, 1100)
    blocks = run_gptq_driver(quant_type, weights, inputs)
    actual = gguf.dequantize(blocks, Type[quant_type])
    round_to_grid, step = make_quantizer(quant_type, blocks)
    expected = quantize_gptq(
        weights, compute_damped_hessian(inputs), compute_activation_order(inputs, block_size), round_to_grid
    )
    # If float32 rounds a near tie differently, the rest of that row differs too.
    assert (np.abs(actual - expected) < 0.1 * np.abs(step)).all(1).mean() >= 0.9
    nearest_weights = np.stack([round_to_grid(weights[:, column], column) for column in range(weights.shape[1])], 1)
    assert compute_output_error(weights, actual, inputs) < 0.5 * compute_output_error(weights, nearest_weights, inputs)


@pytest.mark.parametrize("quant_type", ["Q4_0", "Q5_0", "Q5_1"])
def test_gptq_scale_search_has_lower_error_than_default_scales(quant_type):
    weights, inputs = make_weights_and_inputs(352, 1100)
    round_to_grid, _ = make_quantizer(quant_type, gguf.quantize(weights, Type[quant_type]))
    with_default_scales = quantize_gptq(
        weights, compute_damped_hessian(inputs), compute_activation_order(inputs, 32), round_to_grid
    )
    actual = gguf.dequantize(run_gptq_driver(quant_type, weights, inputs), Type[quant_type])
    assert compute_output_error(weights, actual, inputs) < 0.8 * compute_output_error(
        weights, with_default_scales, inputs
    )


@pytest.mark.parametrize("quant_type", ["Q4_0", "Q4_K"])
def test_gptq_output_is_invariant_to_thread_count(quant_type):
    weights, inputs = make_weights_and_inputs(512, 600)
    np.testing.assert_array_equal(
        run_gptq_driver(quant_type, weights, inputs, 1), run_gptq_driver(quant_type, weights, inputs, 5)
    )


SINGULAR_INPUTS = {
    "one token over and over": lambda inputs: np.repeat(inputs[:1], 50_000, 0),
    "fewer tokens than columns": lambda inputs: inputs[:20],
    "dead columns": lambda inputs: inputs * (np.arange(256) % 64 < 20),
    "only zeros": lambda inputs: 0 * inputs,
    "tiny": lambda inputs: 1e-22 * inputs,
    "one huge column": lambda inputs: inputs * np.r_[1e12, np.ones(255)],
}


@pytest.mark.parametrize("quant_type", ["Q4_0", "Q4_K"])
@pytest.mark.parametrize("case", SINGULAR_INPUTS)
def test_gptq_error_is_bounded_when_hessian_is_singular(quant_type, case):
    weights, inputs = make_weights_and_inputs(256, 300)
    weights[3] = 0
    actual = gguf.dequantize(run_gptq_driver(quant_type, weights, SINGULAR_INPUTS[case](inputs)), Type[quant_type])
    assert not actual[3].any()
    assert np.linalg.norm(actual - weights) < 0.5 * np.linalg.norm(weights)
