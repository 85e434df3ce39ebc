"""Algorithm 1 of the GPTQ paper (Frantar et al., 2022) in NumPy, on the quantization grids of GGUF blocks."""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Quantizer = Callable[[Array, int], Array]  # (column values, column index) -> nearest grid values
QuantizationType = gguf.GGMLQuantizationType

# Per type: the number of steps from the lowest code to the highest, and the bytes of a block that store codes.
CODE_LAYOUTS = {
    "Q4_0": (15, slice(2, None)),
    "Q5_0": (31, slice(2, None)),
    "Q5_1": (31, slice(4, None)),
    "Q8_0": (254, slice(2, None)),
    "Q4_K": (15, slice(16, None)),
    "Q5_K": (31, slice(16, None)),
    "Q6_K": (63, slice(0, 192)),
}


def make_quantizer(type_name: str, blocks: Array) -> tuple[Quantizer, Array]:
    """Returns a round-to-nearest quantizer for the scales in `blocks`, and the step size of each weight.

    The paper does not specify the grid, so it is taken from the blocks under test.
    """
    step_count, codes = CODE_LAYOUTS[type_name]
    bounds = []
    for byte in (0x81, 0x7F) if type_name == "Q8_0" else (0, 0xFF):
        saturated = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[QuantizationType[type_name]][1]).copy()
        saturated[:, codes] = byte
        bounds.append(gguf.dequantize(saturated, QuantizationType[type_name]).reshape(len(blocks), -1).astype(float))
    lowest, step = bounds[0], (bounds[1] - bounds[0]) / step_count

    def round_to_nearest(values: Array, column: int) -> Array:
        codes = np.rint((values - lowest[:, column]) / step[:, column]).clip(0, step_count)
        return np.asarray(lowest[:, column] + codes * step[:, column])

    return round_to_nearest, step


def compute_damped_hessian(inputs: Array) -> Array:
    """Returns the Hessian of `inputs` with the damping specified in docs/calibration.md."""
    hessian = inputs.T @ inputs
    diagonal = np.diag(hessian)
    return np.asarray(hessian + np.diag(diagonal * (0.01 + 0.5 * len(diagonal) / len(inputs)) + 1e-4 * diagonal.mean()))


def compute_activation_order(inputs: Array, block_size: int) -> Array:
    energies = (inputs**2).sum(0)
    return np.lexsort((-energies, -energies.reshape(-1, block_size).max(1).repeat(block_size)))


def quantize_gptq(weights: Array, hessian: Array, order: Array, quantize: Quantizer) -> Array:
    remaining, result = weights[:, order].astype(float), np.empty(weights.shape)
    cholesky = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    for j, column in enumerate(order):
        result[:, column] = quantize(remaining[:, j], column)
        remaining[:, j:] -= np.outer((remaining[:, j] - result[:, column]) / cholesky[j, j], cholesky[j, j:])
    return result
