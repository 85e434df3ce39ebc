"""Behavior common to the chat completions, Responses, Messages and Ollama routes."""

import json
import re

import pytest

from support.models import make_gguf_file, make_mmproj_file
from support.server import CHAT, Server, make_image_part, make_user_request
from support.weather_scenario import (
    ARGUMENTS,
    FUNCTION,
    PREAMBLE,
    REASONING,
    SCHEMA,
    TOOL_RESULT,
    USER_PROMPT,
    make_weather_model,
)

IMAGE_URL = make_image_part(40)["image_url"]["url"]
IMAGE_BASE64 = IMAGE_URL.partition(",")[2]
SYSTEM_PROMPT = "Be brief."
SAMPLING = {"temperature": 1, "top_k": 50, "seed": 7}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
TEXT_PART = {"type": "text", "text": USER_PROMPT}

REQUESTS_BY_ROUTE = {
    CHAT: SAMPLING
    | {
        "max_tokens": 12,
        "tools": CHAT_TOOLS,
        "messages": [
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": [make_image_part(40), TEXT_PART]},
            {
                "role": "assistant",
                "content": PREAMBLE,
                "reasoning_content": REASONING,
                "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}],
            },
            {
                "role": "tool",
                "tool_call_id": "1",
                "content": [make_image_part(40), {"type": "text", "text": TOOL_RESULT}],
            },
        ],
    },
    "/v1/responses": SAMPLING
    | {
        "max_output_tokens": 12,
        "tools": [{"type": "function", **FUNCTION}],
        "instructions": SYSTEM_PROMPT,
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_image", "image_url": IMAGE_URL}, TEXT_PART | {"type": "input_text"}],
            },
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": REASONING}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": PREAMBLE}]},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": json.dumps(ARGUMENTS)},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [
                    {"type": "input_image", "image_url": IMAGE_URL},
                    {"type": "input_text", "text": TOOL_RESULT},
                ],
            },
        ],
    },
    "/v1/messages": SAMPLING
    | {
        "max_tokens": 12,
        "tools": [{"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}],
        "system": SYSTEM_PROMPT,
        "messages": [
            {
                "role": "user",
                "content": [{"type": "image", "source": {"type": "base64", "data": IMAGE_BASE64}}, TEXT_PART],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": REASONING},
                    {"type": "text", "text": PREAMBLE},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": ARGUMENTS},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "1",
                        "content": [
                            {"type": "image", "source": {"type": "url", "url": IMAGE_URL}},
                            {"type": "text", "text": TOOL_RESULT},
                        ],
                    }
                ],
            },
        ],
    },
    "/api/chat": {
        "stream": False,
        "options": SAMPLING | {"num_predict": 12},
        "tools": CHAT_TOOLS,
        "messages": [
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": USER_PROMPT, "images": [IMAGE_BASE64]},
            {
                "role": "assistant",
                "content": PREAMBLE,
                "thinking": REASONING,
                "tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}],
            },
            {"role": "tool", "content": TOOL_RESULT, "images": [IMAGE_BASE64]},
        ],
    },
}
ROUTES = list(REQUESTS_BY_ROUTE)
TOKEN_COUNT_ROUTES = [CHAT + "/input_tokens", "/v1/responses/input_tokens", "/v1/messages/count_tokens"]


def make_request(route, text, **fields):
    if route == "/api/chat":
        return make_user_request(text) | {"options": fields, "stream": fields.get("stream", False)}
    return ({"input": text} if route.startswith("/v1/responses") else make_user_request(text)) | fields


@pytest.mark.parametrize("model", ["vl", "lfm3-vl"])
def test_same_conversation_gives_same_tokens_in_every_protocol(model):
    with Server(make_gguf_file(model), "--mmproj", make_mmproj_file(model)) as server:
        chat, responses, messages, ollama = (
            server.post(*route_and_body) for route_and_body in REQUESTS_BY_ROUTE.items()
        )
        counts = {
            server.post(path, REQUESTS_BY_ROUTE[route])["input_tokens"]
            for path, route in zip(TOKEN_COUNT_ROUTES, ROUTES[:3], strict=True)
        }

    message, block = chat["choices"][0]["message"], messages["content"][0]
    expected_text = message["content"] or message["reasoning_content"]
    assert responses["output"][0]["content"][0]["text"] == expected_text
    assert block[block["type"]] == expected_text == (ollama["message"]["content"] or ollama["message"]["thinking"])
    counts |= {responses["usage"]["input_tokens"], ollama["prompt_eval_count"]}
    counts |= {messages["usage"]["input_tokens"] + messages["usage"]["cache_read_input_tokens"]}
    assert counts == {chat["usage"]["prompt_tokens"]}


def test_every_route_checks_access_and_uses_its_error_format():
    def get_error(route, status, body, **headers):
        response = server.send(route, body, {name.replace("_", "-"): value for name, value in headers.items()})
        assert response.status == status, route
        error = response.json()["error"]
        assert isinstance(error, str) == route.startswith("/api") and ("type" in response.json()) == (
            "messages" in route
        )
        return error

    with Server(make_gguf_file("dense"), "--api-key", "key") as server:
        for route in [
            *ROUTES,
            *TOKEN_COUNT_ROUTES,
            "/api/generate",
            "/api/show",
            "/api/tags",
            "/api/ps",
            "/api/version",
        ]:
            body = None if route in ("/api/tags", "/api/ps", "/api/version") else make_request(route, "a", max_tokens=1)
            get_error(route, 401, body, X_Api_Key="wrong")
            get_error(route, 403, body, X_Api_Key="key", Origin="https://example.com")
            get_error(route, 403, body, X_Api_Key="key", Host="example.com")
            assert server.send(route, body, {"X-Api-Key": "key"}).status == 200
            if body:
                get_error(route, 413, body, X_Api_Key="key", Content_Length=65 << 20)
        assert get_error("/v1/messages", 401, {})["type"] == "authentication_error"


@pytest.mark.parametrize("fields", [{}, {"tool_stream": True}, {"tool_stream": False}], ids=str)
@pytest.mark.parametrize("flags", [(), ("--tool-stream",)], ids=str)
def test_chat_streams_tool_call_incrementally_only_when_enabled(fields, flags):
    def get_tool_call_deltas(**overrides):
        chunks = server.stream_chat(make_user_request(USER_PROMPT) | {"tools": CHAT_TOOLS} | fields | overrides)
        return [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])], chunks[-1]

    is_incremental = fields.get("tool_stream", bool(flags))
    with Server(make_weather_model(), *flags) as server:
        (first, *rest), last = get_tool_call_deltas()
        truncated_deltas, final_chunk = get_tool_call_deltas(max_tokens=last["timings"]["predicted_n"] - 8)
    assert json.loads("".join(delta["function"]["arguments"] for delta in [first, *rest])) == ARGUMENTS
    assert all(delta == {"index": 0, "function": {"arguments": delta["function"]["arguments"]}} for delta in rest)
    assert (bool(rest), bool(truncated_deltas), final_chunk["choices"][0]["finish_reason"]) == (
        is_incremental,
        is_incremental,
        "length",
    )


@pytest.mark.parametrize("route", TOKEN_COUNT_ROUTES[1:])
def test_tool_count_is_limited(weather_server, route):
    tool_type = "function" if "responses" in route else "custom"
    tools = [{"type": tool_type, "name": f"f{index}"} for index in range(16385)]
    assert weather_server.send(route, make_request(route, "a", tools=tools[1:])).status == 200
    assert "at most 16384" in weather_server.send(route, make_request(route, "a", tools=tools)).text


def test_allowed_tools_restricts_calls_without_changing_prompt(weather_server):
    def run_with_mode(mode):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [other_tool]}}
        request = make_user_request(USER_PROMPT) | {
            "tools": [*CHAT_TOOLS, other_tool],
            "tool_choice": choice,
            "parallel_tool_calls": False,
        }
        response = weather_server.chat(request, max_tokens=400)
        assert (
            response["usage"]["prompt_tokens"]
            == weather_server.post(TOKEN_COUNT_ROUTES[0], request | {"tool_choice": None})["input_tokens"]
        )
        message = response["choices"][0]["message"]
        return (message["content"] or "").startswith(PREAMBLE), [
            call["function"]["name"] for call in message["tool_calls"]
        ]

    other_tool = {"type": "function", "function": {"name": "other"}}
    assert [run_with_mode("auto"), run_with_mode("required")] == [(True, ["other"]), (False, ["other"])]


def make_image_message(route):
    if route == "/api/chat":
        return {"role": "user", "images": [IMAGE_BASE64]}
    parts = {
        CHAT: make_image_part(40),
        "/v1/responses": {"type": "input_image", "image_url": IMAGE_URL},
        "/v1/messages": {"type": "image", "source": {"type": "base64", "data": IMAGE_BASE64}},
    }
    return {"role": "user", "content": [parts[route]]}


@pytest.mark.parametrize("route", ROUTES)
def test_text_model_rejects_image_only_in_latest_turn(weather_server, route):
    def send_messages(*messages):
        key = "input" if route == "/v1/responses" else "messages"
        return weather_server.send(route, {key: messages, "stream": False, "cache_prompt": False})

    def count_prompt_tokens(*messages):
        response = send_messages(*messages)
        return re.search(r'"(?:prompt_tokens|input_tokens|prompt_eval_count)":(\d+)', response.text)[1]

    image, question = make_image_message(route), {"role": "user", "content": USER_PROMPT}
    placeholder = {"role": "user", "content": "[A picture was left out: this model cannot see.]"}
    assert count_prompt_tokens(image, question) == count_prompt_tokens(placeholder, question)
    for messages in ([question, image], [image, {"role": "assistant", "content": "It shows"}]):
        response = send_messages(*messages)
        assert response.status == 400 and "no vision tower" in response.text


GENERATION_ROUTES = [*ROUTES, "/api/generate", "/completion", "/v1/completions"]


def send_generation(server, route, fields):
    request = make_user_request(USER_PROMPT) | {"input": USER_PROMPT, "stream": False} | fields
    return server.send(route, request if route == "/v1/responses" else request | {"prompt": USER_PROMPT})


def make_format_fields(schema, **strictness):
    flat = {"type": "json_schema", "schema": schema} | strictness
    return [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema} | strictness}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}} | strictness},
        {"response_format": flat},
        {"text": {"format": flat}},
    ]


def make_messages_format_fields(schema):
    flat = {"type": "json_schema", "schema": schema}
    return [{"output_config": {"format": flat}}, {"output_format": flat}]


@pytest.mark.parametrize("route", GENERATION_ROUTES)
def test_every_format_field_is_applied_on_every_route(weather_server, route):
    schema = {"const": "forced-answer"}
    for fields in [
        *make_format_fields(schema),
        *make_messages_format_fields(schema),
        {"format": schema},
        {"json_schema": schema},
        {"json_schema": schema, "response_format": {"type": "json_object"}},
        {"grammar": 'root ::= "forced-answer"'},
    ]:
        response = send_generation(weather_server, route, fields)
        assert response.status == 200 and "forced-answer" in response.text, fields


@pytest.mark.parametrize("route", GENERATION_ROUTES)
def test_unenforceable_format_is_rejected_on_every_route(weather_server, route):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}
    cases = [(fields, "uniqueItems") for fields in make_format_fields(schema, strict=True)]
    cases += [(fields, "uniqueItems") for fields in make_messages_format_fields(schema)]
    cases += [({name: {"json": {}}}, f"{name} is not supported") for name in ("guided_json", "structured_outputs")]
    cases += [({"json_schema": {"const": 1}, "format": {"const": 2}}, "json_schema and format have different schemas")]
    cases += [({"text": {"format": {"type": "text", "schema": schema}}}, "text.format has a schema")]
    for fields, expected in cases:
        response = send_generation(weather_server, route, fields)
        assert response.status == 400 and expected in response.text, fields


@pytest.mark.parametrize("route", ROUTES[1:])
def test_strict_tool_is_rejected_when_schema_is_unenforceable(weather_server, route):
    function = {
        "name": "f",
        "parameters": {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}},
    }
    tool = {"/api/chat": {"function": function}, "/v1/responses": {"type": "function"} | function}.get(route, function)
    responses = [
        send_generation(weather_server, route, {"tools": [tool | {"strict": value}]}) for value in (False, True)
    ]
    assert [response.status for response in responses] == [200, 400] and "uniqueItems" in responses[1].text


@pytest.mark.parametrize("route", ROUTES[1:])
def test_fields_unsupported_by_protocol_are_rejected(weather_server, route):
    for name, value in (("chat_template_kwargs", {"a": 1}), ("reasoning_effort", "none"), ("n", 2)):
        response = send_generation(weather_server, route, {name: value, "options": {name: value}})
        assert response.status == 400 and re.search(rf'"{name} (is|must)', response.text), response.text
