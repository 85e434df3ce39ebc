"""Prompt log-probabilities: `echo` with `logprobs`, and vLLM's `prompt_logprobs`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models import make_gguf_file
from support.models_tokenizer import BOS, EOS, get_tokenizer
from support.parity import F16_TOLERANCE, load_reference_model, make_random_tokens
from support.server import CHAT, GREEDY, Server, extract_choices, make_image_part, make_user_request

COMPLETIONS_ROUTE = "/v1/completions"
TOKENS = make_random_tokens(130, seed=7)  # exceeds the engine's logits rows per callback
SCORING_FIELDS = {"echo": True, "logprobs": 2, "max_tokens": 0}
LOGPROBS_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset", "content")


def get_prompt_logprobs(server, prompt, **overrides):
    return [
        choice["logprobs"]
        for choice in server.post(COMPLETIONS_ROUTE, SCORING_FIELDS | {"prompt": prompt} | overrides)["choices"]
    ]


def test_prompt_logprobs_and_ranks_match_transformers(text_server):
    import torch

    logits = load_reference_model("dense")(torch.tensor([TOKENS])).logits[0]
    [choice] = text_server.post(COMPLETIONS_ROUTE, SCORING_FIELDS | {"prompt": TOKENS, "prompt_logprobs": 5})["choices"]
    echoed, prompt_logprobs = choice["logprobs"], choice["prompt_logprobs"]
    assert (echoed["token_logprobs"][0], echoed["top_logprobs"][0], prompt_logprobs[0]) == (None, None, None)
    rest = zip(TOKENS[1:], logits[:-1], echoed["content"][1:], prompt_logprobs[1:], strict=True)
    for token, row, entry, by_id in rest:
        expected = row.log_softmax(0)
        tolerance = 2 * F16_TOLERANCE * row.abs().max().item()  # logit error plus log-sum-exp error
        assert next(iter(by_id)) == str(token) and (entry["id"], entry["logprob"]) == (
            token,
            by_id[str(token)]["logprob"],
        )
        assert {other["rank"] for other in by_id.values()} == {1, 2, 3, 4, 5, by_id[str(token)]["rank"]}
        assert [by_id[str(other["id"])]["rank"] for other in entry["top_logprobs"]] == [1, 2]
        for other, actual in by_id.items():
            expected_logprob = expected[int(other)].item()
            assert actual["logprob"] == pytest.approx(expected_logprob, abs=tolerance)
            assert (
                (expected > expected_logprob + tolerance).sum()
                < actual["rank"]
                <= (expected > expected_logprob - tolerance).sum()
            )


@pytest.mark.parametrize(("name", "matrix_type"), [("dense", "F16"), ("moe", "Q4_0"), ("lfm3", "Q8_0")])
def test_prompt_logprobs_are_bit_identical_to_generation_logprobs(name, matrix_type):
    request = {"prompt": TOKENS[:40], "max_tokens": 110, "logprobs": 2, "ignore_eos": True, "temperature": 1, "seed": 1}
    with Server(make_gguf_file(name, matrix_type), "-np", 1) as server:
        generated = server.post(COMPLETIONS_ROUTE, request)["choices"][0]["logprobs"]["content"]
    token_ids = TOKENS[:40] + [token["id"] for token in generated]
    # These prompts together exceed the KV cache of 256 tokens.
    batch = [token_ids[:size] for size in (150, 41, 97, 150, 64, 65, 129)]
    with (
        Server(make_gguf_file(name, matrix_type), "-t", 2, "-ub", 37, "-c", 256) as server,
        ThreadPoolExecutor(4) as executor,
    ):
        for _ in ("cold", "cached"):
            concurrent_request = executor.submit(server.post, COMPLETIONS_ROUTE, request)
            for actual in executor.map(lambda n: get_prompt_logprobs(server, batch, n=n)[::n], (1, 2, 1)):
                assert [logprobs["content"][40:] for logprobs in actual] == [
                    generated[: len(prompt) - 40] for prompt in batch
                ]
            assert concurrent_request.result()["choices"][0]["logprobs"]["content"] == generated


def test_echo_returns_prompt_followed_by_completion(text_server):
    prompt = f"The mill{EOS} by the river"
    request = GREEDY | {"prompt": prompt, "max_tokens": 3, "logprobs": 1, "logit_bias": {" river": 100}}
    [without_echo] = text_server.post(COMPLETIONS_ROUTE, request)["choices"]
    response = text_server.post(COMPLETIONS_ROUTE, request | {"echo": True})
    [choice] = response["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == prompt + without_echo["text"] == "".join(logprobs["tokens"])
    assert [token["id"] for token in logprobs["content"][:-3]] == get_tokenizer().encode(prompt).ids
    assert {len(logprobs[name]) for name in LOGPROBS_FIELDS} == {response["usage"]["total_tokens"]}
    assert logprobs["content"][-3:] == without_echo["logprobs"]["content"]
    assert logprobs["token_logprobs"] == [token["logprob"] for token in logprobs["content"]]
    assert logprobs["text_offset"] == [len("".join(logprobs["tokens"][:i])) for i in range(len(logprobs["tokens"]))]
    assert "prompt_logprobs" not in choice


def test_single_token_prompt_has_no_logprob(text_server):
    [choice] = text_server.post(COMPLETIONS_ROUTE, SCORING_FIELDS | {"prompt": [300], "prompt_logprobs": 0})["choices"]
    assert choice["logprobs"]["token_logprobs"] == choice["prompt_logprobs"] == [None]


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_stream_sends_prompt_logprobs_once_before_completion(max_tokens):
    request = SCORING_FIELDS | {
        "prompt": [TOKENS, TOKENS[:99]],
        "n": 3,
        "max_tokens": max_tokens,
        "temperature": 1,
        "seed": 4,
    }
    with Server(make_gguf_file("dense"), "-ub", 16) as server:
        # This request also fills the prefix cache, so later choices of the stream overtake those that score.
        non_streaming = server.post(COMPLETIONS_ROUTE, request)["choices"]
        *chunks, _ = server.send(COMPLETIONS_ROUTE, request | {"stream": True}).parse_events()
    for choice in non_streaming:
        streamed_logprobs = [
            part["logprobs"] for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]
        ]
        assert {
            name: [item for part in streamed_logprobs for item in part[name]] for name in LOGPROBS_FIELDS
        } == choice["logprobs"]
        assert len(choice["logprobs"]["tokens"]) >= len(request["prompt"][choice["index"] // 3])


def test_prompt_is_scored_once_for_all_choices():
    with Server(make_gguf_file("dense")) as server:
        actual = get_prompt_logprobs(server, TOKENS * 4, n=8)
        assert actual == [actual[0]] * 8
        assert server.get_metrics()["llamacpp:prompt_tokens_total"] < 2 * len(TOKENS * 4)


def test_chat_returns_prompt_logprobs_at_top_level(text_server):
    request = make_user_request("Hello.") | {"max_tokens": 2, "n": 2}
    response = text_server.chat(request, prompt_logprobs=1)
    rendered = text_server.post("/apply-template", request)["prompt"]
    [choice] = text_server.post(COMPLETIONS_ROUTE, {"prompt": rendered, "prompt_logprobs": 1, "max_tokens": 0})[
        "choices"
    ]
    assert response["prompt_logprobs"] == choice["prompt_logprobs"] and choice["logprobs"] is None
    prompt_entries = [next(iter(entry.values())) for entry in response["prompt_logprobs"][1:]]
    assert "".join(token["decoded_token"] for token in prompt_entries) == rendered.removeprefix(BOS)
    without_logprobs = text_server.chat(request)
    assert extract_choices(response) == extract_choices(without_logprobs) and "prompt_logprobs" not in without_logprobs


def test_text_after_image_is_scored(vision_server):
    messages = make_user_request([make_image_part(64), {"type": "text", "text": "What is it?"}])["messages"]
    prefix_request = {
        "messages": [*messages, {"role": "assistant", "content": "It is"}],
        "max_tokens": 1,
        "logprobs": True,
    }
    token = get_tokenizer().encode(" the", add_special_tokens=False).ids
    [generated] = extract_choices(vision_server.chat(prefix_request, logit_bias={token[0]: 100}))[0]["logprobs"]
    full_request = {
        "messages": [*messages, {"role": "assistant", "content": "It is" + generated["token"]}],
        "max_tokens": 0,
    }
    assert (
        vision_server.chat(full_request, prompt_logprobs=0)["prompt_logprobs"][-1][str(generated["id"])]["logprob"]
        == generated["logprob"]
    )


@pytest.mark.parametrize(("route", "max_logprobs"), [(COMPLETIONS_ROUTE, 100), (CHAT, 20)])
def test_prompt_logprobs_is_limited_and_rejected_when_streaming(text_server, route, max_logprobs):
    request = make_user_request("Hi") | {"prompt": "Hi", "max_tokens": 1}
    for invalid_fields in [
        *({"prompt_logprobs": invalid} for invalid in (-1, max_logprobs + 1, "1")),
        {"prompt_logprobs": 1, "stream": True},
    ]:
        assert "prompt_logprobs" in text_server.send(route, request | invalid_fields).expect_error(400)["message"]
    assert text_server.send(route, request | {"prompt_logprobs": max_logprobs}).status == 200
    assert text_server.send(route, request | {"prompt_logprobs": 0, "stream": True}).parse_events()[-1] == "[DONE]"


def test_prompt_logprobs_count_against_memory_budget():
    prompts = [TOKENS * 7] * 32  # 29,120 tokens: 85 MiB as logits, and 23 MiB with 100 alternatives each
    with Server(make_gguf_file("dense"), "--memory-budget", 20, "-np", 2) as server:
        error = server.send(COMPLETIONS_ROUTE, SCORING_FIELDS | {"prompt": prompts, "logprobs": 100}).expect_error(400)
        assert "at most 20.0 MiB" in error["message"]
        baseline_mib = server.get_resident_mib()
        assert [len(logprobs["tokens"]) for logprobs in get_prompt_logprobs(server, prompts, logprobs=0)] == [910] * 32
        assert server.get_resident_mib(peak=True) - baseline_mib < 40


def test_streamed_logprobs_chunk_counts_copies_against_memory_budget():
    request = SCORING_FIELDS | {"prompt": TOKENS * 7, "logprobs": 100}
    with Server(make_gguf_file("dense"), "--memory-budget", 30) as server:
        assert 7 < len(server.send(COMPLETIONS_ROUTE, request).text) / 2**20 < 10
        assert (
            "at most 30.0 MiB"
            in server.send(COMPLETIONS_ROUTE, request | {"stream": True}).expect_error(400)["message"]
        )
