"""Every block type against the `gguf` package."""

import subprocess

import gguf
import numpy as np
import pytest

from support.programs import find_program

Type = gguf.GGMLQuantizationType
BASIC_TYPES = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
K_TYPES = ["Q4_K", "Q5_K", "Q6_K"]
READ_ONLY_TYPES = ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "TQ1_0", "TQ2_0"]
GRID_TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def run_codec(command, block_type, array):
    arguments = [find_program("formats_driver"), command, block_type]
    return subprocess.run(arguments, input=array.tobytes(), capture_output=True, check=True).stdout


def round_trip(block_type, values):
    blocks = np.frombuffer(run_codec("encode", block_type, values.astype(np.float32)), np.uint8)
    return gguf.dequantize(blocks, Type[block_type]).reshape(values.shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales include NaN and infinity
@pytest.mark.parametrize("block_type", BASIC_TYPES + K_TYPES + READ_ONLY_TYPES + GRID_TYPES)
def test_decode_matches_gguf_package_on_random_bytes(block_type):
    """There are enough blocks to cover every entry of each codebook."""
    blocks = np.random.default_rng(0).integers(0, 256, 1001 * gguf.GGML_QUANT_SIZES[Type[block_type]][1], np.uint8)
    decoded = np.frombuffer(run_codec("decode", block_type, blocks), np.float32)
    np.testing.assert_array_equal(decoded, gguf.dequantize(blocks, Type[block_type]))


@pytest.mark.parametrize(("block_type", "levels"), [("Q1_0", [-1, 1]), ("Q2_0", [-1, 0, 1, 2])])
def test_decode_matches_llama_cpp_layout_for_q1_0_and_q2_0(block_type, levels):
    """llama.cpp defines a block as a 16-bit scale, then 16 bytes of codes, least significant bit first."""
    rng, bits_per_code = np.random.default_rng(0), len(levels) // 2
    scales = rng.standard_normal((100, 1)).astype(np.float16)
    codes = rng.integers(0, len(levels), (100, 128 // bits_per_code))
    bits = (codes[..., None] >> np.arange(bits_per_code) & 1).reshape(100, 128)
    blocks = np.c_[scales.view(np.uint8), np.packbits(bits, axis=1, bitorder="little")]
    decoded = np.frombuffer(run_codec("decode", block_type, blocks), np.float32)
    np.testing.assert_array_equal(decoded, (scales * np.float32(levels)[codes]).ravel())


@pytest.mark.parametrize("block_type", BASIC_TYPES)
def test_encode_is_bit_identical_to_gguf_package(block_type):
    rng = np.random.default_rng(1)
    wide_range = rng.standard_normal((2000, 32)) * 10 ** rng.uniform(-9, 3, (2000, 1))
    ties = rng.integers(-16, 17, (500, 32)) / 2  # equal extremes of either sign, and values between two codes
    halves = np.c_[np.full(500, 127), rng.integers(-254, 255, (500, 31)) / 2]
    values = np.r_[wide_range, ties, halves, np.zeros((1, 32)), np.full((1, 32), -3)].astype(np.float32)
    assert run_codec("encode", block_type, values) == gguf.quantize(values, Type[block_type]).tobytes()


# The RMS errors of ggml_quantize_chunk in llama.cpp b10566 on the same values.
@pytest.mark.parametrize(
    ("block_type", "normal_error", "heavy_tailed_error"),
    [("Q4_K", 0.07168, 0.12112), ("Q5_K", 0.03623, 0.06104), ("Q6_K", 0.01776, 0.03194)],
)
def test_k_quants_are_as_accurate_as_llama_cpp(block_type, normal_error, heavy_tailed_error):
    rng = np.random.RandomState(2)  # the RandomState stream is stable across NumPy versions
    for values, max_error in [
        (rng.standard_normal(1 << 17), normal_error),
        (rng.standard_t(4, 1 << 17), heavy_tailed_error),
    ]:
        assert np.sqrt(np.mean((round_trip(block_type, values) - values) ** 2)) <= max_error


@pytest.mark.parametrize(("block_type", "levels"), [("Q4_K", 15), ("Q5_K", 31), ("Q6_K", 63)])
def test_k_quants_error_is_within_one_step_on_edge_case_blocks(block_type, levels):
    noise = np.random.default_rng(3).uniform(-1, 1, 256)
    spike = np.eye(256)[77]
    constant = np.ones(256)
    values = np.array([constant, -constant, spike, -spike, 5 + noise, noise - 5, noise * 6e4, noise * 1e-4, 0 * noise])
    step_size = 2 * np.abs(values).max(axis=1) / levels
    assert np.all(np.abs(round_trip(block_type, values) - values).max(axis=1) <= step_size)
    assert np.abs(round_trip(block_type, noise * 1e-40)).max() < 1e-30


def test_encode_rejects_read_only_type():
    with pytest.raises(subprocess.CalledProcessError) as error_info:
        run_codec("encode", "Q3_K", np.zeros(256, np.float32))
    assert b"Q3_K can be read but not written" in error_info.value.stderr
