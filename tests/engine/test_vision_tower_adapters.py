"""Adapters on the vision tower, compared with weights that NumPy merged."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from support.adapters import PEFT_PREFIX, save_peft_directory
from support.checkpoints import HfCheckpoint
from support.models import make_hf_directory
from support.server import Server, make_user_request, to_data_url

RANK = 4


def get_logprobs(server, **fields):
    pixels = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    request = make_user_request([{"type": "image_url", "image_url": {"url": to_data_url(file.getvalue())}}])
    response = server.chat(request, max_tokens=1, logprobs=True, top_logprobs=20, **fields)
    return {item["id"]: item["logprob"] for item in response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]}


def compute_error(actual, expected):
    return max(abs(actual.get(token, -99) - expected[token]) for token in list(expected)[:5])


@pytest.mark.parametrize("name", ["vl", "lfm3-vl"])
def test_vision_tower_adapter_matches_merged_weights(name, tmp_path):
    merged, factors, rng = HfCheckpoint(name, tmp_path / "merged"), {}, np.random.default_rng(0)
    for key, weight in list(merged.tensors.items()):
        if weight.ndim == 2 and ("vision_tower" in key or "projector" in key) and "position" not in key:
            lora_a = rng.normal(0, weight.shape[1] ** -0.5, (RANK, weight.shape[1])).astype(np.float32)
            lora_b = rng.normal(0, 0.2, (weight.shape[0], RANK)).astype(np.float32)
            module = PEFT_PREFIX + key.removesuffix(".weight")
            factors |= {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_b}
            merged.tensors[key] = weight + lora_b @ lora_a
    adapter = save_peft_directory(tmp_path / "adapter", factors, lora_alpha=RANK)
    with Server(merged.save()) as merged_server, Server(make_hf_directory(name)) as base_server:
        expected, base = get_logprobs(merged_server), get_logprobs(base_server)
    assert compute_error(base, expected) > 0.1

    # Requests for one image with different scales must not share its embeddings.
    with Server(make_hf_directory(name), "--lora", adapter) as server, ThreadPoolExecutor(4) as pool:
        logprobs = list(pool.map(lambda scale: get_logprobs(server, lora=[{"id": 0, "scale": scale}]), (1, 0, 1, 0)))
    assert compute_error(logprobs[0], expected) < 0.01
    assert logprobs[1:] == [base, logprobs[0], base]

    with Server(make_hf_directory(name), "--lora", adapter, "--no-mmproj") as server:
        assert server.chat(make_user_request("Hi"), max_tokens=1)["usage"]["completion_tokens"] == 1
