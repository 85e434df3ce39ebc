"""Tests misplaced tool calls, and tool names that are not Python identifiers."""

import random

import pytest

from support import output_parser
from support.output_parser import TOOL_CALL_END, TOOL_CALL_START, make_response_format, make_tool, parse_output
from support.schemas import make_closed_object, make_validator

TOOLS = [make_tool("f", {"type": "object"})]
F_CALL = {"name": "f", "arguments": {"a": 1}}
CALL_LIST = "[f(a=1)]"
BLOCK = TOOL_CALL_START + CALL_LIST + TOOL_CALL_END
XML_CALL = "<tool_call>\n<function=f>\n<parameter=a>\n</tool_call>\n</parameter>\n</function>\n</tool_call>"
JSON_CALL = '{"name": "f", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("suffix", "remaining_reasoning", "call_count"),
    [
        (BLOCK, "", 1),
        (f"{BLOCK}\n{BLOCK}\n", "", 2),
        (TOOL_CALL_START + CALL_LIST, "", 1),
        (f"{BLOCK} or {BLOCK}", f"{CALL_LIST} or", 1),
        (f"{TOOL_CALL_START}[f(a='{BLOCK}", "[f(a='", 1),
        (f"{BLOCK} No.", f"{CALL_LIST} No.", 0),
        (f"{BLOCK}{TOOL_CALL_START}[f(", f"{CALL_LIST}[f(", 0),
        (f"{BLOCK}</think>", "", 1),
        (f"{BLOCK}\n</think>\n\n", "", 1),
        (f"{BLOCK} No.</think>", f"{CALL_LIST} No.", 0),
        (f"\n{CALL_LIST}", f"\n{CALL_LIST}", 0),
    ],
)
def test_blocks_at_end_of_reasoning_are_tool_calls(suffix, remaining_reasoning, call_count):
    expected = {"content": "", "reasoning": "Hm." + remaining_reasoning, "tool_calls": [F_CALL] * call_count}
    assert parse_output("<think>Hm." + suffix, tools=TOOLS) == expected


def test_block_stays_reasoning_when_output_is_truncated_or_tools_are_disabled():
    expected = {"content": "", "reasoning": CALL_LIST, "tool_calls": []}
    assert parse_output(BLOCK, tools=TOOLS, in_reasoning=True, turn_ends=False) == expected
    assert parse_output(BLOCK, tools=TOOLS, in_reasoning=True, tool_choice="none") == expected


def test_xml_block_at_end_of_reasoning_is_tool_call():
    options = {"tools": TOOLS, "in_reasoning": True, "template": "<function="}
    call = {"name": "f", "arguments": {"a": "</tool_call>"}}
    assert parse_output("Hm." + XML_CALL, **options) == {"content": "", "reasoning": "Hm.", "tool_calls": [call]}
    assert parse_output(XML_CALL + "?", **options) == {"content": "", "reasoning": XML_CALL + "?", "tool_calls": []}


@pytest.mark.parametrize(
    "text",
    [
        JSON_CALL,
        f"\n {JSON_CALL}\n",
        f"<tool_call>\n{JSON_CALL}\n</tool_call>",
        f"<tool_call>{JSON_CALL}",
        f"<think></think>\n{JSON_CALL}",
    ],
)
def test_single_json_call_in_content_is_tool_call(text):
    assert parse_output(text, tools=TOOLS) == {"content": "", "reasoning": "", "tool_calls": [F_CALL]}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        *(
            (text, {})
            for text in (
                f"So {JSON_CALL}",
                f"{JSON_CALL} it is",
                f"{JSON_CALL}\n{JSON_CALL}",
                f"[{JSON_CALL}]",
                JSON_CALL[:-1],
            )
        ),
        *(
            (text, {})
            for text in (f"```\n{JSON_CALL}\n```", f"{JSON_CALL}</tool_call>", f"<tool_call>{JSON_CALL}</tool")
        ),
        *((text, {}) for text in (JSON_CALL.replace('"f"', '"g"'), '{"name": "f"}', JSON_CALL[:-1] + ', "age": 3}')),
        (JSON_CALL, {"response_format": make_response_format({"type": "object"})}),
        (JSON_CALL, {"tool_choice": "none"}),
        (JSON_CALL, {"continues_prefill": True}),
        (JSON_CALL, {"template": "<function="}),
    ],
)
def test_other_json_is_content(text, options):
    assert parse_output(text, tools=TOOLS, **options) == {"content": text, "reasoning": "", "tool_calls": []}


def test_non_call_json_is_streamed_without_buffering():
    for prefix in ('{"sky": "cl', '{"name": "Ann", "argu'):
        assert parse_output(prefix, tools=TOOLS, part="streamed")["content"] == prefix


NON_IDENTIFIER_NAMES = ["notes:find", "Add Row", "Add", "Add Row 2", "/a#b", "f(x)", "f", "a=b", "it's, [ok]"]


@pytest.mark.parametrize("name", NON_IDENTIFIER_NAMES)
def test_declared_non_identifier_names_match_verbatim(name):
    tools = [
        make_tool(tool_name, make_closed_object(**{key: {"type": "integer"} for key in (tool_name, "a")}), strict=True)
        for tool_name in NON_IDENTIFIER_NAMES
    ]
    expected = [{"name": name, "arguments": {name: 1, "a": 2}}]
    for text in (f"[{name}({name}=1, a=2)]", f"[ {name} (a = 2, {name} = 1)]"):
        assert parse_output(TOOL_CALL_START + text + TOOL_CALL_END, tools=tools)["tool_calls"] == expected
        assert parse_output(text, tools=tools)["tool_calls"] == expected
        for tool_choice in ("auto", "required"):
            assert output_parser.accepts_text(
                TOOL_CALL_START + text + TOOL_CALL_END,
                random.Random(0),
                tools=tools,
                tool_choice=tool_choice,
                check_masks=True,
            )


def test_undeclared_name_with_space_is_content():
    for text in ("[notes lose(a=1)]", "[notes:find er(a=1)]", "[notes:find(a b=1)]"):
        assert (
            parse_output(TOOL_CALL_START + text + TOOL_CALL_END, tools=[make_tool("notes:find", {"type": "object"})])[
                "content"
            ]
            == text
        )


def test_sampled_calls_with_non_identifier_names_are_valid():
    schema = make_closed_object(**{name: {"type": "boolean"} for name in NON_IDENTIFIER_NAMES[:6]})
    samples = output_parser.sample_outputs(
        1, 30, ["True"], tools=[make_tool(name, schema) for name in NON_IDENTIFIER_NAMES[1:]], tool_choice="required"
    )
    assert len(samples) >= 10
    for text, output in samples:
        assert output["tool_calls"] and not output["content"], text
        for call in output["tool_calls"]:
            assert call["name"] in NON_IDENTIFIER_NAMES
            make_validator(schema).validate(call["arguments"])
