"""Projector output for an image file, against transformers."""

import io

import numpy as np
import pytest
from PIL import Image

from support.models import make_hf_directory, make_mmproj_file
from support.parity import F16_TOLERANCE, compute_row_errors, load_image_processor, load_reference_model, run_driver

TOLERANCE = F16_TOLERANCE / 4  # attention over hundreds of patches averages out rounding errors


def make_noise_image(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def compute_runnel_embeddings(path, image):
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=0)
    return run_driver("vision", path, stdin=file.getvalue())


def compute_reference_embeddings(name, image, **settings):
    import torch

    inputs = load_image_processor(make_hf_directory(name))(images=[image], return_tensors="pt", **settings)
    return torch.cat(load_reference_model(name).get_image_features(**inputs).pooler_output).numpy()


# The sizes upsample the position embeddings, downsample them along one axis, and produce tiles and a thumbnail.
@pytest.mark.parametrize("size", [(333, 290), (700, 90), (1100, 520)], ids=str)
@pytest.mark.parametrize("name", ["vl", "vl-norm"])
def test_vision_embeddings_match_transformers(name, size):
    image = make_noise_image(*size)
    expected = compute_reference_embeddings(name, image)
    for path in (make_hf_directory(name), make_mmproj_file(name)):
        assert compute_row_errors(compute_runnel_embeddings(path, image), expected).max() < TOLERANCE


# The sizes cover no resizing, upscaling, rounding half to even, a side that rounds to 0, and multiple slices.
@pytest.mark.parametrize("size", [(160, 128), (30, 71), (240, 144), (1200, 14), (1100, 520)], ids=str)
def test_lfm3_vision_embeddings_match_transformers(size):
    image = make_noise_image(*size)
    expected = compute_reference_embeddings("lfm3-vl", image)
    for path in (make_hf_directory("lfm3-vl"), make_mmproj_file("lfm3-vl")):
        assert compute_row_errors(compute_runnel_embeddings(path, image), expected).max() < TOLERANCE


def test_vision_tolerance_detects_wrong_resampling_filter():
    image = make_noise_image(333, 290)
    bilinear = compute_reference_embeddings("vl-norm", image, resample=Image.Resampling.BILINEAR)
    assert (
        compute_row_errors(compute_runnel_embeddings(make_mmproj_file("vl-norm"), image), bilinear).mean()
        > 20 * TOLERANCE
    )
