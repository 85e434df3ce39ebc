"""Unsupported adapters are rejected with an error that names the tensor or setting."""

import numpy as np
import pytest

from support.adapters import PEFT_PREFIX, make_random_lora_tensors, save_peft_directory
from support.checkpoints import run_expecting_error, run_runnel
from support.models import make_gguf_file
from support.models_gguf import open_gguf_writer, write_adapter_gguf
from support.models_random import RANDOM_MODELS

QUERY_PROJECTION = "model.layers.1.self_attn.q_proj"
LORA_A, LORA_B = make_random_lora_tensors("dense", seed=0, modules=QUERY_PROJECTION).values()


def make_run_arguments(adapter, model="dense"):
    return "run", "-m", make_gguf_file(model), "--lora", adapter, "-t", 1, "-n", 1, "Hi"


def make_lora_pair(module=QUERY_PROJECTION, lora_a=LORA_A, lora_b=LORA_B):
    return {f"{PEFT_PREFIX}{module}.lora_A.weight": lora_a, f"{PEFT_PREFIX}{module}.lora_B.weight": lora_b}


@pytest.mark.parametrize(
    ("tensors", "expected_error"),
    [
        (make_lora_pair(lora_a=LORA_A[:, :32]), "for another model: blk.1.attn_q.weight"),
        (make_lora_pair(lora_b=LORA_B[:32]), f"{QUERY_PROJECTION}.lora_B.weight"),
        (make_lora_pair(lora_b=LORA_B[:, :3]), f"{QUERY_PROJECTION}.lora_B.weight"),
        (make_lora_pair(lora_a=LORA_A[0]), f"{QUERY_PROJECTION}.lora_A.weight"),
        (make_lora_pair(lora_a=LORA_A[None]), f"{QUERY_PROJECTION}.lora_A.weight"),
        (make_lora_pair("model.layers.0.self_attn.q_proj"), "blk.0.attn_q.weight, which is not an adaptable matrix"),
        (make_lora_pair("model.layers.99.conv.in_proj"), "layers.99.conv.in_proj.lora_A"),
        (make_lora_pair("model.layers.0.conv.conv"), "layers.0.conv.conv.lora_A"),
        (make_lora_pair("model.layers.1.mlp.up_proj"), "mlp.up_proj.lora_A.weight for architecture lfm2"),
        (make_lora_pair("model.layers.1.feed_forward.experts.0.w1"), "for an expert"),
        (make_lora_pair("model.vision_tower.encoder.layers.0.mlp.fc1"), "for the vision tower"),
        (make_lora_pair() | {f"{PEFT_PREFIX}lm_head.weight": LORA_B}, "lm_head.weight is a fully trained weight"),
        (make_lora_pair(lora_b=LORA_B * np.float32("nan")), f"{QUERY_PROJECTION}.lora_B.weight"),
        (make_lora_pair(lora_a=LORA_A.astype(np.int64)), "is an integer type"),
        (dict([make_lora_pair().popitem()]), "only one of lora_A and lora_B"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_adapter_loader_rejects_incompatible_directory(tensors, expected_error, tmp_path):
    message = run_expecting_error(*make_run_arguments(save_peft_directory(tmp_path, tensors)))
    assert expected_error in message and str(tmp_path) in message


def test_adapter_loader_rejects_incompatible_gguf(tmp_path):
    path = tmp_path / "adapter.gguf"

    def get_load_error(tensors, model="dense", **keys):
        with open_gguf_writer(path, "lfm2") as writer:
            for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | keys).items():
                writer.add_string(key, value)
            for name, values in tensors.items():
                writer.add_tensor(f"blk.1.{name}", values)
        return run_expecting_error(*make_run_arguments(path, model))

    valid_pair = {"attn_q.weight.lora_a": LORA_A, "attn_q.weight.lora_b": LORA_B}
    assert "tensor blk.1.attn_q.weight.lora_a is for the lfm2 architecture, not lfm3" in get_load_error(
        valid_pair, "lfm3"
    )
    assert "blk.1.attn_q.weight.lora_b" in get_load_error(valid_pair | {"attn_q.weight.lora_b": LORA_B[:32]})
    assert "only one of lora_a and lora_b" in get_load_error({"attn_q.weight.lora_b": LORA_B})
    assert "blk.1.attn_norm.weight is neither lora_a" in get_load_error(valid_pair | {"attn_norm.weight": LORA_A[0]})
    assert "no LoRA matrices" in get_load_error({})
    assert "activated LoRA" in get_load_error(valid_pair, **{"adapter.alora.invocation_tokens": "7"})
    assert "adapter.lora.alpha" in get_load_error(valid_pair, **{"adapter.lora.alpha": "8"})
    assert "not a LoRA adapter" in run_expecting_error(*make_run_arguments(make_gguf_file("dense")))
    assert "missing.gguf" in run_expecting_error(*make_run_arguments(tmp_path / "missing.gguf"))


@pytest.mark.parametrize("adapter_format", ["gguf", "directory"])
def test_adapter_loader_does_not_crash_on_corrupt_file(adapter_format, tmp_path):
    adapter = file = tmp_path / "adapter.gguf"
    write_adapter_gguf(RANDOM_MODELS["dense"]().config, make_lora_pair(), 8, file)
    if adapter_format == "directory":
        adapter, file = save_peft_directory(tmp_path, make_lora_pair()), tmp_path / "adapter_model.safetensors"
    content = file.read_bytes()
    assert run_runnel(*make_run_arguments(adapter)).returncode == 0
    header_size = len(content) - LORA_A.nbytes - LORA_B.nbytes
    for size in (0, 7, header_size // 2, header_size, len(content) - 1):
        file.write_bytes(content[:size])
        assert file.name in run_expecting_error(*make_run_arguments(adapter))
    for offset in range(0, header_size, 7):
        file.write_bytes(content[:offset] + bytes([content[offset] ^ 0x41]) + content[offset + 1 :])
        assert run_runnel(*make_run_arguments(adapter)).returncode in (0, 1)
