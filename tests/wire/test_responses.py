"""OpenAI's Responses API, tested through the openai SDK where the SDK can express the request."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.models import make_gguf_file, make_scripted_model
from support.output_parser import TOOL_CALL_END, TOOL_CALL_START
from support.server import Server, make_user_request
from support.weather_scenario import (
    ARGUMENTS,
    FINAL_CONTENT,
    FUNCTION,
    NOTE,
    PREAMBLE,
    REASONING,
    TOOL_RESULT,
    USER_PROMPT,
)

ROUTE = "/v1/responses"
TOOL = {"type": "function", **FUNCTION}
BASE_REQUEST = {"model": "any", "input": USER_PROMPT, "tools": [TOOL]}
EVENT_ADAPTER = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def client(weather_server):
    with openai.OpenAI(base_url=f"{weather_server.url}/v1", api_key="none") as instance:
        yield instance


def make_function_call_output(call):
    return {"type": "function_call_output", "call_id": call.call_id, "output": TOOL_RESULT}


def get_validated_events(server, request):
    """Returns the stream's events. Asserts that they pass SDK validation and that the deltas form the items."""
    events = server.send(ROUTE, request | {"stream": True}).parse_named_events()
    assert [EVENT_ADAPTER.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [
            e["delta"] for e in events if "delta" in e and (e["item_id"], e["output_index"]) == (item["id"], index)
        ]
        assert "".join(deltas) == (
            item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
        )
    return events


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("history_mode", ["full", "previous", "references"])
def test_responses_tool_call_round_trip(weather_server, client, is_streaming, history_mode):
    def create_response(**fields):
        if not is_streaming:
            return Response.model_validate(client.responses.create(**BASE_REQUEST | fields).to_dict())
        with client.responses.stream(**BASE_REQUEST | fields) as stream:
            return stream.get_final_response()

    first = create_response()
    reasoning, _, call = first.output
    assert (first.status, reasoning.content[0].text, first.output_text) == ("completed", REASONING, PREAMBLE)
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)

    user_message = {"role": "user", "content": USER_PROMPT}
    if history_mode == "previous":
        second = create_response(input=[make_function_call_output(call)], previous_response_id=first.id)
    else:
        items = [item if history_mode == "full" else {"type": "item_reference", "id": item.id} for item in first.output]
        second = create_response(input=[user_message, *items, make_function_call_output(call)])
    assert second.output_text == FINAL_CONTENT
    assert second.usage.input_tokens == first.usage.total_tokens + count_tool_result_tokens(weather_server)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


def count_tool_result_tokens(server):
    text = f"\n<|im_start|>tool\n{TOOL_RESULT}<|im_end|>\n<|im_start|>assistant\n"
    return len(server.post("/tokenize", {"content": text})["tokens"])


def test_long_tool_call_is_streamed_and_can_be_truncated(weather_server):
    events = get_validated_events(weather_server, BASE_REQUEST)
    assert sum(event["type"] == "response.function_call_arguments.delta" for event in events) > 5
    usage = events[-1]["response"]["usage"]
    reasoning = weather_server.post("/tokenize", {"content": f"<think>{REASONING}</think>"})["tokens"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(reasoning)

    last = get_validated_events(weather_server, BASE_REQUEST | {"max_output_tokens": usage["output_tokens"] - 8})[-1]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    call = last["response"]["output"][-1]
    assert call["status"] == "incomplete" and json.dumps(ARGUMENTS, separators=",:", ensure_ascii=False).startswith(
        call["arguments"]
    )


def test_truncated_tool_call_is_accepted_as_input(weather_server):
    def get_status(arguments):
        call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": arguments}
        return weather_server.send(ROUTE + "/input_tokens", {"input": [call]}).status

    complete_arguments = json.dumps(ARGUMENTS | {"more": [1.5, True, {"a": None}]})
    assert {get_status(complete_arguments[:size]) for size in range(len(complete_arguments))} == {200}
    assert {get_status(text) for text in ("{bad}", "[1", '{"a": 1} x', '"a"')} == {400}


def test_reference_to_unstored_response_is_rejected(client):
    unstored = client.responses.create(**BASE_REQUEST, store=False)
    with pytest.raises(openai.BadRequestError, match=r"previous_response_id .* was not found"):
        client.responses.create(**BASE_REQUEST, previous_response_id=unstored.id)
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].id .* was not found"):
        client.responses.create(model="any", input=[{"type": "item_reference", "id": unstored.output[0].id}])


def test_instructions_are_not_inherited_from_previous_response(client):
    def count_follow_up_tokens(**fields):
        first = client.responses.create(**BASE_REQUEST, **fields)
        return client.responses.input_tokens.count(input="More?", previous_response_id=first.id).input_tokens

    assert count_follow_up_tokens(instructions="Be brief.") == count_follow_up_tokens()


def make_padding(mib, character):
    """Returns an item of `mib` MiB that is stored but adds no prompt tokens."""
    return {"type": "web_search_call", "results": character * (mib << 20)}


def store_response(server, *items, key="a", **fields):
    request = {"input": [*items, {"role": "user", "content": "a"}], "max_output_tokens": 0} | fields
    response = server.send(ROUTE, request, {"X-Api-Key": key})
    assert response.status == 200, response.text
    return response.json()


def count_stored_tokens(server, response, key="a", **fields):
    """Returns the input token count of a follow-up to `response`, or None if `response` is not stored."""
    request = {"previous_response_id": response["id"]} | fields
    return server.send(ROUTE + "/input_tokens", request, {"X-Api-Key": key}).json().get("input_tokens")


@pytest.fixture
def authenticated_server():
    with Server(make_gguf_file("dense"), "--api-key", "a,b") as server:
        yield server


def test_full_store_evicts_from_api_key_with_largest_usage(authenticated_server):
    small = store_response(authenticated_server, key="b")
    large = [store_response(authenticated_server, make_padding(45, character)) for character in "xyz"]
    assert [count_stored_tokens(authenticated_server, response) is not None for response in large] == [
        False,
        True,
        True,
    ]
    assert count_stored_tokens(authenticated_server, small, "b")


@pytest.mark.parametrize("is_chained", [True, False])
def test_store_deduplicates_long_conversation(authenticated_server, is_chained):
    other, padding = store_response(authenticated_server), make_padding(12, "x")
    latest = store_response(authenticated_server, padding)
    history = [{"role": "user", "content": "a"}]
    for index in range(12):
        turn = {"role": "user", "content": f"Turn {index}"}
        history += [turn, history[0]]
        if is_chained:
            latest = store_response(authenticated_server, turn, previous_response_id=latest["id"])
        else:
            latest = store_response(authenticated_server, padding, *history[:-1])
    assert count_stored_tokens(authenticated_server, other)
    expected = store_response(authenticated_server, *history[:-1])["usage"]["input_tokens"]
    assert count_stored_tokens(authenticated_server, latest) == expected


def test_store_limits_conversation_to_half_of_capacity(authenticated_server):
    first = store_response(authenticated_server, make_padding(33, "x"))
    second = store_response(authenticated_server, make_padding(33, "y"), previous_response_id=first["id"])
    assert (first["store"], second["store"]) == (True, False)
    assert (
        count_stored_tokens(authenticated_server, first) and count_stored_tokens(authenticated_server, second) is None
    )


def test_stored_ids_are_scoped_by_key_and_salt(authenticated_server):
    response = store_response(authenticated_server, cache_salt="s", max_output_tokens=4)
    for known_id, make_request in (
        (response["id"], lambda value: {"previous_response_id": value}),
        (response["output"][0]["id"], lambda value: {"input": [{"type": "item_reference", "id": value}]}),
    ):
        route = ROUTE + "/input_tokens"
        assert (
            authenticated_server.send(route, make_request(known_id) | {"cache_salt": "s"}, {"X-Api-Key": "a"}).status
            == 200
        )
        unknown = authenticated_server.send(route, make_request("unknown"), {"X-Api-Key": "a"})
        for key, salt in (("b", "s"), ("a", "t"), ("a", None)):
            rejected = authenticated_server.send(
                route, make_request(known_id) | {"cache_salt": salt}, {"X-Api-Key": key}
            )
            assert (rejected.status, rejected.text) == (400, unknown.text.replace("unknown", known_id))


def count_tokens(server, *items, **fields):
    request = {"input": [{"role": "user", "content": USER_PROMPT}, *items]} | fields
    return server.post(ROUTE + "/input_tokens", request)["input_tokens"]


def test_additional_tools_are_declared(weather_server):
    namespace = {"type": "namespace", "name": "functions", "tools": [TOOL]}
    item = {"type": "additional_tools", "role": "developer", "tools": [namespace]}
    outdated = item | {"tools": [namespace | {"tools": [TOOL | {"description": "Outdated. " * 9}]}]}
    assert count_tokens(weather_server, outdated, item) == count_tokens(weather_server, tools=[TOOL])
    response = weather_server.post(ROUTE, {"input": [item, {"role": "user", "content": USER_PROMPT}]})
    call = response["output"][-1]
    assert (call["name"], call["namespace"], json.loads(call["arguments"])) == ("weather", "functions", ARGUMENTS)


def test_namespace_description_is_rendered_in_prompt(weather_server):
    namespace = {"type": "namespace", "name": "maps", "description": "Use km.", "tools": [TOOL]}
    expected = TOOL | {"description": TOOL["description"] + "\nAbout the maps tools: Use km."}
    assert count_tokens(weather_server, tools=[namespace]) == count_tokens(weather_server, tools=[expected])


def test_agent_message_is_rendered_as_user_turn(weather_server):
    parts = [{"type": "input_text", "text": "Task: "}, {"type": "encrypted_content", "encrypted_content": USER_PROMPT}]
    expected = weather_server.chat(make_user_request("Task: " + USER_PROMPT), max_tokens=1)["usage"]["prompt_tokens"]
    request = {"input": [{"type": "agent_message", "author": "/root", "content": parts}]}
    assert weather_server.post(ROUTE + "/input_tokens", request)["input_tokens"] == expected


SEARCH_TOOL = {
    "type": "tool_search",
    "execution": "client",
    "parameters": {"properties": {"query": {"type": "string"}}},
}
DEFERRED_TOOL = TOOL | {"defer_loading": True}


def test_tool_search_round_trip():
    model = make_scripted_model(
        f"{TOOL_CALL_START}[tool_search(query='sky')]{TOOL_CALL_END}",
        f"{TOOL_CALL_START}[weather(city='Oslo', note='')]{TOOL_CALL_END}",
    )
    request = {"input": USER_PROMPT, "tools": [SEARCH_TOOL]}
    with Server(model) as server:
        events = server.send(ROUTE, request | {"stream": True}).parse_named_events()
        first = EVENT_ADAPTER.validate_python(events[-1]).response
        [search] = first.output
        assert [EVENT_ADAPTER.validate_python(event).type for event in events[2:-1]] == [
            "response.output_item.added",
            "response.output_item.done",
        ]
        assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "sky"})
        output = {
            "type": "tool_search_output",
            "call_id": search.call_id,
            "execution": "client",
            "tools": [DEFERRED_TOOL],
        }
        second = server.post(ROUTE, request | {"input": [output], "previous_response_id": first.id})
    [call] = second["output"]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo", "note": ""})
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first.usage.total_tokens - 1


@pytest.mark.parametrize("model", ["dense", "lfm3"])
def test_deferred_tool_is_rendered_only_when_loaded(model):
    long_tool = DEFERRED_TOOL | {"description": "Long. " * 50}
    call = {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"query": "sky"}}
    output = {"type": "tool_search_output", "call_id": "1", "tools": []}
    with Server(make_gguf_file(model)) as server:
        tools = [SEARCH_TOOL, long_tool]
        assert count_tokens(server, tools=tools) == count_tokens(server, tools=[SEARCH_TOOL])
        not_found = count_tokens(server, call, output, tools=tools)
        assert count_tokens(server, call, output | {"tools": [long_tool]}, tools=tools) > not_found + 100
        listed = long_tool | {"defer_loading": False}
        forced = count_tokens(server, tools=tools, tool_choice={"type": "function", "name": "weather"})
        assert forced == count_tokens(server, tools=[SEARCH_TOOL, listed])
        assert count_tokens(server, tools=[{"type": "tool_search"}, long_tool]) == count_tokens(server, tools=[listed])


def test_file_in_earlier_turn_becomes_placeholder(weather_server):
    placeholder = "[A file was left out: this server does not read files.]"
    counts = [
        count_tokens(weather_server, {"role": "user", "content": content}, {"role": "user", "content": "Go on."})
        for content in ([{"type": "input_file", "file_id": "f"}], placeholder)
    ]
    assert counts[0] == counts[1]


def test_tool_calls_report_their_namespace(weather_server):
    def make_namespace(name):
        return {"type": "namespace", "name": name, "description": "", "tools": [TOOL]}

    request = BASE_REQUEST | {"tools": [{"type": "web_search"}, make_namespace("maps")]}
    call = get_validated_events(weather_server, request)[-1]["response"]["output"][-1]
    assert (call["name"], call["namespace"]) == ("weather", "maps")

    function_tool = {"type": "function", "name": "now"}
    tools = [
        function_tool,
        *(make_namespace(name) | {"tools": [function_tool]} for name in "ab"),
        function_tool | {"name": "b__now"},
    ]
    for name, namespace in (("now", None), ("now", "a"), ("now", "b"), ("b__now", None)):
        choice = {"type": "function", "name": name, "namespace": namespace}
        call = weather_server.post(ROUTE, BASE_REQUEST | {"tools": tools, "tool_choice": choice})["output"][-1]
        assert (call["name"], call.get("namespace")) == (name, namespace)


def test_custom_tool_accepts_free_form_input():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    request = {"input": "Go.", "tools": [{"type": "custom", "name": "patch", "format": grammar}]}
    with Server(
        make_scripted_model(f"{TOOL_CALL_START}[patch(input={NOTE + ' Thanks in advance!'!r})]{TOOL_CALL_END}", "Done.")
    ) as server:
        events = get_validated_events(server, request)
        assert sum(event["type"] == "response.custom_tool_call_input.delta" for event in events) > 5
        for response in (events[-1]["response"], server.post(ROUTE, request)):
            [call] = response["output"]
            assert (call["type"], call["name"], call["input"]) == (
                "custom_tool_call",
                "patch",
                NOTE + " Thanks in advance!",
            )
        result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"}
        second = server.post(ROUTE, request | {"input": [result], "previous_response_id": response["id"]})
        assert second["output"][0]["content"][0]["text"] == "Done."
        assert second["usage"]["input_tokens_details"]["cached_tokens"] >= response["usage"]["total_tokens"] - 1


def test_custom_tool_input_is_flushed_when_call_ends():
    call = json.dumps([{"name": "patch", "arguments": {"input": NOTE + "\n"}}]).replace("}}", "} }")
    with Server(make_scripted_model(TOOL_CALL_START + call + TOOL_CALL_END)) as server:
        events = get_validated_events(server, {"input": "Go.", "tools": [{"type": "custom", "name": "patch"}]})
    assert events[-1]["response"]["output"][0]["input"] == NOTE + "\n"


def test_sdk_parses_output_into_pydantic_model(client):
    class Report(pydantic.BaseModel):
        sky: str
        degrees: int

    result = {"type": "function_call_output", "call_id": "1", "output": TOOL_RESULT}
    response = client.responses.parse(model="any", input=[result], text_format=Report)
    assert response.output_parsed == Report(sky="rain", degrees=7)


def test_text_format_is_enforced_and_reasoning_can_be_disabled(client):
    text_config = {"format": {"type": "json_schema", "name": "n", "schema": {"const": [1]}}}
    response = client.responses.create(model="any", input=USER_PROMPT, text=text_config, reasoning={"effort": "none"})
    assert json.loads(response.output_text) == [1] and [item.type for item in response.output] == ["message"]


def test_logprobs_cover_only_message_tokens(weather_server):
    request = BASE_REQUEST | {"top_logprobs": 2}
    events = get_validated_events(weather_server, request)
    streamed = [entry for e in events if e["type"] == "response.output_text.delta" for entry in e["logprobs"]]
    assert weather_server.post(ROUTE, request)["output"][1]["content"][0]["logprobs"] == streamed
    assert "".join(entry["token"] for entry in streamed) == PREAMBLE and len(streamed[0]["top_logprobs"]) == 2


def test_context_overflow_error_has_code_that_triggers_codex_compaction(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model="any", input=USER_PROMPT * 200, stream=True)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"conversation": "c"}, "conversation is not supported"),
        ({"prompt": {"id": "p"}}, "prompt is not supported"),
        ({"tools": [{"type": "namespace", "name": "a" * 257, "tools": []}]}, "tools[0].name must be at most 256 bytes"),
        ({"background": True}, "background is not supported"),
        ({"input": None}, "input is required"),
        ({"input": []}, "at least one message"),
        ({"input": [{"type": "compaction"}]}, "input[0].type must be"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type must be"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "file_id is not"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "u"}]}]}, "no vision tower"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "not among the tools"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is missing"),
        ({"tools": [DEFERRED_TOOL]}, "requires a tool of type tool_search"),
        ({"tools": [{"type": "apply_patch"}]}, "tools[0].type: apply_patch is not supported"),
        ({"input": [{"type": "shell_call"}]}, "input[0].type: shell is not supported"),
    ],
)
def test_invalid_or_unsupported_fields_are_rejected(weather_server, fields, expected_error):
    response = weather_server.send(ROUTE, BASE_REQUEST | fields)
    assert response.status == 400 and expected_error in response.json()["error"]["message"]
