"""The /v1/chat/completions wire format."""

import json
import math

import jsonschema
import pytest

from support.models import make_gguf_file, make_scripted_model
from support.models_tokenizer import BOS, get_tokenizer
from support.server import CHAT, Server, extract_choices, make_user_request

HELLO_REQUEST = make_user_request("Hello.")
CONTENT = "The river runs to 東京 and the mill."
REASONING = "Think of the town."
TOOL_CALLS = '<|tool_call_start|>[get_weather(city="Oslo"), get_weather(city="Paris")]<|tool_call_end|>'
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY_SCHEMA}}]


def encode_text(text):
    return get_tokenizer().encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def scripted_server():
    with Server(make_scripted_model(CONTENT), "--alias", "speaker", "--spec-type", "none") as server:
        yield server


@pytest.fixture(scope="module")
def tool_call_server():
    with Server(
        make_scripted_model(f"<think>{REASONING}</think>{TOOL_CALLS}", f"<think>{REASONING}</think>Rain.")
    ) as server:
        yield server


def get_choices_in_both_modes(server, request, **overrides):
    """Returns the choices, and asserts that they are equal with and without streaming."""
    non_streaming = extract_choices(server.chat(request, **overrides))
    assert extract_choices(server.stream_chat(request, **overrides)) == non_streaming
    return non_streaming


def test_chat_non_streaming_response_has_choices_usage_and_timings(scripted_server):
    response = scripted_server.chat(HELLO_REQUEST, model="any", unknown_field=[1], seed=None)
    assert response["id"].startswith("chatcmpl-")
    assert (response["object"], response["model"]) == ("chat.completion", "speaker")
    message = {"role": "assistant", "content": CONTENT}
    assert response["choices"] == [{"index": 0, "message": message, "finish_reason": "stop", "logprobs": None}]

    usage, timings = response["usage"], response["timings"]
    prompt = encode_text(f"{BOS}<|im_start|>user\nHello.<|im_end|>\n<|im_start|>assistant\n")
    assert usage["prompt_tokens"] == timings["cache_n"] + timings["prompt_n"] == len(prompt)
    assert usage["completion_tokens"] == timings["predicted_n"] == len(encode_text(CONTENT)) + 1
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == timings["cache_n"]
    assert timings["predicted_per_second"] == pytest.approx(
        1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]
    )
    assert "draft_n" not in timings


def test_chat_stream_chunks_are_ordered(scripted_server):
    *chunks, usage = scripted_server.stream_chat(HELLO_REQUEST, stream_options={"include_usage": True})
    first, *middle, last = (chunk["choices"][0] for chunk in chunks)
    assert first["delta"]["role"] == "assistant"
    assert all(list(choice["delta"]) == ["content"] and choice["finish_reason"] is None for choice in middle)
    assert "".join(choice["delta"]["content"] for choice in middle) == CONTENT
    assert (last["delta"], last["finish_reason"]) == ({}, "stop")
    assert usage["choices"] == [] and usage["usage"]["completion_tokens"] == usage["timings"]["predicted_n"]
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(usage["id"], "chat.completion.chunk")}

    default_chunks = scripted_server.stream_chat(HELLO_REQUEST)
    assert [i for i, chunk in enumerate(default_chunks) if "timings" in chunk] == [len(default_chunks) - 1]
    assert all("timings" in chunk for chunk in scripted_server.stream_chat(HELLO_REQUEST, timings_per_token=True))


@pytest.mark.parametrize("stop", ["ver ru", ["京 a", "mill"], ["", "The"], "l."])
def test_stop_string_ends_generation_at_exact_token(scripted_server, stop):
    text = next(s for s in ([stop] if isinstance(stop, str) else stop) if s)
    ids = encode_text(CONTENT)
    [choice] = get_choices_in_both_modes(scripted_server, HELLO_REQUEST, stop=stop)
    assert (choice["content"], choice["finish"]) == (CONTENT[: CONTENT.index(text)].strip(), "stop")
    expected_token_count = next(n for n in range(len(ids) + 1) if text in get_tokenizer().decode(ids[:n]))
    assert scripted_server.chat(HELLO_REQUEST, stop=stop)["usage"]["completion_tokens"] == expected_token_count


def test_stop_strings_are_ignored_in_reasoning():
    with Server(make_scripted_model("<think>Q: a\nb</think>\n\nOslo.\nQ: next")) as server:
        for stop in ("Q:", "\n", ["</think>", "\nQ"]):
            [choice] = get_choices_in_both_modes(server, HELLO_REQUEST, stop=stop)
            assert (choice["reasoning"], choice["content"], choice["finish"]) == ("Q: a\nb", "Oslo.", "stop")


def test_json_parser_replaces_lone_surrogates(scripted_server):
    call = {"function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}
    messages = [
        *HELLO_REQUEST["messages"],
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "b\ude00"},
    ]
    prompt = scripted_server.post("/apply-template", {"messages": messages})["prompt"]
    assert "f(a='\ufffd')" in prompt and "b\ufffd<" in prompt


def test_partial_stop_string_match_is_emitted(scripted_server):
    assert (
        get_choices_in_both_modes(scripted_server, HELLO_REQUEST, stop=["river flows", "mill. And"])[0]["content"]
        == CONTENT
    )


def test_content_is_valid_text_at_every_token_limit(scripted_server):
    ids = encode_text(CONTENT)
    for limit in range(len(ids) + 1):
        [choice] = get_choices_in_both_modes(scripted_server, HELLO_REQUEST, max_completion_tokens=limit)
        assert (choice["content"], choice["finish"]) == (get_tokenizer().decode(ids[:limit]).strip(), "length")


def test_assistant_prefill_is_continued(scripted_server):
    request = {"messages": [*HELLO_REQUEST["messages"], {"role": "assistant", "content": "The river"}]}
    assert get_choices_in_both_modes(scripted_server, request)[0]["content"] == CONTENT.removeprefix("The river")


def test_logprobs_bytes_concatenate_to_content(scripted_server):
    entries = get_choices_in_both_modes(scripted_server, HELLO_REQUEST, logprobs=True, top_logprobs=3)[0]["logprobs"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == CONTENT
    assert [entry["id"] for entry in entries[:-1]] == encode_text(CONTENT)
    assert "\\xe6" in "".join(entry["token"] for entry in entries)
    for entry in entries:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] == entry["logprob"]
        assert all(math.isfinite(value) for value in top)


def test_tool_calls_are_returned_with_reasoning_and_logprobs(tool_call_server):
    [choice] = get_choices_in_both_modes(tool_call_server, HELLO_REQUEST, tools=TOOLS, logprobs=True, stop="_call")
    assert (choice["reasoning"], choice["content"], choice["finish"]) == (REASONING, "", "tool_calls")
    assert [(name, json.loads(arguments)) for name, arguments in choice["calls"]] == [
        ("get_weather", {"city": "Oslo"}),
        ("get_weather", {"city": "Paris"}),
    ]
    assert "<|" not in json.dumps(choice["logprobs"])

    message = tool_call_server.chat(HELLO_REQUEST, tools=TOOLS)["choices"][0]["message"]
    assert message["content"] is None and len({call["id"] for call in message["tool_calls"]}) == 2
    deltas = [chunk["choices"][0]["delta"] for chunk in tool_call_server.stream_chat(HELLO_REQUEST, tools=TOOLS)]
    assert [call["index"] for delta in deltas for call in delta.get("tool_calls", [])] == [0, 1]


def test_truncated_tool_call_is_returned_as_content(tool_call_server):
    [choice] = get_choices_in_both_modes(
        tool_call_server,
        HELLO_REQUEST,
        tools=TOOLS,
        max_tokens=len(encode_text(f"<think>{REASONING}</think>{TOOL_CALLS}")) - 4,
    )
    assert choice["content"].startswith("[get_weather(") and (choice["calls"], choice["finish"]) == ([], "length")


@pytest.mark.parametrize(
    ("fields", "reasoning", "content"),
    [
        ({}, REASONING, "Rain."),
        ({"reasoning_format": "none"}, "", f"<think>{REASONING}</think>Rain."),
        ({"reasoning_format": "deepseek-legacy"}, REASONING, f"<think>{REASONING}</think>Rain."),
        ({"reasoning_effort": "none", "reasoning_format": "none"}, "", "Rain."),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "", "Rain."),
    ],
)
def test_reasoning_options_select_output_field(tool_call_server, fields, reasoning, content):
    [choice] = get_choices_in_both_modes(
        tool_call_server, {"messages": [*HELLO_REQUEST["messages"], {"role": "tool", "content": "7"}]}, **fields
    )
    assert (choice["reasoning"], choice["content"]) == (reasoning, content)


def test_reasoning_budget_truncates_reasoning(tool_call_server):
    [choice] = get_choices_in_both_modes(tool_call_server, HELLO_REQUEST, reasoning_budget_tokens=3, max_tokens=6)
    assert choice["reasoning"] == get_tokenizer().decode(encode_text(REASONING)[:3]).strip()


def test_control_tokens_are_omitted_from_content():
    with Server(make_scripted_model("a<|im_start|>b<image><|tool_call_end|>c<|pad|>d")) as server:
        assert get_choices_in_both_modes(server, HELLO_REQUEST)[0]["content"] == "abcd"
        assert get_choices_in_both_modes(server, HELLO_REQUEST, stop=["<|pad|>", "im_"])[0]["content"] == "abc"
        assert server.post("/completion", {"prompt": "<|im_start|>user\n"})["content"] == "abcd"


def test_each_choice_uses_distinct_seed(text_server):
    request = HELLO_REQUEST | {"temperature": 2, "max_tokens": 6}
    expected = [extract_choices(text_server.chat(request, seed=5 + i))[0] for i in range(3)]
    assert get_choices_in_both_modes(text_server, request, n=3, seed=5) == expected
    assert len({choice["content"] for choice in expected}) == 3
    assert len({extract_choices(text_server.chat(request))[0]["content"] for _ in range(3)}) > 1

    single_choice_usage, three_choice_usage = (text_server.chat(request, n=n, ignore_eos=True)["usage"] for n in (1, 3))
    assert (three_choice_usage["prompt_tokens"], three_choice_usage["completion_tokens"]) == (
        single_choice_usage["prompt_tokens"],
        18,
    )


def test_logit_bias_accepts_all_formats(text_server):
    [token] = encode_text("z")
    for bias in ({str(token): 100}, [[token, 100]], [["z", 60], [token, 40]], {"z": 100}):
        assert extract_choices(text_server.chat(HELLO_REQUEST, logit_bias=bias, max_tokens=2))[0]["content"] == "zz"
    first = extract_choices(text_server.chat(HELLO_REQUEST, logprobs=True, top_logprobs=2, max_tokens=1))[0][
        "logprobs"
    ][0]
    suppressed = text_server.chat(HELLO_REQUEST, logit_bias=[[first["id"], False]], logprobs=True, max_tokens=1)
    assert extract_choices(suppressed)[0]["logprobs"][0]["id"] == first["top_logprobs"][1]["id"]


def test_json_schema_is_enforced_with_random_weights(text_server):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    request = HELLO_REQUEST | {"temperature": 1, "seed": 1, "max_tokens": 200}
    response_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}
    jsonschema.validate(
        json.loads(get_choices_in_both_modes(text_server, request, response_format=response_format)[0]["content"]),
        schema,
    )
    tools = [{"type": "function", "function": {"name": "pick", "parameters": schema}}]
    [choice] = get_choices_in_both_modes(
        text_server, request, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    [(name, arguments)] = choice["calls"]
    assert name == "pick"
    jsonschema.validate(json.loads(arguments), schema)


def test_json_schema_does_not_force_reasoning(text_server):
    def get_first_token(biases):
        request = HELLO_REQUEST | {
            "json_schema": {"enum": [True]},
            "logit_bias": biases,
            "logprobs": True,
            "max_tokens": 1,
        }
        return extract_choices(text_server.chat(request))[0]["logprobs"][0]["token"]

    assert get_first_token({"<think>": 100, "t": 50}) == "<think>"
    assert get_first_token({"z": 150, "<think>": 100, "t": 50}) == "t"


@pytest.mark.parametrize("template_prefix", ["", "{{ bos_token }}{{ bos_token }}"])
def test_prompt_has_one_bos_regardless_of_template(tmp_path, template_prefix):
    (tmp_path / "t.jinja").write_text(
        template_prefix + "{% for m in messages %}{{ m.content }}{% endfor %}{{ ending }}"
    )
    flags = ("--chat-template-file", tmp_path / "t.jinja", "--chat-template-kwargs", '{"ending": "!"}', "-n", 2)
    with Server(make_gguf_file("dense"), *flags) as server:
        usage = server.chat(HELLO_REQUEST)["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (1 + len(encode_text("Hello.!")), 2)
        overridden = server.post("/apply-template", HELLO_REQUEST | {"chat_template_kwargs": {"ending": "?"}})
        assert overridden["prompt"].endswith("Hello.?")


def test_context_length_ends_generation_and_rejects_longer_prompt():
    with Server(make_gguf_file("dense"), "-c", 64) as server:
        response = server.chat(HELLO_REQUEST, ignore_eos=True)
        assert response["choices"][0]["finish_reason"] == "length" and response["usage"]["total_tokens"] in (64, 65)
        overhead = response["usage"]["prompt_tokens"] - len(encode_text("Hello."))
        for count, tolerance in ((100, 0), (1_500_000, 0.01)):
            error = server.send(CHAT, make_user_request("~ " * count) | {"stream": True}).expect_error(400)
            assert error["type"] == "exceed_context_size_error" and error["n_ctx"] == 64
            assert "exceeds the available context size" in error["message"]
            assert error["n_prompt_tokens"] == pytest.approx(overhead + 2 * count, rel=tolerance)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("temperature", v) for v in ("hot", -1, 1e39, True)),
        *(("max_tokens", v) for v in (-2, 1.5, 2**64 - 1, "9")),
        *(("n", v) for v in (0, 129)),
        *(("stop", v) for v in (5, [5], {"a": "b"}, ["a"] * 257, "a" * 4097)),
        *(("logit_bias", v) for v in (5, {"768": 1}, {"-1": 1}, {"1": "x"}, [[1]], [1, 2], [[None, 1]])),
        *(("messages", v) for v in (None, [], "hi")),
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("top_k", "x"),
        ("repetition_penalty", 0),
        ("presence_penalty", []),
        ("seed", 0.5),
        ("stream", "yes"),
        ("stream_options", {"include_usage": 1}),
        ("top_logprobs", 2),
        ("logprobs", 1),
        ("reasoning_format", "other"),
        ("chat_template_kwargs", []),
        ("tools", {}),
        ("tool_choice", "sometimes"),
        ("response_format", {"type": "yaml"}),
        ("grammar", "root ::= missing"),
        ("mirostat", 2),
        ("dynatemp_range", 0.5),
        ("lora", [{"id": 0, "scale": 1}]),
        ("functions", [{"name": "f"}]),
        ("modalities", ["text", "audio"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_or_unsupported_field_is_named_in_error(text_server, field, value):
    error = text_server.send(CHAT, HELLO_REQUEST | {"max_tokens": 1, field: value}).expect_error(400)
    assert error["type"] == "invalid_request_error" and field in error["message"] and len(error["message"]) < 200


def test_request_is_rejected_when_field_count_exceeds_limit(text_server):
    assert (
        "1024 fields" in text_server.send(CHAT, HELLO_REQUEST | dict.fromkeys(range(1024))).expect_error(400)["message"]
    )


def test_neutral_values_of_unsupported_fields_are_accepted(text_server):
    neutral = {"grammar": "", "mirostat": 0, "typical_p": 1.0, "top_n_sigma": -1, "lora": [], "dry_base": 1.75}
    neutral["samplers"] = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    request = HELLO_REQUEST | {"max_tokens": 3.0}
    assert extract_choices(text_server.chat(request | neutral)) == extract_choices(text_server.chat(request))
