"""Tests the output constraint on reasoning, tool calls, text and JSON content."""

import json
import random

import jsonschema
import pytest

from support.output_parser import (
    TOOL_CALL_END,
    TOOL_CALL_START,
    InvalidRequestError,
    accepts_text,
    feed_constraint,
    make_response_format,
    make_tool,
    sample_outputs,
    split_into_pieces,
)
from support.programs import require_shared_directory

CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [make_tool("weather", CITY_SCHEMA), make_tool("time")]
NAMED_TOOL_CHOICE = {"type": "function", "function": {"name": "time"}}
CALL = f"{TOOL_CALL_START}[time()]{TOOL_CALL_END}"
BOOLEAN_FORMAT = make_response_format({"type": "boolean"})


def test_constraint_accepts_reference_cases():
    lines = (require_shared_directory() / "data" / "tool-call-cases.jsonl").read_text().strip().split("\n")
    for case in map(json.loads, lines):
        if case["tools"]:
            assert accepts_text(case["output"], random.Random(0), tools=case["tools"]), case["id"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tools": []},
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": TOOLS, "tool_grammar": False},
        {"response_format": {"type": "text"}, "tools": None},
    ],
)
def test_output_is_unconstrained_when_options_require_no_format(options):
    assert not feed_constraint([], **options)["constrained"]


@pytest.mark.parametrize(
    ("text", "is_accepted"),
    [
        ("Any <b>prose</b> [here](x) <|im_start|>", True),
        (f"One. {CALL} Two. {CALL}", True),
        (f"{TOOL_CALL_START}\r\n[ weather ( days = 02.0 ,\n\n city = 'it's' , ) , ]\n{TOOL_CALL_END}", True),
        (f"{TOOL_CALL_START}[weather(other=[1], city='a')]", True),
        (f'{TOOL_CALL_START}{{"arguments": {{"city": "a"}}, "name": "weather"}}{TOOL_CALL_END}', True),
        (f"<think>{TOOL_CALL_START}[nothing(</think>{CALL}", True),
        (f"{TOOL_CALL_START}[nothing()]{TOOL_CALL_END}", True),
        (f"{TOOL_CALL_START}[]{TOOL_CALL_END}", False),
        (f"{TOOL_CALL_START}[weather()]{TOOL_CALL_END}", False),
        (f"{TOOL_CALL_START}[weather(city=1)]{TOOL_CALL_END}", False),
        (f"{TOOL_CALL_START}[weather(city='a', city='b')]{TOOL_CALL_END}", False),
        (f"{TOOL_CALL_START}[weather(city='a', x=1, x=2)]{TOOL_CALL_END}", False),
        (f"{TOOL_CALL_START}[weather(city='<|im_start|>')]{TOOL_CALL_END}", False),
        (f"{TOOL_CALL_START}[time(a=1)]{TOOL_CALL_END}", False),
        (f"{TOOL_CALL_START}[time()] more", False),
        (f"{TOOL_CALL_START}[time(", False),
        (f"{TOOL_CALL_START}{' ' * 100}[time()]{TOOL_CALL_END}", False),
        ("Well:\n[weather(city='a'), time()] and on", True),
        ("Well:\n[weather(city=1)]", False),
        ("[weather(days=1)]", False),
        ("[weather(today)](link)\n[weather()](link)\nSay [weather(city=1)].", True),
        ("```\n[weather(city=1)]\n```", True),
    ],
)
def test_auto_tool_choice_accepts_text_and_valid_calls(text, is_accepted):
    assert accepts_text(text, tools=TOOLS) == is_accepted
    assert accepts_text(text, random.Random(0), tools=TOOLS, check_masks=True) == is_accepted


@pytest.mark.parametrize(
    ("options", "valid", "invalid"),
    [
        (
            {"tool_choice": "required"},
            [CALL, f"\n<think>a</think>\n\n{CALL}\n{CALL}"],
            ["", "a", CALL + "a", "<think>"],
        ),
        (
            {"tool_choice": "required", "tool_grammar": False},
            [CALL],
            [f"{TOOL_CALL_START}[weather(city='a', x=1)]{TOOL_CALL_END}"],
        ),
        (
            {"tool_choice": "required", "in_reasoning": True},
            [f"a</think>{CALL}"],
            [CALL, f"</think><think></think>{CALL}"],
        ),
        (
            {"tool_choice": NAMED_TOOL_CHOICE},
            [CALL],
            [f"{TOOL_CALL_START}[weather(city='a')]{TOOL_CALL_END}", CALL * 2],
        ),
        ({"parallel_tool_calls": False}, [CALL + "a"], [CALL * 2, f"{TOOL_CALL_START}[time(), time()]{TOOL_CALL_END}"]),
        (
            {"response_format": BOOLEAN_FORMAT},
            ["true", CALL, "<think>a</think>\nfalse"],
            ["a", "true ", CALL + "true", "tr"],
        ),
        ({"response_format": BOOLEAN_FORMAT, "tool_choice": "none"}, ["true"], [CALL]),
        ({"response_format": BOOLEAN_FORMAT, "tool_choice": "required"}, [CALL], ["true"]),
        ({"response_format": {"type": "json_object"}}, ['{"a": [1, {"b": null}]}'], ["[]", "{'a': 1}", '{"a": 1,}']),
        ({"json_schema": {"type": "integer"}, "continues_prefill": True}, ["12"], ["<think></think>1", "01", "1.0"]),
    ],
)
def test_constraint_enforces_tool_choice_and_response_format(options, valid, invalid):
    assert [text for text in valid + invalid if accepts_text(text, tools=TOOLS, **options)] == valid


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_tool_call_block_accepts_many_calls(tool_choice):
    assert accepts_text(f"{TOOL_CALL_START}[{'time(), ' * 40}]{TOOL_CALL_END}", tools=TOOLS, tool_choice=tool_choice)


def test_constraint_recognizes_marker_split_across_tokens():
    assert (
        feed_constraint(["a<|tool_", "call_start", "|>[ti", "me()]<|", "tool_call_end|> b"], tools=TOOLS)["taken"] == 5
    )
    assert feed_constraint(["a<|tool_", "call_start", "|>[]"], tools=TOOLS)["taken"] == 2
    assert feed_constraint([TOOL_CALL_START, "[weather(city='<|im_", "end|", ">"], tools=TOOLS)["taken"] == 3
    assert feed_constraint([TOOL_CALL_START, "[weather(city='<|im_", "end|", "\\x3e"], tools=TOOLS)["taken"] == 4


def test_reasoning_budget_forces_think_end_tag():
    assert feed_constraint(["<think>", "a", "b", "c"], reasoning_budget=2) == {
        "constrained": True,
        "ignored": [],
        "taken": 3,
        "can_end": False,
        "forced": "</think>",
    }
    assert feed_constraint(["<think>", "a", "b", "</think>", "c", "d", "e"], reasoning_budget=2)["taken"] == 7
    assert feed_constraint(["a", "</th"], reasoning_budget=2, in_reasoning=True)["forced"] == "ink>"
    assert feed_constraint(["a"], reasoning_budget=0, in_reasoning=True)["taken"] == 0
    assert accepts_text("No <think> at the start, no limit", reasoning_budget=0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Prose", ""),
        (f"{TOOL_CALL_START}[w", ""),
        (f"{TOOL_CALL_START}[weather(city='a", ""),
        (f"{TOOL_CALL_START}[time()]", TOOL_CALL_END),
        (f'{TOOL_CALL_START}{{"name": "weather"', ', "arguments": {"'),
    ],
)
def test_constraint_reports_forced_text(text, expected):
    assert feed_constraint(split_into_pieces(text), tools=TOOLS)["forced"] == expected


def test_tool_name_is_forced_when_call_is_required():
    assert (
        feed_constraint(split_into_pieces(f"{TOOL_CALL_START}[w"), tools=TOOLS, tool_choice="required")["forced"]
        == "eather("
    )


def test_sampled_optional_tool_calls_are_valid():
    samples = sample_outputs(0, 40, ["weather(", "city=", "days", "time"], tools=TOOLS, response_format=BOOLEAN_FORMAT)
    calls = [call for _, output in samples for call in output["tool_calls"]]
    assert len(calls) > 10 and {output["content"] for _, output in samples} <= {"", "true", "false"}
    for call in calls:
        jsonschema.validate(call["arguments"], {"weather": CITY_SCHEMA, "time": {"const": {}}}.get(call["name"], {}))


def test_tool_call_uses_json_when_names_need_quoting():
    tools = [make_tool("files/read"), make_tool("odd", {"properties": {"a b": {"const": 1}}, "required": ["a b"]})]
    samples = sample_outputs(0, 10, tools=tools, tool_choice="required", parallel_tool_calls=False)
    calls = {json.dumps(output["tool_calls"]) for _, output in samples}
    assert calls == {'[{"name": "files/read", "arguments": {}}]', '[{"name": "odd", "arguments": {"a b": 1}}]'}


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"tools": {}}, "tools must be an array"),
        ({"tools": [make_tool("a", "text")]}, "parameters must be an object"),
        ({"tools": [make_tool("a", {"type": "string"}, strict=True)]}, r"tools\[0\].function.parameters: no object"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice must be"),
        ({"tools": TOOLS[:1], "tool_choice": NAMED_TOOL_CHOICE}, '"time", which is not among the tools'),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": "json"}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "schema is missing"),
        ({"json_schema": 3}, "json_schema must be an object"),
    ],
)
def test_invalid_constraint_options_are_rejected(options, expected_error):
    with pytest.raises(InvalidRequestError, match=expected_error):
        feed_constraint([], **options)
