"""Batch invariance: tokens and log-probabilities are bit-identical under any scheduling."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models import make_gguf_file, make_hf_directory, make_mmproj_file, make_scripted_model
from support.parity import make_random_tokens
from support.server import Server, extract_choices, make_user_request

BASELINE_FLAGS = ("--spec-type", "none", "--no-cache-prompt", "-np", 1)
LOGPROB_PARAMS = {"max_tokens": 40, "logprobs": True, "top_logprobs": 2, "ignore_eos": True, "seed": 3}
EXTRA_SAMPLERS = {"dry_multiplier": 0.1, "xtc_probability": 0.3, "typical_p": 0.95, "top_n_sigma": 3}


def make_random_text(word_count, seed=0):
    rng = random.Random(seed)
    return " ".join(rng.choice(["river", "stone", "a", "the", "7", "über"]) for _ in range(word_count))


def make_two_token_request(server):
    """The request samples between two tokens, so n-gram drafts are often accepted and often rejected."""
    tokens = server.post("/tokenize", {"content": "x\ny"})["tokens"]
    return (
        make_user_request("Toss.")
        | LOGPROB_PARAMS
        | {"temperature": 50, "min_p": 0, "top_k": 2, "logit_bias": dict.fromkeys(tokens[::2], 100)}
    )


def make_requests(server):
    base = make_random_text(60)
    texts = [base, base + " more", base[:200] + "!" + base[200:], base[:30] + "!" + base[30:], "Hi", base]
    requests = [make_user_request(text) | LOGPROB_PARAMS | {"temperature": i % 2} for i, text in enumerate(texts)]
    two_token_request = make_two_token_request(server)
    return [
        *requests,
        two_token_request,
        two_token_request | EXTRA_SAMPLERS | {"samplers": "ktdxsy"},
        requests[1] | EXTRA_SAMPLERS,
    ]


def fetch_choices(server, requests, client_count=1):
    with ThreadPoolExecutor(client_count) as pool:
        return [extract_choices(response) for response in pool.map(server.chat, requests)]


@pytest.mark.parametrize(
    ("name", "matrix_type", "flags"),
    [
        ("dense", "F16", ()),
        ("moe", "Q4_0", ()),
        ("llama", "Q8_0", ()),
        ("dense", "Q4_0", ("-ctk", "q8_0", "-ctv", "q8_0")),
        ("lfm3", "F16", ()),
        ("lfm3", "Q4_0", ("-ctk", "q8_0", "-ctv", "q8_0")),
    ],
)
def test_output_is_invariant_to_threads_chunking_cache_batching_and_speculation(name, matrix_type, flags):
    with Server(make_gguf_file(name, matrix_type), *flags, *BASELINE_FLAGS) as server:
        requests = make_requests(server)
        expected = fetch_choices(server, requests)
    with Server(make_gguf_file(name, matrix_type), *flags, "-t", 3, "-ub", 13, "--spec-fixed") as server:
        assert fetch_choices(server, requests) == expected
        assert fetch_choices(server, requests, client_count=4) == expected
        metrics = server.get_metrics()
    assert metrics["runnel_cached_prompt_tokens_total"] > 0
    assert (
        0
        < metrics["llamacpp:spec_decode_num_accepted_tokens_total"]
        < metrics["llamacpp:spec_decode_num_draft_tokens_total"]
    )


def test_conv_state_recomputation_is_exact_at_every_prefix_length():
    """Recomputing one position too few changes only the low bits, and only directly after the cached prefix."""
    prompt = make_random_tokens(150, seed=1)
    requests = [
        {"prompt": [*prompt[:size], 5], "n_predict": 2, "n_probs": 2, "temperature": 0} for size in range(140, 60, -1)
    ]

    def fetch_probabilities(server):
        return [server.post("/completion", request)["completion_probabilities"] for request in requests]

    with Server(make_gguf_file("lfm3"), *BASELINE_FLAGS) as server:
        cold = fetch_probabilities(server)
    with Server(make_gguf_file("lfm3")) as server:
        assert fetch_probabilities(server) == cold
        assert server.get_metrics()["runnel_cached_prompt_tokens_total"] > 40 * len(requests)


@pytest.mark.parametrize(
    ("name", "drafter"), [("dense", "drafter"), ("moe", "drafter-reduced"), ("vl", "drafter"), ("lfm3", "drafter")]
)
def test_output_is_invariant_to_drafter_up_to_context_limit(name, drafter):
    flags = ("-c", 256, *(("--mmproj", make_mmproj_file(name)) if name == "vl" else ()))
    with Server(make_gguf_file(name, "Q4_0"), *flags, *BASELINE_FLAGS) as server:
        requests = [
            make_user_request(make_random_text(10 * i, i))
            | LOGPROB_PARAMS
            | {"max_tokens": 30 * i * i, "temperature": i % 2}
            for i in (1, 2, 3)
        ]
        expected = fetch_choices(server, requests)
    with Server(make_gguf_file(name, "Q4_0"), *flags, "-md", make_hf_directory(drafter), "--spec-fixed") as server:
        assert fetch_choices(server, requests, client_count=3) == expected
        assert server.chat(requests[0])["timings"]["draft_n"] > 30
        assert server.chat(requests[2])["usage"]["total_tokens"] == 256
        assert server.read_log().count("may not match") == 1


def test_drafter_is_paused_when_acceptance_is_low():
    with Server(make_gguf_file("dense"), "-md", make_gguf_file("drafter")) as server:
        high_temperature_request = make_user_request("Hi") | LOGPROB_PARAMS | {"temperature": 5, "top_k": 0, "min_p": 0}
        first_timings, second_timings = (
            server.chat(high_temperature_request | {"max_tokens": 200, "seed": seed})["timings"] for seed in (1, 2)
        )
    assert first_timings.get("draft_n", 0) > 0
    assert second_timings.get("draft_n", 0) < 50


def test_stop_string_inside_accepted_draft_ends_output():
    text = "one two three four five six; one two three four five six; one two three four five six."
    request = make_user_request(text) | {"stop": ["six; one two three"], "logprobs": True}
    with Server(make_scripted_model(text), *BASELINE_FLAGS) as server:
        expected = server.chat(request)
    with Server(make_scripted_model(text), "--spec-fixed") as server:
        speculative = server.chat(request)
    assert speculative["choices"][0]["message"]["content"] == "one two three four five"
    assert extract_choices(speculative) == extract_choices(expected)
    assert speculative["usage"]["completion_tokens"] == expected["usage"]["completion_tokens"]
    assert speculative["timings"]["draft_n_accepted"] > 0
