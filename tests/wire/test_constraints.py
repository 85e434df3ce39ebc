"""Structured output over HTTP: grammars, server default formats, assistant prefill and ignored schema keywords."""

import json
import re
import subprocess

import pytest

from support.models import make_gguf_file
from support.server import CHAT, Server, make_serve_command, make_user_request

HELLO_REQUEST = make_user_request("Hello.")
LINES_GRAMMAR = 'root ::= (" " [a-c]{2} "é" "\\n"){2}'
LINES_PATTERN = "( [a-c]{2}é\n){2}"
IGNORED_KEYWORDS_HEADER = "Runnel-Ignored-Keywords"
BOOLEAN_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
UNENFORCED_SCHEMA = {
    "type": "array",
    "uniqueItems": True,
    "items": {"format": "postcode", "description": "private words"},
}


def get_content(response):
    return response["choices"][0]["message"]["content"]


def test_grammar_is_enforced_on_every_route(text_server):
    request = {"grammar": LINES_GRAMMAR, "temperature": 1, "seed": 1}
    texts = [choice["message"]["content"] for choice in text_server.chat(HELLO_REQUEST | request, n=3)["choices"]]
    chunks = text_server.stream_chat(HELLO_REQUEST | request)
    assert "".join(c["delta"].get("content") or "" for chunk in chunks for c in chunk["choices"]) == texts[0]
    texts.append(text_server.post("/completion", request | {"prompt": "Hello"})["content"])
    texts.append(text_server.post("/v1/completions", request | {"prompt": "Hello"})["choices"][0]["text"])
    texts.append(text_server.post("/v1/messages", HELLO_REQUEST | request)["content"][0]["text"])
    assert all(re.fullmatch(LINES_PATTERN, text) for text in texts), texts


def test_grammar_output_is_invariant_to_speculation():
    request = HELLO_REQUEST | {
        "grammar": 'root ::= ("the river and the " [a-z]{3} " "){4}',
        "temperature": 1,
        "seed": 2,
    }
    responses = []
    for flags in (["--spec-type", "none"], ["--spec-fixed"]):
        with Server(make_gguf_file("dense"), *flags) as server:
            responses.append(server.chat(request))
    assert get_content(responses[0]) == get_content(responses[1])
    assert responses[1]["timings"]["draft_n"] > 0


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [(["--grammar", LINES_GRAMMAR], LINES_PATTERN), (["-j", '{"enum": [7], "type": "integer"}'], "7")],
)
def test_server_default_format_applies_unless_request_overrides_it(flags, pattern):
    with Server(make_gguf_file("dense"), *flags) as server:
        assert re.fullmatch(pattern, get_content(server.chat(HELLO_REQUEST)))
        assert re.fullmatch(rf"\s*{pattern}", server.post("/completion", {"prompt": "Hello"})["content"])
        assert get_content(server.chat(HELLO_REQUEST, grammar='root ::= "x"')) == "x"
        tools = [{"type": "function", "function": {"name": "f"}}]
        assert server.chat(HELLO_REQUEST, tools=tools, tool_choice="required")["choices"][0]["message"]["tool_calls"]


def test_invalid_grammar_flag_fails_startup():
    result = subprocess.run(
        make_serve_command(make_gguf_file("dense"), "--grammar", "root ::= a"), capture_output=True, text=True
    )
    assert result.returncode == 1 and 'line 1, column 10: the rule "a" is not defined' in result.stderr


@pytest.mark.parametrize(
    ("preamble", "json_prefix"), [("", '{"ok":'), ("<think>{Hm.</think>\n", '{"o'), ("Here: ", "")]
)
def test_prefill_and_continuation_form_one_json_value(text_server, preamble, json_prefix):
    messages = [*HELLO_REQUEST["messages"], {"role": "assistant", "content": preamble + json_prefix}]
    continuation = get_content(text_server.chat({"messages": messages}, json_schema=BOOLEAN_SCHEMA))
    assert json.loads(json_prefix + continuation) in ({"ok": True}, {"ok": False})


def test_ignored_keywords_are_reported_in_header_and_log():
    tool = {"name": "f", "input_schema": {"type": "object", "properties": {"a": UNENFORCED_SCHEMA}}}
    requests = [
        (CHAT, HELLO_REQUEST | {"json_schema": UNENFORCED_SCHEMA}),
        (CHAT, HELLO_REQUEST | {"json_schema": UNENFORCED_SCHEMA, "stream": True}),
        ("/completion", {"prompt": "Hello", "json_schema": UNENFORCED_SCHEMA}),
        ("/v1/messages", HELLO_REQUEST | {"tools": [tool]}),
    ]
    with Server(make_gguf_file("dense")) as server:
        for path, request in requests:
            assert (
                server.send(path, request | {"max_tokens": 2}).headers[IGNORED_KEYWORDS_HEADER] == "format, uniqueItems"
            )
        assert IGNORED_KEYWORDS_HEADER not in server.send(CHAT, HELLO_REQUEST | {"json_schema": BOOLEAN_SCHEMA}).headers
        assert server.read_log().count("not enforced: format, uniqueItems") == len(requests)
        assert "postcode" not in server.read_log() and "private" not in server.read_log()


def test_schema_file_accepts_response_format_envelope(tmp_path):
    schema = {"properties": {"age": {"const": 7}}, "required": ["age"]}
    (path := tmp_path / "schema.json").write_text(json.dumps({"name": "person", "strict": True, "schema": schema}))
    with Server(make_gguf_file("dense"), "-j", path) as server:
        assert json.loads(get_content(server.chat(HELLO_REQUEST))) == {"age": 7}


def test_work_limit_fails_only_offending_request(text_server):
    ambiguous = {"anyOf": [{"items": {"$ref": "#"}, "minItems": 1, "maxItems": size} for size in range(1, 9)]}
    ambiguous["anyOf"].append({"type": "null"})
    request = {"prompt": "Hello", "n_predict": 20, "logit_bias": [["[", 100]]}
    response = text_server.send("/completion", request | {"json_schema": ambiguous})
    assert response.status == 400 and "too ambiguous" in response.text
    assert get_content(text_server.chat(HELLO_REQUEST, grammar='root ::= "x"')) == "x"
