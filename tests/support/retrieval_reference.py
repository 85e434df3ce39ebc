"""sentence-transformers as the reference for embedding, ColBERT and encoder models."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

# Maximum distance between unit vectors. The F16 KV cache has a relative precision of 1/2000; using a causal mask by
# mistake gives about 100 times this tolerance.
TOLERANCE = 0.003


def assert_vectors_close(actual: Any, expected: Any) -> None:
    """Compares the error relative to each expected vector's L2 norm, so that an incorrect norm also fails."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max() < TOLERANCE


def load_retrieval_reference(model_class: Any, directory: Path) -> Any:
    """Loads `directory` with `model_class`.

    transformers implements only causal LFM2, so bidirectional models get a full attention mask and centered
    convolutions.
    """
    model = model_class(str(directory), device="cpu", model_kwargs={"dtype": torch.float32})
    backbone = model[0].auto_model
    is_causal = backbone.config.architectures == ["Lfm2Model"]

    def forward_with_masks(**options: Any) -> Any:
        attended = options["attention_mask"].bool()
        pairs = torch.ones(attended.shape[1], attended.shape[1], dtype=torch.bool)
        mask = (pairs.tril() if is_causal else pairs) & attended[:, None, None, :]
        return original_forward(
            **options | {"attention_mask": {"full_attention": mask, "conv": None}, "use_cache": False}
        )

    def center_convolution(block: Any) -> None:
        def forward(hidden_states: Any, **_: Any) -> Any:
            b, c, v = block.in_proj(hidden_states).chunk(3, -1)
            neighbors = torch.nn.functional.pad(b * v, (0, 0, 1, 1)).unfold(1, 3, 1)
            return block.out_proj(c * (neighbors * block.conv.weight[:, 0]).sum(-1))

        block.forward = forward

    original_forward, backbone.forward = backbone.forward, forward_with_masks
    for layer in backbone.layers:
        if not is_causal and not layer.is_attention_layer:
            center_convolution(layer.conv)
    return model
