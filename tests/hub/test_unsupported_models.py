"""An unsupported model gets the same error from a directory and from the Hub, before its weights are downloaded."""

import json
import struct

import numpy as np
import pytest

from support.checkpoints import HfCheckpoint, run_expecting_error
from support.models import make_hf_directory
from support.models_retrieval import make_retrieval_directory
from support.pull_helpers import REPO, get_error_line, get_pulled_paths

DECISION_ERROR, CLASSIFIER_ERROR = "a decision model, which does not generate", "a classifier, which does not generate"
ENCODER_ERROR = "embedding model, which does not generate"


def publish_directory(hub, directory):
    hub.repositories[REPO] = {file.name: file.read_bytes() for file in directory.iterdir()}


def get_matching_error(hub, run_pull, directory):
    publish_directory(hub, directory)
    local_error = run_expecting_error("run", "-m", directory, "Hi").removeprefix(f"runnel: {directory}/")
    assert get_error_line(run_pull(REPO)) == f"runnel: cannot fetch {REPO}: {local_error}"
    return local_error


def get_weight_request_ranges(hub):
    return [download.range for download in hub.downloads if download.path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("name", "changes", "expected_error"),
    [
        ("dense", {"architectures": ["Qwen3ForCausalLM"]}, "the supported architectures are"),
        ("dense", {"architectures": None, "model_type": "gpt2"}, "the supported architectures are"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "RoPE scaling"),
        ("dense", {"layer_types": ["sliding_attention"] * 5}, "that layer type"),
        ("vl", {"auto_map": {"AutoModel": "modeling_d1.D1Model"}}, DECISION_ERROR),
        ("vl", {"architectures": ["D1Model"], "model_type": "lfm3_vl"}, DECISION_ERROR),
        ("vl", {"architectures": ["D1OmniModel"]}, DECISION_ERROR),
        ("dense", {"architectures": ["FSDPLfm2ForSequenceClassification"]}, CLASSIFIER_ERROR),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, CLASSIFIER_ERROR),
        ("dense", {"architectures": ["Lfm2BidirectionalForTokenClassification"]}, ENCODER_ERROR),
        ("moe", {"architectures": None, "auto_map": {"AutoModel": "m.Lfm2BidirectionalModel"}}, ENCODER_ERROR),
        ("dense", {"architectures": ["Lfm2Model"]}, "modules.json is missing or has no Pooling"),
        ("llama", {"is_causal": False}, ENCODER_ERROR),
    ],
)
def test_pull_rejects_unsupported_config(hub, run_pull, tmp_path, name, changes, expected_error):
    assert expected_error in get_matching_error(hub, run_pull, HfCheckpoint(name, tmp_path / "model").edit(**changes))
    assert [download.path for download in hub.downloads] == ["config.json"]


@pytest.mark.parametrize(
    ("name", "module_type", "path", "expected_error"),
    [
        ("llama", "Pooling", "1_Pooling", "that is an embedding model"),
        ("dense", "LSTM", "1_LSTM", "the supported modules are"),
        ("dense", "Dense", "../elsewhere", "must name a subdirectory"),
    ],
)
def test_pull_rejects_unsupported_modules(hub, run_pull, tmp_path, name, module_type, path, expected_error):
    directory = HfCheckpoint(name, tmp_path / "model").path
    modules = [{"type": "models.Transformer"}, {"type": f"models.{module_type}", "path": path}]
    (directory / "modules.json").write_text(json.dumps(modules))
    assert expected_error in get_matching_error(hub, run_pull, directory)
    assert get_weight_request_ranges(hub) == []


@pytest.mark.parametrize(
    ("method", "tensor", "dtype"),
    [
        ("fp8", "weight", "F8_E4M3"),
        ("bitsandbytes", "weight", "U8"),
        ("bitsandbytes", "weight.absmax", "F32"),  # beside weights packed into BF16, as for FSDP
        ("gptq", "qweight", "I32"),
        ("compressed-tensors", "weight_packed", "I32"),
        ("mlx", "weight", "U32"),
    ],
)
def test_pull_rejects_quantized_safetensors(hub, run_pull, tmp_path, method, tensor, dtype):
    directory = HfCheckpoint("dense", tmp_path / "model")
    directory.edit(quantization_config={"quant_method": method})
    directory.shard(2)
    entry = {"dtype": dtype, "shape": [1024], "data_offsets": [0, 1024 * (1 if "8" in dtype else 4)]}
    header = json.dumps({f"model.layers.1.feed_forward.w3.{tensor}": entry}).encode()
    data = np.zeros(entry["data_offsets"][1], np.uint8).tobytes()
    (directory.path / "model-00002-of-00002.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    assert "use the BF16 checkpoint" in get_matching_error(hub, run_pull, directory.path)
    assert get_weight_request_ranges(hub)[2:] == ["bytes=0-7", f"bytes=0-{7 + len(header)}"]


@pytest.mark.parametrize("supports_range", [True, False])
def test_pull_ignores_stale_quantization_config(hub, run_pull, tmp_path, supports_range):
    publish_directory(
        hub, HfCheckpoint("dense", tmp_path / "model").edit(quantization_config={"quant_method": "bitsandbytes"})
    )
    hub.supports_range = supports_range
    assert (get_pulled_paths(run_pull(REPO))[0] / "model.safetensors").read_bytes() == hub.repositories[REPO][
        "model.safetensors"
    ]


@pytest.mark.parametrize("name", ["embedding", "colbert"])
def test_pull_downloads_retrieval_model_modules(hub, run_pull, name):
    def read_files(directory):
        return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}

    hub.repositories[REPO] = read_files(make_retrieval_directory(name))
    assert read_files(get_pulled_paths(run_pull(REPO))[0]) == hub.repositories[REPO]


def test_pull_accepts_drafter_and_gguf_repositories(hub, run_pull):
    publish_directory(hub, make_hf_directory("drafter"))
    assert (get_pulled_paths(run_pull(REPO))[0] / "model.safetensors").exists()
    hub.repositories[REPO] = {"config.json": b'{"model_type": "qwen3"}', "Tiny-Q8_0.gguf": b"x"}
    assert get_pulled_paths(run_pull(REPO))[0].name == "Tiny-Q8_0.gguf"
