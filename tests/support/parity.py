"""Runs Runnel's model drivers and the transformers reference models, and compares their outputs."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.models import make_hf_directory
from support.models_random import Floats
from support.models_tokenizer import get_tokenizer
from support.programs import find_program, get_emulator_command

# Runnel computes in float32, but its F16 KV cache has a relative error of up to 2^-11. The tolerance is four such
# rounding errors, relative to a row's L2 norm.
F16_TOLERANCE = 4 * 2**-11


def load_transformers_model(directory: Path) -> tuple[Any, dict[str, Any]]:
    """Returns the model in float32 and transformers' loading info (missing and unexpected weights)."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(directory)
    if config.model_type.startswith("lfm3"):
        # The published configs say "default", with which transformers ignores their `partial_rotary_factor`.
        config.get_text_config().rope_parameters["full_attention"]["rope_type"] = "proportional"
    supports_images = hasattr(config, "vision_config")
    loader = transformers.AutoModelForImageTextToText if supports_images else transformers.AutoModelForCausalLM
    model, loading_info = loader.from_pretrained(
        directory, config=config, dtype=torch.float32, output_loading_info=True
    )
    return model.requires_grad_(False), loading_info


def load_image_processor(directory: Path) -> Any:
    """Loads the image processor. transformers has no LFM3-VL processor class and uses Qwen2-VL's instead."""
    import transformers

    settings = json.loads((directory / "processor_config.json").read_text())["image_processor"]
    class_name = settings.pop("image_processor_type").replace("Lfm3Vl", "Qwen2VL")
    return getattr(transformers, class_name)(**settings)


def require_lfm3_reference() -> None:
    if sys.version_info < (3, 11):
        pytest.skip("the versions of transformers that have LFM3 need Python 3.11")


@functools.cache
def load_reference_model(name: str) -> Any:
    if name.startswith("lfm3"):
        require_lfm3_reference()
    model, loading_info = load_transformers_model(make_hf_directory(name))
    assert not any(loading_info.values()), loading_info
    return model


def make_random_tokens(count: int, seed: int) -> list[int]:
    return list(map(int, np.random.default_rng(seed).integers(0, get_tokenizer().get_vocab_size(), count)))


def run_driver(driver_name: str, *arguments: object, stdin: bytes | list[int]) -> Floats:
    data = stdin if isinstance(stdin, bytes) else " ".join(map(str, stdin)).encode()
    command = [
        str(argument) for argument in (*get_emulator_command(), find_program(f"{driver_name}_driver"), *arguments)
    ]
    result = subprocess.run(command, input=data, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return np.frombuffer(result.stdout, np.float32)


def compute_row_errors(actual: Floats, expected: Floats) -> Floats:
    """Returns the L2 error of each row of `actual`, relative to the L2 norm of the row of `expected`."""
    errors: Floats = np.linalg.norm(actual.reshape(expected.shape) - expected, axis=1) / np.linalg.norm(
        expected, axis=1
    )
    return errors
