"""Random LoRA adapters for the models of `support.models`, made without torch."""

import json
import re
from pathlib import Path

import numpy as np

from support.checkpoints import save_tensors
from support.models_random import RANDOM_MODELS, Tensors

PEFT_PREFIX = "base_model.model."


def make_random_lora_tensors(model: str, seed: int, rank: int = 4, modules: str = "") -> Tensors:
    """Returns PEFT's A and B tensors for each linear layer of the text model, including the LM head, whose name
    contains `modules`.
    """
    rng = np.random.default_rng(seed)
    tensors: Tensors = {}
    for name, weight in RANDOM_MODELS[model]().tensors.items():
        module = re.sub(r".*embed_tokens", "lm_head", name.removesuffix(".weight"))
        if weight.ndim == 2 and modules in module and not re.search("experts|vision_tower|projector", module):
            row_count, column_count = weight.shape
            for matrix_name, shape, std in (
                ("A", (rank, column_count), column_count**-0.5),
                ("B", (row_count, rank), 0.05),
            ):
                tensors[f"{PEFT_PREFIX}{module}.lora_{matrix_name}.weight"] = rng.normal(0, std, shape).astype(
                    np.float32
                )
    return tensors


def save_peft_directory(path: Path, tensors: Tensors, **config: object) -> Path:
    path.mkdir(exist_ok=True)
    (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 8} | config))
    save_tensors(path / "adapter_model.safetensors", tensors)
    return path
