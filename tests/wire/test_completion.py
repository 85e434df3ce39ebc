"""Raw-prompt completion routes and server information routes."""

import json
import re

import pytest

from support.models import make_gguf_file, make_hf_directory, make_scripted_model
from support.models_tokenizer import BOS, CHAT_TEMPLATE, EOS, PADDED_VOCAB_SIZE, get_tokenizer
from support.server import GREEDY, Server, make_user_request

PROMPT = "<|im_start|>user\nGo."
TEXT = " To 東京 by the river. "


def encode_text(text, bos=False):
    return get_tokenizer().encode(text, add_special_tokens=bos).ids


@pytest.fixture(scope="module")
def scripted_server():
    with Server(make_scripted_model(TEXT)) as server:
        yield server


def test_completion_response_has_llama_server_fields(scripted_server):
    response = scripted_server.post(
        "/completion", {"prompt": PROMPT, "return_tokens": True, "n_probs": 2, "temperature": 0.1}
    )
    assert (response["content"], response["tokens"], response["prompt"]) == (
        TEXT,
        encode_text(TEXT + EOS),
        BOS + PROMPT,
    )
    assert (response["stop"], response["stop_type"], response["stopping_word"], response["truncated"]) == (
        True,
        "eos",
        "",
        False,
    )
    assert (
        response["tokens_evaluated"]
        == len(encode_text(PROMPT, bos=True))
        == response["tokens_cached"] + response["timings"]["prompt_n"]
    )
    assert response["tokens_predicted"] == len(response["tokens"])
    assert [(p["id"], len(p["top_logprobs"])) for p in response["completion_probabilities"]] == [
        (t, 2) for t in response["tokens"]
    ]
    assert response["generation_settings"]["temperature"] == 0.1

    stopped = scripted_server.post("/completion", {"prompt": PROMPT, "stop": ["y th"]})
    assert (stopped["content"], stopped["stop_type"], stopped["stopping_word"]) == (" To 東京 b", "word", "y th")
    limited = scripted_server.post("/completion", {"prompt": PROMPT, "n_predict": 0})
    assert (limited["content"], limited["tokens"], limited["stop_type"]) == ("", [], "limit")


def test_completion_stream_sends_one_token_per_chunk(scripted_server):
    *chunks, last = scripted_server.send("/completion", {"prompt": PROMPT, "stream": True}).parse_events()
    assert [chunk["tokens"] for chunk in chunks] == [[token] for token in encode_text(TEXT + EOS)]
    assert "".join(chunk["content"] for chunk in [*chunks, last]) == TEXT
    assert last["stop"] and "timings" in last and not any(chunk["stop"] for chunk in chunks)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("", BOS),
        (BOS + "Go", BOS + "Go"),
        (encode_text("Go"), "Go"),
        (["G", *encode_text("o"), "!"], BOS + "Go!"),
        (["Go"], BOS + "Go"),
    ],
)
def test_completion_accepts_text_token_and_mixed_prompts(text_server, prompt, expected):
    assert text_server.post("/completion", {"prompt": prompt, "n_predict": 1})["prompt"] == expected


@pytest.mark.parametrize(
    "prompt", [None, [], 5, [PADDED_VOCAB_SIZE], [-1], [1.5], [[]], {"prompt_string": "a"}, ["a"] * 129]
)
def test_completion_rejects_invalid_prompt(text_server, prompt):
    assert "prompt" in text_server.send("/completion", {"prompt": prompt, "n_predict": 1}).expect_error(400)["message"]


def test_completion_supports_multiple_prompts_and_choices(text_server):
    request = GREEDY | {"max_tokens": 3}
    expected = [
        text_server.post("/completion", request | {"prompt": prompt})["content"] for prompt in ("a", "The mill")
    ]
    assert [r["content"] for r in text_server.post("/completion", request | {"prompt": ["a", "The mill"]})] == expected
    response = text_server.post("/v1/completions", request | {"prompt": ["a", "The mill"], "n": 2})
    assert [(c["index"], c["text"]) for c in response["choices"]] == [(i, expected[i // 2]) for i in range(4)]
    assert response["usage"]["prompt_tokens"] == len(encode_text("a", bos=True) + encode_text("The mill", bos=True))
    assert (
        "128"
        in text_server.send("/v1/completions", request | {"prompt": ["a", "b"], "n": 65}).expect_error(400)["message"]
    )


def test_completion_follows_json_schema(text_server):
    request = {"prompt": "a", "json_schema": {"enum": ["red", "green"]}, "n_predict": 99}
    assert json.loads(text_server.post("/completion", request)["content"]) in ("red", "green")


def test_openai_completion_supports_logprobs_streaming_and_echo(scripted_server):
    request = {"prompt": PROMPT, "logprobs": 2}
    response = scripted_server.post("/v1/completions", request)
    [choice] = response["choices"]
    assert (response["object"], choice["text"], choice["finish_reason"]) == ("text_completion", TEXT, "stop")
    logprobs = choice["logprobs"]
    assert len(logprobs["token_logprobs"]) == len(logprobs["top_logprobs"]) == response["usage"]["completion_tokens"]
    assert logprobs["text_offset"][logprobs["tokens"].index(".")] == TEXT.index(".")

    *chunks, done = scripted_server.send("/v1/completions", request | {"stream": True}).parse_events()
    assert done == "[DONE]" and "".join(chunk["choices"][0]["text"] for chunk in chunks) == TEXT
    assert [offset for chunk in chunks for offset in chunk["choices"][0]["logprobs"]["text_offset"]] == logprobs[
        "text_offset"
    ]
    assert (
        scripted_server.post("/v1/completions", {"prompt": PROMPT, "echo": True})["choices"][0]["text"] == PROMPT + TEXT
    )


def test_tokenize_and_detokenize_round_trip(text_server):
    text = "Größe 東<|im_end|>"
    assert text_server.post("/tokenize", {"content": text}) == {"tokens": encode_text(text)}
    assert text_server.post("/tokenize", {"content": text, "add_special": True}) == {
        "tokens": encode_text(text, bos=True)
    }
    literal_tokens = text_server.post("/tokenize", {"content": text, "parse_special": False, "with_pieces": True})[
        "tokens"
    ]
    pieces = [token["piece"] for token in literal_tokens]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces).decode() == text
    assert "<|im_end|>" not in pieces
    assert text_server.post("/detokenize", {"tokens": encode_text(text)}) == {"content": text}
    assert text_server.post("/detokenize", {"tokens": encode_text("東")[:-1]}) == {"content": "\ufffd"}
    assert "tokens" in text_server.send("/detokenize", {"tokens": [PADDED_VOCAB_SIZE]}).expect_error(400)["message"]
    too_long = {"content": "a" * (2**20 + 1), "with_pieces": True}
    assert "content" in text_server.send("/tokenize", too_long).expect_error(400)["message"]


def test_props_and_models_routes_describe_model(text_server):
    props = text_server.send("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 1024 and props["total_slots"] > 1
    assert (props["bos_token"], props["eos_token"], props["chat_template"]) == (BOS, EOS, CHAT_TEMPLATE)
    assert props["model_path"] == str(make_gguf_file("dense")) and not props["modalities"]["vision"]
    [model] = text_server.send("/v1/models").json()["data"]
    assert (model["id"], model["meta"]["n_vocab"]) == (make_gguf_file("dense").name, PADDED_VOCAB_SIZE)
    assert text_server.send(f"/v1/models/{model['id']}").json() == model


def test_slots_route_reports_running_generations():
    unbounded_request = {"prompt": "a", "ignore_eos": True}
    with Server(make_gguf_file("dense"), "-np", 2, "-c", 400_000) as server:

        def get_slot_states(query):
            slots = server.send("/slots" + query).json()
            assert [(slot["id"], slot["n_ctx"]) for slot in slots] == [(0, 400_000), (1, 400_000)]
            return [slot["is_processing"] for slot in slots]

        assert get_slot_states("") == [False, False]
        with server.start_request("/completion", unbounded_request):
            server.wait_for_load(1)
            assert get_slot_states("?fail_on_no_slot=1") == [True, False]
            with server.start_request("/completion", unbounded_request):
                server.wait_for_load(2)
                assert (
                    get_slot_states("")
                    == get_slot_states("?fail_on_no_slot=")
                    == get_slot_states("?no_fail_on_no_slot=1")
                    == [True, True]
                )
                assert (
                    server.send("/slots?model=any&fail_on_no_slot=1").expect_error(503)["type"] == "unavailable_error"
                )
        server.send("/slots/0?action=save", {}).expect_error(501)


def test_metrics_and_log_match_timings():
    flags = ("-md", make_hf_directory("drafter"), "--spec-draft-n-max", 2, "--spec-fixed", "--temp", 0.25)
    with Server(make_gguf_file("dense"), *flags) as server:
        assert server.send("/props").json()["default_generation_settings"]["params"]["temperature"] == 0.25
        timings = server.chat(make_user_request("Hello."), max_tokens=8, ignore_eos=True)["timings"]
        server.wait_for_load(0)
        metrics = server.get_metrics()
        assert metrics["llamacpp:prompt_tokens_total"] == timings["prompt_n"]
        assert metrics["llamacpp:tokens_predicted_total"] == timings["predicted_n"] == 8
        assert metrics["llamacpp:spec_decode_num_draft_tokens_total"] == timings["draft_n"] > 0
        assert metrics["llamacpp:spec_decode_num_accepted_tokens_total"] == timings["draft_n_accepted"]
        assert metrics["vllm:kv_cache_usage_perc"] == 0 and metrics["runnel_accept_length"] >= 1
        accept_length = 7 / (7 - timings["draft_n_accepted"])
        assert re.search(
            rf"chat: {timings['prompt_n']} prompt .* 8 generated .* accept length {accept_length:.2f}",
            server.read_log(),
        )
