"""Anthropic's Messages API, tested through the anthropic SDK where the SDK can express the request."""

import json

import anthropic
import pytest

from support.models import make_gguf_file, make_scripted_model
from support.output_parser import TOOL_CALL_END, TOOL_CALL_START
from support.server import CHAT, Server
from support.weather_scenario import (
    ARGUMENTS,
    FINAL_CONTENT,
    FINAL_CONTENT_SCHEMA,
    FUNCTION,
    PREAMBLE,
    REASONING,
    SCHEMA,
    TOOL_RESULT,
    USER_PROMPT,
)

ROUTE = "/v1/messages"
TOOL = {"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}
USER_MESSAGE = {"role": "user", "content": USER_PROMPT}
BASE_REQUEST = {"model": "any", "max_tokens": 1000, "messages": [USER_MESSAGE], "tools": [TOOL]}


@pytest.fixture
def client(weather_server):
    with anthropic.Anthropic(base_url=weather_server.url, api_key="none") as instance:
        yield instance


def make_tool_result_messages(*blocks):
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}
    return [USER_MESSAGE, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def count_tokens(server, **fields):
    return server.post(ROUTE + "/count_tokens", BASE_REQUEST | fields)["input_tokens"]


@pytest.mark.parametrize("is_streaming", [False, True])
def test_messages_tool_call_round_trip(client, is_streaming):
    def create_message(messages):
        if not is_streaming:
            return anthropic.types.Message.model_validate(
                client.messages.create(**BASE_REQUEST | {"messages": messages}).to_dict()
            )
        with client.messages.stream(**BASE_REQUEST | {"messages": messages}) as stream:
            return stream.get_final_message()

    first = create_message([USER_MESSAGE])
    thinking, text, call = first.content
    assert (thinking.thinking, thinking.signature, text.text) == (REASONING, "", PREAMBLE)
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", ARGUMENTS)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": TOOL_RESULT}
    messages = [USER_MESSAGE, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create_message(messages)
    assert (second.stop_reason, [block.text for block in second.content]) == ("end_turn", [FINAL_CONTENT])
    token_count = client.messages.count_tokens(model="any", messages=messages, tools=[TOOL]).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == token_count
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens


def test_long_tool_call_is_streamed_and_can_be_truncated(weather_server):
    def stream_tool_call(**fields):
        events = weather_server.send(ROUTE, BASE_REQUEST | fields | {"stream": True}).parse_named_events()
        event_order = [
            (event["type"], event.get("index")) for event in events if event["type"] != "content_block_delta"
        ]
        blocks = [(f"content_block_{boundary}", index) for index in range(3) for boundary in ("start", "stop")]
        assert event_order == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
        return [e["delta"]["partial_json"] for e in events if "partial_json" in e.get("delta", {})], events[-2]

    deltas, final_event = stream_tool_call()
    assert len(deltas) > 5 and json.loads("".join(deltas)) == ARGUMENTS
    truncated_deltas, truncated_event = stream_tool_call(max_tokens=final_event["usage"]["output_tokens"] - 8)
    assert (
        truncated_deltas == deltas[: len(truncated_deltas)] != deltas
        and truncated_event["delta"]["stop_reason"] == "max_tokens"
    )


def test_stop_reason_reports_stop_sequence_and_context_limit(client, weather_server):
    stopped = client.messages.create(**BASE_REQUEST, stop_sequences=["Ask", "moment"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[-1].text) == ("stop_sequence", "moment", "One")
    context_limited = weather_server.post(ROUTE, BASE_REQUEST | {"max_tokens": 32000, "ignore_eos": True, "tools": []})
    assert context_limited["stop_reason"] == "model_context_window_exceeded"


def test_thinking_can_be_disabled_or_budgeted(client):
    disabled = client.messages.create(**BASE_REQUEST, thinking={"type": "disabled"})
    assert [block.type for block in disabled.content] == ["text", "tool_use"]
    budgeted = client.messages.create(
        **BASE_REQUEST | {"max_tokens": 30}, thinking={"type": "enabled", "budget_tokens": 1}
    )
    assert REASONING.startswith(budgeted.content[0].thinking) and budgeted.content[0].thinking != REASONING


def test_tool_choice_and_output_format_are_enforced(client):
    def create_message(**fields):
        return client.messages.create(
            **BASE_REQUEST | {"messages": make_tool_result_messages(), "tools": [TOOL, other_tool]} | fields
        ).content

    other_tool = {"name": "other", "input_schema": {"type": "object", "additionalProperties": False}}
    assert [block.name for block in create_message(tool_choice={"type": "tool", "name": "other"})] == ["other"]
    assert [
        b.type
        for b in create_message(tools=[other_tool], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    ] == ["tool_use"]
    assert create_message(messages=[USER_MESSAGE], tool_choice={"type": "none"})[-1].type == "text"
    schema = FINAL_CONTENT_SCHEMA | {"properties": FINAL_CONTENT_SCHEMA["properties"] | {"degrees": {"const": 8}}}
    assert (
        json.loads(
            create_message(tools=[], output_config={"format": {"type": "json_schema", "schema": schema}})[0].text
        )["degrees"]
        == 8
    )


def test_claude_code_billing_header_does_not_break_prefix_cache(weather_server):
    def get_usage(version):
        blocks = [f"x-anthropic-billing-header: cc_version={version};", "You are an agent with a long prompt. " * 10]
        system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in blocks]
        assert count_tokens(weather_server, system=system) == count_tokens(weather_server, system="\n".join(blocks))
        return weather_server.post(ROUTE + "?beta=true", BASE_REQUEST | {"system": system})["usage"]

    assert get_usage("1.a")["input_tokens"] > 200 and get_usage("1.b")["input_tokens"] < 30


def test_tool_schema_with_large_bounds_is_accepted(weather_server):
    text = {"type": "string", "maxLength": 524288, "allOf": [{"pattern": "^[^\\0]*$"}, {"pattern": "^(?!x)"}]}
    schema = SCHEMA | {"properties": {"city": {"type": "string"}, "note": text, "n": {"maximum": 9007199254740991}}}
    tools = [TOOL | {"input_schema": schema}, {"type": "web_search_20250305", "name": "web_search"}]
    assert weather_server.post(ROUTE, BASE_REQUEST | {"tools": tools})["content"][-1]["input"] == ARGUMENTS


@pytest.mark.parametrize("model", ["dense", "lfm3"])
def test_deferred_tool_is_rendered_when_tool_result_references_it(model):
    deferred = {
        "name": "later",
        "description": "Long. " * 50,
        "input_schema": {"type": "object"},
        "defer_loading": True,
    }
    referenced = make_tool_result_messages({"type": "tool_reference", "tool_name": "later"})
    with Server(make_gguf_file(model)) as server:
        assert count_tokens(server, tools=[TOOL, deferred]) == count_tokens(server)
        assert (
            count_tokens(server, tools=[TOOL, deferred], messages=referenced)
            > count_tokens(server, messages=referenced) + 100
        )
        referenced_twice = make_tool_result_messages(*[{"type": "tool_reference", "tool_name": "later"}] * 2)
        assert (
            count_tokens(server, tools=[deferred], messages=referenced_twice)
            < count_tokens(server, tools=[deferred], messages=referenced) + 20
        )
        forced = BASE_REQUEST | {"tools": [deferred], "tool_choice": {"type": "any"}, "max_tokens": 1}
        assert [server.send(ROUTE, forced | {"messages": m}).status for m in ([USER_MESSAGE], referenced)] == [400, 200]


def test_unsupported_tool_result_block_becomes_placeholder(weather_server):
    source = {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}
    for block_type, expected_error in (("image", "no vision tower"), ("document", "must be plain text")):
        block = {"type": block_type, "source": source}
        assert count_tokens(weather_server, messages=make_tool_result_messages(block)) > count_tokens(
            weather_server, messages=make_tool_result_messages()
        )
        response = weather_server.send(ROUTE, BASE_REQUEST | {"messages": [{"role": "user", "content": [block]}]})
        assert response.status == 400 and expected_error in response.json()["error"]["message"]


def test_context_overflow_error_has_text_that_triggers_client_compaction(client, weather_server):
    messages = [{"role": "user", "content": USER_PROMPT * 200}]
    token_count = count_tokens(weather_server, messages=messages, tools=[])
    with pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(model="any", max_tokens=1, messages=messages, stream=True)
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {token_count} tokens > 1024 maximum"}
    assert raised.value.body == {"type": "error", "error": error}
    assert weather_server.send(CHAT, {"messages": messages}).expect_error(400)["message"] == (
        f"prompt is too long: the request ({token_count} tokens) exceeds the available context size (1024 tokens), "
        "the maximum context length"
    )


def test_deferred_tool_is_listed_when_forced_or_searched_by_server(weather_server):
    deferred = TOOL | {"defer_loading": True}
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert count_tokens(weather_server, tools=[search, deferred]) == count_tokens(weather_server)
    forced = count_tokens(weather_server, tools=[deferred], tool_choice={"type": "tool", "name": "weather"})
    assert forced == count_tokens(weather_server)


@pytest.mark.parametrize("model", ["dense", "lfm3"])
def test_is_error_is_rendered_in_prompt(model):
    def get_content_and_token_count(content, is_error):
        messages = make_tool_result_messages()
        messages[-1]["content"][0] |= {"content": content, "is_error": is_error}
        response = server.post(ROUTE, BASE_REQUEST | {"messages": messages, "temperature": 0, "max_tokens": 8})
        return response["content"], count_tokens(server, messages=messages)

    with Server(make_gguf_file(model)) as server:
        expected = get_content_and_token_count("Error: no city", False)
        assert (
            get_content_and_token_count("no city", True)
            == get_content_and_token_count([{"type": "text", "text": "no city"}], True)
            == expected
        )
        assert (
            get_content_and_token_count(None, True)
            == get_content_and_token_count("Error: ", False)
            != get_content_and_token_count(None, False)
        )


def test_search_results_and_document_titles_are_rendered_in_prompt(weather_server):
    text = {"type": "text", "text": "High water at 14:05."}
    result = {"type": "search_result", "source": "kb/7", "title": "Tides", "content": [text]}
    document = {"type": "document", "title": "Tides", "context": "Old", "source": {"type": "text", "data": "Low."}}
    for block, expected in (
        (result, "source: kb/7\ntitle: Tides\nHigh water at 14:05.\n"),
        (document, "title: Tides\ncontext: Old\nLow."),
    ):
        for make_messages in (make_tool_result_messages, lambda part: [{"role": "user", "content": [part]}]):
            actual = count_tokens(weather_server, messages=make_messages(block))
            assert actual == count_tokens(weather_server, messages=make_messages(text | {"text": expected}))


def test_pdf_in_earlier_turn_becomes_placeholder(weather_server):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    placeholder = "[A document was left out: this model reads only plain text.]"
    actual, expected = (
        count_tokens(weather_server, messages=[USER_MESSAGE | {"content": c}, USER_MESSAGE])
        for c in ([pdf], placeholder)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("tool_type", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        ("text_editor_20250728", "edit", {"command": "insert", "path": "a", "insert_line": 1, "insert_text": "b"}),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
    ],
)
def test_typed_client_tool_can_be_called(tool_type, name, arguments):
    literals = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    with Server(make_scripted_model(f"{TOOL_CALL_START}[{name}({literals})]{TOOL_CALL_END}")) as server:
        [call] = server.post(ROUTE, BASE_REQUEST | {"tools": [{"type": tool_type, "name": name}]})["content"]
    assert (call["type"], call["name"], call["input"]) == ("tool_use", name, arguments)


@pytest.mark.parametrize("tool_type", ["computer_20250124", "function"])
def test_unknown_tool_type_is_rejected(weather_server, tool_type):
    response = weather_server.send(ROUTE, BASE_REQUEST | {"tools": [{"type": tool_type, "name": "a"}]})
    assert response.status == 400 and "tools[0].type must be" in response.text


def test_count_tokens_is_exact_beyond_context_length(weather_server):
    def count_tokens_for_turns(turn_count):
        return count_tokens(
            weather_server,
            messages=[USER_MESSAGE, {"role": "assistant", "content": "Yes."}] * turn_count + [USER_MESSAGE],
        )

    base, per_turn = count_tokens_for_turns(0), count_tokens_for_turns(1) - count_tokens_for_turns(0)
    assert [count_tokens_for_turns(size) for size in (2000, 3000)] == [base + size * per_turn for size in (2000, 3000)]
    too_long = weather_server.send(
        ROUTE + "/count_tokens", {"messages": [USER_MESSAGE | {"content": "~ " * (1 << 20)}]}
    )
    assert too_long.status == 400 and "prompt is too long" in too_long.text
