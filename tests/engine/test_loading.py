"""Model files written by other tools load, and invalid files are rejected with a specific error."""

import resource

import gguf
import numpy as np
import pytest

from support.checkpoints import rewrite_gguf, run_expecting_error
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file
from support.server import Server, extract_choices, make_user_request


def generate_choices(model, *flags):
    with Server(model, *flags) as server:
        return extract_choices(server.chat(make_user_request("Hello."), max_tokens=4, logprobs=True))


@pytest.mark.parametrize(
    ("key_type", "value_type", "nearest_type"),
    [("f32", "bf16", "f16"), ("q4_0", "q4_1", "q8_0"), ("q5_0", "q5_1", "q8_0"), ("iq4_nl", "iq4_nl", "q8_0")],
)
def test_unsupported_kv_cache_type_maps_to_nearest_type(key_type, value_type, nearest_type):
    expected = generate_choices(make_gguf_file("dense"), "-ctk", nearest_type, "-ctv", nearest_type)
    with Server(make_gguf_file("dense"), "-ctk", key_type, "-ctv", value_type) as server:
        assert extract_choices(server.chat(make_user_request("Hello."), max_tokens=4, logprobs=True)) == expected
        assert f"keys are cached as {nearest_type}, the nearest type to {key_type}" in server.read_log()
        assert f"values are cached as {nearest_type}, the nearest type to {value_type}" in server.read_log()


def test_loader_accepts_either_final_norm_name_and_prefers_shapes_to_metadata(tmp_path):
    norm = next(t.data for t in gguf.GGUFReader(make_gguf_file("dense")).tensors if t.name == "token_embd_norm.weight")
    keys = {"lfm2.feed_forward_length": 12288, "lfm2.vocab_size": 7, "lfm2.shortconv.l_cache": 2}
    modified_model = rewrite_gguf(
        make_gguf_file("dense"), tmp_path / "m.gguf", keys, {"token_embd_norm.weight": None, "output_norm.weight": norm}
    )
    assert generate_choices(modified_model) == generate_choices(make_gguf_file("dense"))


def test_quantize_at_load_matches_quantized_file():
    assert generate_choices(make_hf_directory("dense"), "--quantize", "Q8_0") == generate_choices(
        make_gguf_file("dense", "Q8_0")
    )


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "expected_error"),
    [
        ("dense", {}, {"blk.2.ffn_up.weight": None}, "blk.2.ffn_up.weight is missing"),
        (
            "dense",
            {},
            {"blk.1.attn_v.weight": np.zeros((3, 192), np.float16)},
            "attn_v.weight has shape [192, 3]; expected",
        ),
        ("dense", {}, {"blk.1.attn_k.weight": np.zeros((128, 192), np.float16)}, "a divisor of the 6 query heads"),
        ("dense", {}, {"blk.0.ffn_norm.weight": np.full(192, np.nan, np.float32)}, "ffn_norm.weight contains NaN"),
        (
            "dense",
            {},
            {"blk.0.shortconv.out_proj.weight": np.zeros((192, 192), np.int32)},
            "out_proj.weight has type I32",
        ),
        ("dense", {}, {"blk.1.attn_q.bias": np.zeros(192, np.float32)}, "unexpected tensor blk.1.attn_q.bias"),
        ("dense", {}, {"token_embd.weight": np.zeros((9, 192), np.float16)}, "only 9 rows"),
        ("dense", {"general.architecture": "lfm4"}, {}, "'lfm4'"),
        ("lfm3", {"lfm3.attention.sliding_window": 0}, {}, "sliding_window is 0"),
        ("lfm3", {"lfm3.attention.sliding_window_pattern": [True]}, {}, "sliding_window_pattern"),
        ("lfm3", {}, {"rope_freqs.weight": np.zeros(64, np.float32)}, "rope_freqs.weight"),
        ("lfm3", {}, {"blk.1.attn_gate.weight": np.zeros((3, 192), np.float16)}, "attn_gate.weight has shape"),
        ("dense", {"lfm2.attention.head_count": 0}, {}, "head_count is 0"),
        ("dense", {"lfm2.block_count": 4_000_000_000}, {}, "block_count is 4000000000"),
        ("dense", {"lfm2.attention.head_count_kv": [0, 1]}, {}, "2 entries"),
        ("dense", {"lfm2.attention.causal": False}, {}, "cannot generate"),
        ("dense", {"lfm2.attention.sliding_window": 30}, {}, "sliding_window is 30"),
        ("moe", {"lfm2moe.expert_used_count": 999}, {}, "expert_used_count is 999"),
        ("moe", {"lfm2moe.expert_gating_func": 1}, {}, "expert_gating_func is 1"),
    ],
)
def test_loader_rejects_invalid_model(tmp_path, name, keys, tensors, expected_error):
    assert expected_error in run_expecting_error(
        "run", "-m", rewrite_gguf(make_gguf_file(name), tmp_path / "m.gguf", keys, tensors), "Hi"
    )


def test_loader_rejects_file_passed_to_wrong_flag(tmp_path):
    def get_load_error(model, *flags):
        return run_expecting_error("run", "-m", model, *flags, "Hi")

    mismatched_drafter = rewrite_gguf(
        make_gguf_file("drafter"), tmp_path / "d.gguf", {"dflash.target_layers": [1, 2, 30]}
    )
    assert "--mmproj" in get_load_error(make_mmproj_file("vl"))
    assert "-md" in get_load_error(make_gguf_file("drafter"))
    assert "expected an mmproj" in get_load_error(make_gguf_file("vl"), "--mmproj", make_gguf_file("dense"))
    assert "reads the input of layer 30" in get_load_error(make_gguf_file("dense"), "-md", mismatched_drafter)
    projector_hidden_size = next(
        t.data.shape[1] for t in gguf.GGUFReader(make_mmproj_file("vl")).tensors if t.name == "mm.2.weight"
    )
    tensors = {"mm.2.weight": np.zeros((64, projector_hidden_size), np.float16), "mm.2.bias": None}
    assert "another model" in get_load_error(
        make_gguf_file("vl"), "--mmproj", rewrite_gguf(make_mmproj_file("vl"), tmp_path / "p.gguf", {}, tensors)
    )


def test_loader_reports_required_and_available_memory(tmp_path):
    large_model = rewrite_gguf(
        make_gguf_file("dense"), tmp_path / "m.gguf", {}, {"token_embd.weight": np.zeros((500_000, 192), np.float16)}
    )
    limit_bytes = 220 << 20
    message = run_expecting_error(
        "run",
        "-m",
        large_model,
        "-t",
        1,
        "Hi",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes)),
    )
    assert "not enough memory: the model needs 2" in message and "MiB is available" in message
