"""Files that differ from the usual form only in their metadata or in the rank of their tensors."""

import gguf
import numpy as np
import pytest

from support.adapters import make_random_lora_tensors
from support.checkpoints import HfCheckpoint, rewrite_gguf, run_expecting_error, run_runnel
from support.models import make_gguf_file, make_mmproj_file
from support.models_gguf import write_adapter_gguf
from support.models_random import RANDOM_MODELS
from support.server import Server, extract_choices, make_user_request


def pad_to_four_dimensions(source, path):
    tensors = {
        tensor.name: np.expand_dims(tensor.data, tuple(range(4 - tensor.data.ndim)))
        for tensor in gguf.GGUFReader(source).tensors
    }
    return rewrite_gguf(source, path, tensors=tensors)


@pytest.mark.parametrize("output_type", ["F16", "Q4_0"])
@pytest.mark.parametrize(
    ("get_file", "name"), [(make_gguf_file, "moe"), (make_gguf_file, "lfm3"), (make_mmproj_file, "lfm3-vl")]
)
def test_quantize_output_is_unchanged_when_shapes_are_padded(get_file, name, output_type, tmp_path):
    expected, actual = tmp_path / "expected.gguf", tmp_path / "actual.gguf"
    padded = pad_to_four_dimensions(get_file(name), tmp_path / "padded.gguf")
    for source, output in ((get_file(name), expected), (padded, actual)):
        result = run_runnel("quantize", source, output, output_type, "-t", 1)
        assert result.returncode == 0, result.stderr
    assert actual.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("rank", [1, 4])
def test_adapter_logprobs_are_unchanged_when_shapes_are_padded(rank, tmp_path):
    adapter = tmp_path / "adapter.gguf"
    write_adapter_gguf(RANDOM_MODELS["dense"]().config, make_random_lora_tensors("dense", 0, rank), 8, adapter)
    padded = pad_to_four_dimensions(adapter, tmp_path / "padded.gguf")
    with Server(make_gguf_file("dense"), "--lora", adapter, "--lora", padded) as server:
        base, expected, actual = (
            extract_choices(
                server.chat(make_user_request("Hi"), max_tokens=2, logprobs=True, lora=[{"id": index, "scale": scale}])
            )
            for index, scale in ((0, 0), (0, 1), (1, 1))
        )
    assert actual == expected != base


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.block_size", 64),
        ("lfm2.rope.scaling.factor", 4.0),
        ("lfm2.attention.scale", 0.5),
        ("lfm2.attn_logit_softcapping", 50.0),
    ],
)
def test_loader_rejects_unsupported_key_that_changes_forward_pass(key, value, tmp_path):
    model = rewrite_gguf(make_gguf_file("dense"), tmp_path / "model.gguf", {key: value})
    assert key in run_expecting_error("inspect", model)
    assert key in run_expecting_error("quantize", model, tmp_path / "output.gguf", "Q8_0")
    assert key in run_expecting_error("run", "-m", model, "-n", 1, "Hi", input="")


def test_loader_accepts_unsupported_key_with_neutral_value(tmp_path):
    keys = {"lfm2.rope.scaling.factor": 1.0, "lfm2.attn_logit_softcapping": 0.0, "lfm2.expert_group_count": 1}
    assert run_runnel("inspect", rewrite_gguf(make_gguf_file("dense"), tmp_path / "model.gguf", keys)).returncode == 0


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("hadamard_packing.json", {"tensors": []}),
        ("config.json", {"hadamard_block_size": 64}),
        ("config.json", {"quantization_config": {"transform_config": {"config_groups": {}}}}),
    ],
)
def test_loader_rejects_directory_with_hadamard_transformed_weights(file, settings, tmp_path):
    path = HfCheckpoint("dense", tmp_path / "model").edit(file, **settings)
    assert "Hadamard-transformed" in run_expecting_error("inspect", path)
    assert "Hadamard-transformed" in run_expecting_error("convert", path, "-o", tmp_path / "output.gguf")
