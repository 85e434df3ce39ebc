"""GGUF models that use supported layers but cannot generate text are rejected with their model type."""

import gguf
import numpy as np
import pytest

from support.checkpoints import finalize_gguf, run_expecting_error

OTHER_ARCHITECTURE = "an embedding or encoder model whose architecture is not lfm2"


@pytest.mark.parametrize(
    ("architecture", "keys", "tensor", "description"),
    [
        ("lfm2", {"decision.type": "lfm2-d1"}, None, "a decision model"),
        ("lfm2", {"decision.block_count": 2, "attention.causal": False}, "cls.weight", "a decision model"),
        ("lfm3", {"decision.type": "lfm3-d1", "attention.causal": False}, None, "a decision model"),
        ("lfm2", {"classifier.output_labels": ["no", "yes"]}, None, "a classifier"),
        ("llama", {"pooling_type": 4}, "cls.output.weight", "a classifier"),
        ("llama", {"pooling_type": 3}, None, OTHER_ARCHITECTURE),
        ("bert", {"attention.causal": False}, None, OTHER_ARCHITECTURE),
        ("lfm3", {}, "dense_2.weight", OTHER_ARCHITECTURE),
        ("lfm2", {"pooling_type": 0, "attention.causal": True}, None, None),
    ],
)
def test_loader_reports_type_of_non_generative_model(tmp_path, architecture, keys, tensor, description):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", architecture)
    for name, value in keys.items():
        writer.add_key_value(f"{architecture}.{name}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor(tensor or "token_embd.weight", np.zeros((2, 32), np.float32))
    finalize_gguf(writer)
    expected_error = f"this is {description}, which cannot generate text" if description else "is missing"
    assert expected_error in run_expecting_error("run", "-m", tmp_path / "m.gguf", "Hi")
