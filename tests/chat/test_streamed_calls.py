"""Tests incremental streaming of long tool calls. The driver also checks invariance to chunking."""

import json
import random

import pytest

from support.output_parser import (
    TOOL_CALL_END,
    TOOL_CALL_START,
    format_pythonic_calls,
    make_random_text,
    make_random_value,
    make_tool,
    parse_output,
)

PARAMETERS = {"text": {"type": "string"}, "items": {"type": "array"}, "any": {}}
OPTIONS = {"tools": [make_tool("f", {"properties": PARAMETERS})], "streams_calls": True}
LONG_TEXT = "0123456789 " * 12


def format_pythonic_call(arguments, rng):
    return TOOL_CALL_START + format_pythonic_calls([{"name": "f", "arguments": arguments}], rng) + TOOL_CALL_END


def format_json_call(arguments, rng):
    return (
        TOOL_CALL_START
        + json.dumps([{"name": "f", "arguments": arguments}], ensure_ascii=rng.random() < 0.5)
        + TOOL_CALL_END
    )


def format_xml_call(arguments, rng):
    values = {key: value if key == "text" else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def make_options(format_call):
    return OPTIONS | {"template": "<function=" if format_call is format_xml_call else ""}


@pytest.mark.parametrize("format_call", [format_pythonic_call, format_json_call, format_xml_call])
def test_streamed_arguments_grow_monotonically_with_output_length(format_call):
    rng = random.Random(3)
    for _ in range(12):
        words = [make_random_text(rng) + rng.choice(["", "</parameter>x", "\n</para"]) for _ in range(20)]
        arguments = {
            "text": "".join(words),
            "items": [make_random_value(rng), LONG_TEXT],
            "any": [make_random_value(rng)],
        }
        text = format_call(arguments, rng).encode()
        [complete_call] = parse_output(text, every_split=False, **make_options(format_call))["tool_calls"]
        assert complete_call == {"name": "f", "arguments": arguments}
        streamed_arguments = ""
        for size in range(130, len(text) - 40, 7):
            output = parse_output(text[:size], every_split=False, turn_ends=False, **make_options(format_call))
            [call] = output["tool_calls"]
            assert not output["content"]
            if "unfinished" in call:
                assert call["unfinished"].startswith(streamed_arguments)
                streamed_arguments = call["unfinished"]
        assert streamed_arguments


@pytest.mark.parametrize("format_call", [format_pythonic_call, format_json_call, format_xml_call])
@pytest.mark.parametrize(
    "arguments", [{"text": LONG_TEXT * 2}, {"items": [LONG_TEXT, LONG_TEXT]}], ids=["text", "items"]
)
def test_parser_buffers_only_short_suffix_of_arguments(format_call, arguments):
    text = format_call(arguments, random.Random(0))
    [call] = parse_output(text[: text.rindex("89")], part="streamed", **make_options(format_call))["tool_calls"]
    assert call["unfinished"].count("01234567") == 24


def test_truncated_short_call_is_content():
    text = '[f(text="' + "a" * 92
    assert parse_output(TOOL_CALL_START + text, **OPTIONS) == {"content": text, "reasoning": "", "tool_calls": []}
    assert parse_output(TOOL_CALL_START + text + "a", **OPTIONS)["tool_calls"] == [
        {"name": "f", "unfinished": '{"text":"' + "a" * 93}
    ]


def test_streaming_keeps_call_order_and_drops_truncated_short_call():
    output = parse_output(f'{TOOL_CALL_START}[f(any=1), f(text="{LONG_TEXT}"), f(any=2), f(te', **OPTIONS)
    assert [call["arguments"] for call in output["tool_calls"]] == [{"any": 1}, {"text": LONG_TEXT}, {"any": 2}]
    assert not output["content"]


def test_call_is_streamed_only_when_constrained_by_grammar():
    text = f'[f(text="{LONG_TEXT}'
    assert not parse_output(TOOL_CALL_START + text, tool_grammar=False, **OPTIONS)["tool_calls"]
    assert not parse_output(text, **OPTIONS)["tool_calls"]
    assert not parse_output("<think>" + TOOL_CALL_START + text, **OPTIONS)["tool_calls"]
    assert len(parse_output(f"[f()]\n{TOOL_CALL_START}{text}", parallel_tool_calls=False, **OPTIONS)["tool_calls"]) == 1
