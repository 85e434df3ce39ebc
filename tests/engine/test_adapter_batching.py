"""Requests with different adapter scales are batch-invariant, also when they share the prefix cache."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.checkpoints import run_runnel
from support.models import make_gguf_file, make_hf_directory
from support.parity import make_random_tokens
from support.server import Server

BASELINE_FLAGS = ("--spec-type", "none", "--no-cache-prompt", "-np", 1)
PROMPT = make_random_tokens(120, seed=2)
SCALE_COMBINATIONS = [(0, 0), (1, 0), (0, 1), (0.5, 0), (1, -0.5), (1, 0)]


def make_adapter_flags(name, directory):
    first = save_peft_directory(directory / "first", make_random_lora_tensors(name, seed=1))
    second = save_peft_directory(directory / "second", make_random_lora_tensors(name, seed=2, rank=7, modules="_proj"))
    return "--lora", first, "--lora", second


def make_request(scales=(), prompt=PROMPT):
    """The request samples between two tokens, so n-gram drafts are often accepted and often rejected."""
    two_token_sampling = {"temperature": 50, "min_p": 0, "top_k": 2, "logit_bias": {"300": 100, "301": 100}, "seed": 3}
    lora = [{"id": i, "scale": scale} for i, scale in enumerate(scales)]
    return {"prompt": prompt, "n_predict": 40, "n_probs": 2, "lora": lora} | two_token_sampling


def fetch_probabilities(server, request):
    return server.post("/completion", request)["completion_probabilities"]


@pytest.mark.parametrize(
    ("name", "matrix_type", "drafter"), [("dense", "Q4_0", None), ("lfm3", "F16", "drafter"), ("moe", "Q8_0", None)]
)
def test_adapter_output_is_invariant_to_batching_cache_and_speculation(name, matrix_type, drafter, tmp_path):
    model, adapters = make_gguf_file(name, matrix_type), make_adapter_flags(name, tmp_path)
    requests = [make_request(scales, prompt) for prompt in (PROMPT, PROMPT[:101]) for scales in SCALE_COMBINATIONS]
    with Server(model, *adapters, *BASELINE_FLAGS) as server:
        expected = [fetch_probabilities(server, request) for request in requests]
    with Server(model, *BASELINE_FLAGS) as server:
        assert fetch_probabilities(server, make_request()) == expected[0]
    assert len({str(probabilities) for probabilities in expected}) == 2 * len(set(SCALE_COMBINATIONS))

    draft_flags = ("--spec-fixed", *(("-md", make_hf_directory(drafter)) if drafter else ()))
    for batch_flags in (("-t", 3, "-ub", 37), ("-t", 2)):
        with Server(model, *adapters, *draft_flags, *batch_flags) as server, ThreadPoolExecutor(len(requests)) as pool:
            for _ in ("cold", "cached"):
                assert list(pool.map(lambda request: fetch_probabilities(server, request), requests)) == expected
            metrics = server.get_metrics()
        assert metrics["runnel_cached_prompt_tokens_total"] > 0
        assert metrics["llamacpp:spec_decode_num_draft_tokens_total"] > 0


def test_batch_does_not_reuse_conv_state_checkpoint_of_other_scales(tmp_path):
    """`batch` checkpoints the convolution state where its prompts diverge."""
    model, adapters = make_gguf_file("dense"), make_adapter_flags("dense", tmp_path)
    requests = [
        make_request(scales, [*PROMPT[:100], token, 9]) for token in range(10, 14) for scales in SCALE_COMBINATIONS[:3]
    ]
    lines = [json.dumps({"custom_id": str(i), "url": "/completion", "body": body}) for i, body in enumerate(requests)]
    (tmp_path / "in").write_text("\n".join(lines))
    result = run_runnel("batch", tmp_path / "in", "-o", tmp_path / "out", "-m", model, *adapters, "-t", 1, "-np", 1)
    assert result.returncode == 0, result.stderr
    responses = [json.loads(line)["response"]["body"] for line in (tmp_path / "out").read_text().splitlines()]
    with Server(model, *adapters, *BASELINE_FLAGS) as server:
        assert [response["completion_probabilities"] for response in responses] == [
            fetch_probabilities(server, request) for request in requests
        ]


def test_prefix_cache_is_shared_only_between_equal_scales(tmp_path):
    with Server(make_gguf_file("dense"), *make_adapter_flags("dense", tmp_path)) as server:
        scale_combinations = [(1, 1), (), (0, 0), (1, 0), (0, 1), (1.0001, 0), (1,), (0,)]
        cache_hits = [
            server.post("/completion", make_request(scales))["timings"]["cache_n"] > 0 for scales in scale_combinations
        ]
    assert cache_hits == [False, True, False, False, False, False, True, True]
