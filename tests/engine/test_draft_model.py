"""Speculative decoding with a standard model as the draft model.

Draft errors never change the output, so most tests draft with a copy of the target and check the acceptance count.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.checkpoints import rewrite_gguf, run_expecting_error
from support.models import make_gguf_file, make_hf_directory, make_mmproj_file
from support.models_gguf import write_text_gguf
from support.models_random import RANDOM_MODELS
from support.models_retrieval import make_retrieval_gguf
from support.models_tokenizer import PADDED_VOCAB_SIZE, get_tokenizer
from support.parity import make_random_tokens
from support.server import Server, extract_choices, make_image_part, make_user_request, wait_until

NO_SPECULATION_FLAGS = ("--spec-type", "none")
LOGPROB_PARAMS = {"max_tokens": 60, "logprobs": True, "top_logprobs": 2, "ignore_eos": True, "seed": 3}
SAMPLING_PARAMS = {"temperature": 1.5, "top_k": 30, "min_p": 0, "repeat_penalty": 1.3, "dry_multiplier": 0.5}
FIRST_PADDING_ROW = get_tokenizer().get_vocab_size()


def get_draft_counts(response):
    return response["timings"].get("draft_n", 0), response["timings"].get("draft_n_accepted", 0)


def write_model_with_extra_layer(name, directory, matrix_type="F16"):
    """Writes an equivalent model with an extra all-zero layer, so that it needs a separate KV cache."""
    model = RANDOM_MODELS[name]()
    config = dict(model.config.get("text_config", model.config))
    layer_count = config["num_hidden_layers"]
    config["num_hidden_layers"] += 1
    if "layer_types" in config:
        config["layer_types"] = [*config["layer_types"], config["layer_types"][-1]]
    for key, values in list(model.tensors.items()):
        if (new_key := re.sub(rf"model\.layers\.{layer_count - 1}\.", f"model.layers.{layer_count}.", key)) != key:
            model.tensors[new_key] = np.zeros_like(values)
    model.config = config
    write_text_gguf(model, name, matrix_type, directory / "deeper.gguf")
    return directory / "deeper.gguf"


def write_model_with_vocabulary(path, changes, row_count=PADDED_VOCAB_SIZE):
    """Writes the dense model with `changes` ({id: (text, type)}) and an embedding resized to `row_count` rows."""
    reader = gguf.GGUFReader(make_gguf_file("dense"))
    texts, types = (reader.fields[f"tokenizer.ggml.{key}"].contents()[:row_count] for key in ("tokens", "token_type"))
    for token, (text, token_type) in changes.items():
        texts[token], types[token] = text, int(token_type)
    embedding = next(tensor.data for tensor in reader.tensors if tensor.name == "token_embd.weight")
    keys = {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": types}
    return rewrite_gguf(
        make_gguf_file("dense"),
        path,
        keys,
        {"token_embd.weight": np.resize(embedding, (row_count, embedding.shape[1]))},
    )


@pytest.mark.parametrize("name", ["dense", "moe", "llama", "lfm3"])
@pytest.mark.parametrize("has_separate_cache", [False, True])
def test_draft_model_is_always_accepted_when_identical_to_target(name, has_separate_cache, tmp_path):
    requests = [
        make_user_request("river stone " * 9 * i) | LOGPROB_PARAMS | (SAMPLING_PARAMS if i % 2 else {})
        for i in range(4)
    ]
    flags = (
        "-md",
        write_model_with_extra_layer(name, tmp_path) if has_separate_cache else make_gguf_file(name),
        "--spec-fixed",
        "--spec-draft-n-max",
        15,
        "-t",
        3,
    )
    with Server(make_gguf_file(name), *flags) as server, ThreadPoolExecutor(4) as pool:
        for response in [*pool.map(server.chat, requests), server.chat(requests[1])]:
            drafted_count, accepted_count = get_draft_counts(response)
            assert accepted_count == drafted_count > 0


@pytest.mark.parametrize("name", ["dense", "lfm3"])
def test_draft_model_state_is_rolled_back_after_rejection(name, tmp_path):
    """The expected counts come from serving the draft model alone on the context of each step."""
    draft_length, prompt, token_count = 6, make_random_tokens(20, seed=4), 90

    def generate_tokens(server, tokens, token_count):
        request = {"prompt": tokens, "n_predict": token_count, "return_tokens": True, "ignore_eos": True, "seed": 5}
        return server.post("/completion", request | SAMPLING_PARAMS | {"top_k": 2})

    flags = (
        "-md",
        write_model_with_extra_layer(name, tmp_path, "Q4_0"),
        "--spec-fixed",
        "--spec-draft-n-max",
        draft_length,
    )
    with Server(make_gguf_file(name), *flags) as server:
        response = generate_tokens(server, prompt, token_count)
    output_tokens, position, drafted_count, accepted_count = response["tokens"], 1, 0, 0
    with Server(make_gguf_file(name, "Q4_0"), *NO_SPECULATION_FLAGS) as draft_server:
        while position < token_count - 1:
            draft_tokens = generate_tokens(
                draft_server, prompt + output_tokens[:position], min(draft_length, token_count - position - 1)
            )["tokens"]
            match_count = next(
                (i for i, token in enumerate(draft_tokens) if token != output_tokens[position + i]), len(draft_tokens)
            )
            position, drafted_count, accepted_count = (
                position + match_count + 1,
                drafted_count + len(draft_tokens),
                accepted_count + match_count,
            )
    assert get_draft_counts(response) == (drafted_count, accepted_count)
    assert 10 < accepted_count < drafted_count - 10


def test_draft_model_shares_target_cache_for_images_and_long_contexts(tmp_path):
    short_context_model = rewrite_gguf(make_gguf_file("vl"), tmp_path / "short.gguf", {"lfm2.context_length": 16})
    request = (
        make_user_request([make_image_part(64), {"type": "text", "text": "river stone " * 20}])
        | LOGPROB_PARAMS
        | SAMPLING_PARAMS
    )
    with Server(
        make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "-md", short_context_model, "--spec-fixed"
    ) as server:
        drafted_count, accepted_count = get_draft_counts(server.chat(request))
    assert accepted_count == drafted_count > 40


@pytest.mark.parametrize("mode_flags", [("--spec-fixed",), ()])
@pytest.mark.parametrize(("get_model_path", "draft"), [(make_hf_directory, "vl"), (make_gguf_file, "lfm3")])
def test_draft_model_preserves_output_with_images_adapters_grammars_choices_and_preemption(
    get_model_path, draft, mode_flags, tmp_path
):
    adapter = save_peft_directory(tmp_path / "adapter", make_random_lora_tensors("vl", seed=1))
    flags = ("--mmproj", make_mmproj_file("vl"), "--lora", f"{adapter}:0.05", "-c", 512)
    requests = [
        make_user_request([make_image_part(64), {"type": "text", "text": "What is this?"}]) | LOGPROB_PARAMS,
        make_user_request("Count.")
        | LOGPROB_PARAMS
        | SAMPLING_PARAMS
        | {"grammar": 'root ::= ("one " | "two " | [a-z]){200}', "n": 2},
        make_user_request("river " * 50) | LOGPROB_PARAMS | SAMPLING_PARAMS | {"max_tokens": 250, "n": 3},
        make_user_request("stone " * 30) | LOGPROB_PARAMS | {"max_tokens": 250, "lora": []},
    ]
    with Server(make_gguf_file("vl"), *flags, *NO_SPECULATION_FLAGS) as server:
        expected = [extract_choices(server.chat(request)) for request in requests]
    draft_flags = ("-md", get_model_path(draft), "--spec-type", "draft-simple", "-t", 3, *mode_flags)
    with Server(make_gguf_file("vl"), *flags, *draft_flags) as server, ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(server.chat, requests * 2))
        assert server.get_metrics()["runnel_preemptions_total"] > 0
    assert [extract_choices(response) for response in responses] == expected * 2
    assert not mode_flags or all(get_draft_counts(response)[0] > 0 for response in responses)


@pytest.mark.parametrize("context_length", [1, 40])
def test_draft_model_keeps_drafting_beyond_its_context_length(context_length, tmp_path):
    short_context_model = rewrite_gguf(
        write_model_with_extra_layer("dense", tmp_path),
        tmp_path / "short.gguf",
        {"lfm2.context_length": context_length},
    )
    request = make_user_request("river stone " * 30) | LOGPROB_PARAMS | {"max_tokens": 200}
    with Server(make_gguf_file("dense"), *NO_SPECULATION_FLAGS) as server:
        expected = extract_choices(server.chat(request))
    with Server(make_gguf_file("dense"), "-md", short_context_model, "--spec-fixed") as server:
        response = server.chat(request)
    drafted_count, accepted_count = get_draft_counts(response)
    assert extract_choices(response) == expected
    assert drafted_count >= 200 - accepted_count - 2  # at least one draft token per step


def test_draft_model_kv_cache_is_reserved_only_while_request_runs(tmp_path):
    kv_bytes_per_token = 512  # two layers with one head of 64, in F16
    request = {"prompt": make_random_tokens(1500, seed=1), "n_predict": 100_000, "ignore_eos": True, "stream": True}

    def get_reserved_bytes_excluding_pages(server):
        metrics = server.get_metrics()
        return metrics["runnel_memory_granted_bytes"] - metrics["runnel_kv_pages_allocated"] * 32 * kv_bytes_per_token

    with Server(
        make_gguf_file("dense"), "-md", write_model_with_extra_layer("dense", tmp_path), "--spec-fixed", "-c", 100_000
    ) as server:
        with server.start_request("/completion", request):
            wait_until(lambda: server.get_metrics()["llamacpp:spec_decode_num_drafts_total"] > 0, "a draft")
            assert get_reserved_bytes_excluding_pages(server) >= 1500 * kv_bytes_per_token
        wait_until(
            lambda: get_reserved_bytes_excluding_pages(server) < 500 * kv_bytes_per_token, "the memory to be released"
        )


def test_draft_length_follows_n_max_n_min_and_p_min():
    def count_draft_tokens(*flags):
        with Server(make_gguf_file("dense"), "-md", make_gguf_file("dense"), "--spec-fixed", *flags) as server:
            return get_draft_counts(
                server.chat(make_user_request("Hi") | LOGPROB_PARAMS | SAMPLING_PARAMS, max_tokens=24)
            )[0]

    # Prefill yields 1 token. The other 23 come in steps of the draft tokens plus a bonus token.
    assert count_draft_tokens("--spec-draft-n-max", 4) == 4 * 4 + 2
    assert count_draft_tokens("--spec-draft-n-max", 4, "--spec-draft-n-min", 3) == 4 * 4
    assert count_draft_tokens("--spec-draft-n-max", 4, "--spec-draft-n-min", 9) == 4 * 4
    assert 0 < count_draft_tokens("--spec-draft-n-max", 4, "--spec-draft-p-min", 0.1) < 4 * 4
    assert count_draft_tokens("--spec-draft-p-min", 1) == 0


def test_draft_model_with_low_acceptance_is_detected_at_startup():
    with Server(make_gguf_file("dense"), "-md", make_gguf_file("llama")) as server:
        assert "it will rarely be used" in server.read_log()
        high_temperature_request = (
            make_user_request("Hi") | LOGPROB_PARAMS | {"temperature": 5, "top_k": 0, "min_p": 0, "max_tokens": 200}
        )
        assert get_draft_counts(server.chat(high_temperature_request))[0] < 20
    with Server(make_gguf_file("dense"), "-md", make_gguf_file("dense", "Q4_0")) as server:
        assert "rarely" not in server.read_log()


def test_request_succeeds_when_draft_logits_are_nan(tmp_path):
    """The draft model has the target's KV layout, and must not write to the target's pages."""
    overflowing_tensors = {"blk.0.ffn_norm.weight": np.full(192, 1e38, np.float32)}
    nan_model = rewrite_gguf(make_gguf_file("dense"), tmp_path / "broken.gguf", {}, overflowing_tensors)
    assert "logits contain NaN or infinity" in run_expecting_error("run", "-m", nan_model, "Hi")
    with Server(make_gguf_file("dense"), *NO_SPECULATION_FLAGS) as server:
        expected = extract_choices(server.chat(make_user_request("Hi") | LOGPROB_PARAMS))
    with Server(make_gguf_file("dense"), "-md", nan_model, "--spec-fixed") as server:
        response = server.chat(make_user_request("Hi") | LOGPROB_PARAMS)
    assert extract_choices(response) == expected and get_draft_counts(response) == (0, 0)


@pytest.mark.parametrize("row_count", [FIRST_PADDING_ROW, PADDED_VOCAB_SIZE + 64])
def test_draft_vocabulary_may_differ_in_padding_rows_and_reserved_tokens(row_count, tmp_path):
    target = write_model_with_vocabulary(tmp_path / "m.gguf", {FIRST_PADDING_ROW: ("<|new|>", gguf.TokenType.CONTROL)})
    draft = write_model_with_vocabulary(tmp_path / "d.gguf", {3: ("<|reserved_3|>", gguf.TokenType.CONTROL)}, row_count)
    two_token_sampling = {
        "temperature": 50,
        "top_k": 2,
        "logit_bias": {"300": 100, str(FIRST_PADDING_ROW): 100},
        "seed": 1,
    }
    request = (
        SAMPLING_PARAMS
        | two_token_sampling
        | {"prompt": [5, FIRST_PADDING_ROW], "n_predict": 40, "return_tokens": True}
    )
    with Server(target, *NO_SPECULATION_FLAGS) as server:
        expected = server.post("/completion", request)["tokens"]
    with Server(target, "-md", draft, "--spec-fixed") as server:
        response = server.post("/completion", request)
    assert FIRST_PADDING_ROW in expected
    assert response["tokens"] == expected and get_draft_counts(response)[1] > 0


@pytest.mark.parametrize(
    ("changes", "row_count", "difference"),
    [
        ({400: ("zebra", 1), 500: ("yak", 1)}, PADDED_VOCAB_SIZE, 'token 400 is "zebra" in the draft and "'),
        (
            {3: ("<|other|>", 3)},
            PADDED_VOCAB_SIZE,
            'token 3 is "<|other|>" in the draft and "<|fim_pre|>" in the model',
        ),
        ({}, 450, "token 450 is missing in the draft"),
        ({767: ("zebra", 1)}, PADDED_VOCAB_SIZE, 'token 767 is "zebra" in the draft and missing in the model'),
    ],
)
def test_draft_vocabulary_mismatch_is_reported_at_first_differing_token(changes, row_count, difference, tmp_path):
    draft = write_model_with_vocabulary(tmp_path / "d.gguf", changes, row_count)
    message = run_expecting_error("run", "-m", make_gguf_file("dense"), "-md", draft, "Hi")
    assert "d.gguf: the draft model's vocabulary does not match" in message and difference in message


def test_draft_model_of_wrong_type_is_rejected():
    def get_load_error(draft, *flags):
        return run_expecting_error("run", "-m", make_gguf_file("dense"), "-md", draft, *flags, "Hi")

    assert "use draft-simple" in get_load_error(make_gguf_file("dense"), "--spec-type", "draft-dspark")
    assert "use draft-dspark" in get_load_error(make_gguf_file("drafter"), "--spec-type", "draft-simple")
    assert "expected a text generation model" in get_load_error(make_retrieval_gguf("embedding"))
    assert "--mmproj" in get_load_error(make_mmproj_file("vl"))
    assert "nor a drafter" in run_expecting_error(
        "run", "-m", make_retrieval_gguf("embedding"), "-md", make_gguf_file("dense"), "Hi"
    )
