"""Merging PEFT adapters, against model directories whose weights NumPy merged."""

import json

import numpy as np
import pytest

from support.checkpoints import assert_same_model, convert_and_read, read_gguf, run_expecting_error, save_tensors
from support.models import make_hf_directory

RANK = 4
EMBEDDING = "model.embed_tokens"
QUERY_PROJECTION = "model.layers.1.self_attn.q_proj"


class Adapter:
    def __init__(self, base, path):
        self.base, self.path, self.tensors = base, path, {}
        self.rng = np.random.default_rng(0)

    def add_random_tensor(self, name, *shape):
        values = self.tensors[f"base_model.model.{name}"] = self.rng.normal(0, 0.1, shape).astype(np.float32)
        return values

    def adapt_module(self, module, scale):
        """Adds LoRA matrices for `module`, and merges their product into the base tensors in memory."""
        weight = self.base.tensors[f"{module}.weight"]
        row_count, column_count = weight.shape
        if module == EMBEDDING:
            update = (
                self.add_random_tensor(f"{module}.lora_embedding_B", column_count, RANK)
                @ self.add_random_tensor(f"{module}.lora_embedding_A", RANK, row_count)
            ).T
        else:
            update = self.add_random_tensor(f"{module}.lora_B.weight", row_count, RANK) @ self.add_random_tensor(
                f"{module}.lora_A.weight", RANK, column_count
            )
        self.base.tensors[f"{module}.weight"] = weight + np.float32(scale) * update

    def save(self, **config):
        self.path.mkdir(exist_ok=True)
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 8, "target_parameters": None} | config
        (self.path / "adapter_config.json").write_text(json.dumps(config))
        save_tensors(self.path / "adapter_model.safetensors", self.tensors)
        return self.path

    def assert_merges(self, output, **config):
        convert_and_read(self.base.path, output, "--type", "F32", "--lora", self.save(**config))
        convert_and_read(self.base.save(), output.with_name("expected.gguf"), "--type", "F32")
        for expected in output.parent.glob("*expected.gguf"):
            actual = expected.with_name(expected.name.replace("expected.gguf", output.name))
            assert_same_model(read_gguf(actual), read_gguf(expected), tolerance=1e-6)


@pytest.fixture
def adapter_factory(copy_checkpoint, tmp_path):
    return lambda name: Adapter(copy_checkpoint(name), tmp_path / "adapter")


@pytest.mark.parametrize("name", ["moe", "llama", "vl", "lfm3", "lfm3-vl"])
def test_lora_merge_applies_to_every_linear_layer(name, adapter_factory, output_path):
    adapter = adapter_factory(name)
    for tensor, values in list(adapter.base.tensors.items()):
        if values.ndim == 2 and "embed_tokens" not in tensor and "position" not in tensor:
            adapter.adapt_module(tensor.removesuffix(".weight"), 8 / RANK)
    adapter.assert_merges(output_path)


def test_lora_merge_applies_rslora_scale_and_alpha_pattern(adapter_factory, output_path):
    adapter = adapter_factory("dense")
    adapter.adapt_module(QUERY_PROJECTION, 3 / RANK**0.5)
    adapter.adapt_module("model.layers.3.self_attn.q_proj", 8 / RANK**0.5)
    adapter.assert_merges(output_path, use_rslora=True, alpha_pattern={"1.self_attn.q_proj": 3})


def test_lora_merge_supports_dora(adapter_factory, output_path):
    adapter = adapter_factory("dense")
    adapter.adapt_module(QUERY_PROJECTION, 2)
    weight = adapter.base.tensors[f"{QUERY_PROJECTION}.weight"]
    weight *= (
        adapter.add_random_tensor(f"{QUERY_PROJECTION}.lora_magnitude_vector", len(weight))
        / np.linalg.norm(weight, axis=1)
    )[:, None]
    adapter.assert_merges(output_path, use_dora=True)


@pytest.mark.parametrize("module", [EMBEDDING, "lm_head"])
def test_lora_merge_unties_embedding_when_one_side_is_adapted(module, adapter_factory, output_path):
    adapter = adapter_factory("dense")
    adapter.base.tensors["lm_head.weight"] = adapter.base.tensors[f"{EMBEDDING}.weight"]
    adapter.adapt_module(module, 2)
    adapter.assert_merges(output_path)


def test_lora_merge_uses_modules_to_save_and_adapter_template(adapter_factory, output_path):
    adapter = adapter_factory("dense")
    adapter.adapt_module(QUERY_PROJECTION, 2)
    row_count, hidden_size = adapter.base.tensors[f"{EMBEDDING}.weight"].shape
    for name in (f"{EMBEDDING}.weight", "lm_head.weight"):
        adapter.base.tensors[name] = adapter.add_random_tensor(name, row_count + 3, hidden_size)
    adapter.assert_merges(output_path)
    (adapter.path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    keys = convert_and_read(make_hf_directory("dense"), output_path, "--lora", adapter.path).metadata
    assert (keys["tokenizer.chat_template"], len(keys["tokenizer.ggml.tokens"])) == (
        "{{ messages[0].content }}",
        row_count + 3,
    )


def test_lora_merge_rejects_unsupported_adapters(adapter_factory, output_path):
    adapter = adapter_factory("dense")

    def get_merge_error(**config):
        return run_expecting_error(
            "convert", make_hf_directory("dense"), "-o", output_path, "--lora", adapter.save(**config)
        )

    assert "no LoRA matrices" in get_merge_error()
    adapter.add_random_tensor(f"{QUERY_PROJECTION}.lora_A.weight", RANK, 1024)
    assert "only one of lora_A and lora_B" in get_merge_error()
    adapter.add_random_tensor(f"{QUERY_PROJECTION}.lora_B.weight", 1024, RANK)
    assert "for another model" in get_merge_error()
    assert "IA3" in get_merge_error(peft_type="IA3")
    assert "target_parameters" in get_merge_error(target_parameters=["feed_forward.experts.down_proj"])
    assert "pissa" in get_merge_error(init_lora_weights="pissa")
    assert "lora_ga" in get_merge_error(init_lora_weights="lora_ga")
    assert "kasa_config" in get_merge_error(kasa_config={})
    assert "is a LoRA adapter, not a model" in run_expecting_error("convert", adapter.path, "-o", output_path)
    assert not list(output_path.parent.iterdir())
