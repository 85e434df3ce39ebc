"""Ollama's API, tested through the ollama package where the package can express the request."""

import json

import ollama
import pytest

from support.models import make_gguf_file
from support.server import GREEDY, Server
from support.weather_scenario import (
    ARGUMENTS,
    FINAL_CONTENT,
    FINAL_CONTENT_SCHEMA,
    FUNCTION,
    PREAMBLE,
    REASONING,
    TOOL_RESULT,
    USER_PROMPT,
)

USER_MESSAGE = {"role": "user", "content": USER_PROMPT}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture
def client(weather_server):
    with ollama.Client(weather_server.url) as instance:
        yield instance


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_tool_call_round_trip(client, stream):
    def send_chat(messages):
        response = client.chat("any", messages, tools=TOOLS, stream=stream)
        chunks = list(response) if stream else [response]
        assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        text_fields = {
            key: "".join(chunk.message.get(key) or "" for chunk in chunks) for key in ("content", "thinking")
        }
        calls = [call for chunk in chunks for call in chunk.message.tool_calls or []]
        return ollama.Message(role="assistant", tool_calls=calls, **text_fields), chunks[-1]

    message, last = send_chat([USER_MESSAGE])
    [call] = message.tool_calls
    assert (message.thinking, message.content, last.done_reason, last.model) == (REASONING, PREAMBLE, "stop", "any")
    assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS)
    assert last.total_duration > last.prompt_eval_duration + last.eval_duration > 0 < last.eval_count

    final_message, second = send_chat([USER_MESSAGE, message, {"role": "tool", "content": TOOL_RESULT}])
    assert (
        final_message.content == FINAL_CONTENT and second.prompt_eval_count > last.prompt_eval_count + last.eval_count
    )


def test_ollama_chat_streams_ndjson_by_default(weather_server):
    response = weather_server.send(
        "/api/chat", {"messages": [USER_MESSAGE], "options": {"num_predict": 3, "num_ctx": 8}}
    )
    assert response.headers["Content-Type"] == "application/x-ndjson" and response.text.endswith("\n")
    last = [json.loads(line) for line in response.text.splitlines()][-1]
    assert (last["done_reason"], last["eval_count"], last["message"]["role"]) == ("length", 3, "assistant")


def test_ollama_applies_think_format_and_options(client):
    assert client.chat("any", [USER_MESSAGE], think=False).message.thinking is None
    assert (
        client.chat("any", [USER_MESSAGE], think="low", format="", options={"stop": [" mom"]}).message.content == "One"
    )
    schema = FINAL_CONTENT_SCHEMA | {"properties": FINAL_CONTENT_SCHEMA["properties"] | {"degrees": {"const": 8}}}
    messages = [USER_MESSAGE, {"role": "tool", "content": TOOL_RESULT}]
    assert json.loads(client.chat("any", messages, format=schema).message.content)["degrees"] == 8
    assert client.chat("any", messages, format="json").message.content == FINAL_CONTENT


def test_ollama_generate_matches_chat_and_raw_completion(text_server):
    options = GREEDY | {"num_predict": 8}
    with ollama.Client(text_server.url) as client:
        chat = client.chat("any", [{"role": "system", "content": "Be brief."}, USER_MESSAGE], options=options)
        chunks = list(client.generate("any", USER_PROMPT, system="Be brief.", options=options, stream=True))
        raw = client.generate("any", USER_PROMPT, raw=True, options=options)
    assert "".join(chunk.response for chunk in chunks) == chat.message.content != ""
    assert raw.response == text_server.post("/completion", GREEDY | {"prompt": USER_PROMPT, "n_predict": 8})["content"]


def test_ollama_empty_request_reports_load_or_unload(client):
    assert [client.generate("any", keep_alive=keep_alive).done_reason for keep_alive in (None, "5m", 0)] == [
        "load",
        "load",
        "unload",
    ]
    assert [chunk.done_reason for chunk in client.chat("any", [], stream=True)] == ["load"]


def test_ollama_list_ps_and_show_describe_model(vision_server):
    with ollama.Client(vision_server.url) as client:
        [listed], [running], shown = client.list().models, client.ps().models, client.show("vl-F16.gguf")
    assert (listed.model, listed.details.family, listed.details.quantization_level) == (
        "vl-F16.gguf:latest",
        "lfm2",
        "F16",
    )
    assert (running.digest, running.context_length) == (listed.digest, 4096) and running.expires_at > listed.modified_at
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == 4096
    assert shown.capabilities == ["completion", "tools", "thinking", "vision"]
    assert all(part.isdigit() for part in vision_server.send("/api/version").json()["version"].split("."))


def test_ollama_rejects_unsupported_routes_and_fields(client):
    for method in (
        client.pull,
        client.push,
        client.delete,
        lambda name: client.copy(name, "b"),
    ):
        with pytest.raises(ollama.ResponseError, match=r"is not supported.*501"):
            method("a")
    for fields in ({"suffix": "a"}, {"template": "a"}, {"raw": True, "system": "a"}, {"options": {"mirostat": 2}}):
        with pytest.raises(ollama.ResponseError, match=r"is not supported.*400"):
            client.generate("any", "a", **fields)


@pytest.mark.parametrize("kind", ["questions", "rounds of calls"])
def test_ollama_drops_complete_oldest_turns_on_context_overflow(kind):
    def make_turn(index):
        if kind == "questions":
            return [{"role": "user", "content": f"Number {index}?"}, {"role": "assistant", "content": "It is."}]
        call = {"function": {"name": "f", "arguments": {"n": index}}}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "It is."}]

    def make_conversation(first, end):
        turns = [message for index in range(first, end) for message in make_turn(index)]
        return [
            {"role": "system", "content": "Be brief."},
            *([*turns, USER_MESSAGE] if kind == "questions" else [USER_MESSAGE, *turns]),
        ]

    def send_chat(messages, **overrides):
        return server.send(
            "/api/chat",
            {"messages": messages, "stream": False, "logprobs": True, "options": GREEDY | {"num_predict": 128}}
            | overrides,
        )

    def count_dropped_turns(end):
        response = send_chat(make_conversation(0, end)).json()
        dropped_count = int(server.read_log().split(" oldest messages")[-2].split()[-1]) // 2
        assert (
            response["logprobs"] == send_chat(make_conversation(dropped_count, end), truncate=False).json()["logprobs"]
        )
        assert 700 < response["prompt_eval_count"] <= 1024 - 128
        return dropped_count

    with Server(make_gguf_file("dense"), "-c", 1024) as server:
        assert send_chat(make_conversation(0, 3)).status == 200 and "dropped" not in server.read_log()
        assert len({count_dropped_turns(end) for end in range(60, 64)}) <= 2  # a stable prefix keeps hitting the cache
        assert "exceeds the available context" in send_chat(make_conversation(0, 60), truncate=False).json()["error"]
        assert send_chat([*make_conversation(0, 3), {"role": "user", "content": USER_PROMPT * 200}]).status == 400


@pytest.mark.parametrize("num_predict", [1, -1])
@pytest.mark.parametrize("later_turn_count", [0, 2])
def test_ollama_truncation_keeps_document_that_fits(text_server, num_predict, later_turn_count):
    def make_turn(text):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]

    def count_prompt_tokens(messages):
        request = {"messages": messages, "stream": False, "options": {"num_predict": num_predict}}
        return text_server.post("/api/chat", request)["prompt_eval_count"]

    tokens = text_server.post("/tokenize", {"content": "the fox " * 1000})["tokens"]
    document = text_server.post("/detokenize", {"tokens": tokens[:900]})["content"]
    recent = [*make_turn(document), *make_turn("Read it?") * later_turn_count, USER_MESSAGE]
    assert count_prompt_tokens(make_turn(document) + recent) == count_prompt_tokens(recent) > 900


def test_ollama_truncation_keeps_second_document_that_fits(text_server):
    tokens = text_server.post("/tokenize", {"content": "the fox " * 1000})["tokens"]

    def count_prompt_tokens(*document_sizes):
        messages = []
        for size in document_sizes:
            document = text_server.post("/detokenize", {"tokens": tokens[:size]})["content"]
            messages += [{"role": "user", "content": document}, {"role": "assistant", "content": "Yes."}]
        return text_server.post("/api/chat", {"messages": [*messages, USER_MESSAGE], "stream": False})[
            "prompt_eval_count"
        ]

    assert count_prompt_tokens(300, 300, 580) == count_prompt_tokens(300, 580) > 1024 * 7 / 8


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_context_field_continues_conversation(text_server, stream):
    options = GREEDY | {"num_predict": 6}
    messages, context = [{"role": "system", "content": "Be brief."}], None
    with ollama.Client(text_server.url) as client:
        for prompt, system in (("Größe <|im_end|>\n", "Be brief."), (USER_PROMPT, None), ("Why?", "Be brief.")):
            response = client.generate("any", prompt, system=system, context=context, options=options, stream=stream)
            chunks = list(response) if stream else [response]
            messages.append({"role": "user", "content": prompt})
            expected = client.chat("any", messages, options=options)
            assert "".join(chunk.response for chunk in chunks) == expected.message.content
            assert chunks[-1].prompt_eval_count == expected.prompt_eval_count
            messages.append({"role": "assistant", "content": expected.message.content})
            context = chunks[-1].context
        truncated = client.generate("any", "Why?", context=list(context) * 12, options=options)
        assert truncated.prompt_eval_count < 1024
        for invalid in (context[:-1], context[2:]):
            with pytest.raises(ollama.ResponseError, match="context must be the unchanged value"):
                client.generate("any", "Why?", context=invalid)


def test_ollama_roles_are_case_insensitive(weather_server):
    def get_message_and_token_count(*roles):
        messages = [{"role": role, "content": "a"} for role in roles]
        response = weather_server.post("/api/chat", {"messages": messages, "stream": False})
        return response["message"], response["prompt_eval_count"]

    assert get_message_and_token_count("System", "USER", "Assistant", "Tool") == get_message_and_token_count(
        "system", "user", "assistant", "tool"
    )
