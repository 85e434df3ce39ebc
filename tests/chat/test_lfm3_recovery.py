"""Tests LFM3 output with missing or misplaced tags, which the constraint accepts and the parser recovers."""

import random

import pytest

from support.output_parser import accepts_text, make_response_format, make_tool, parse_output, sample_outputs
from support.schemas import make_validator

PROPERTIES = {"text": {"type": "string"}, "tag": {"enum": ["shop"]}, "count": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
OPTIONS = {"template": "<function=", "tools": [make_tool("note", SCHEMA)], "after_reasoning": True}
FUNCTION = "<function=note>\n<parameter=text>\nmilk\n</parameter>\n</function>"
BLOCK = f"<tool_call>\n{FUNCTION}\n</tool_call>"
CALL = {"name": "note", "arguments": {"text": "milk"}}
LONG_TEXT = "milk " * 30


def format_block(parameters):
    return f"<tool_call>\n<function=note>\n{parameters}</function>\n</tool_call>"


def make_output(content="", calls=(), reasoning=""):
    return {"content": content, "reasoning": reasoning, "tool_calls": list(calls)}


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ("<parameter=text>\nmilk\n<parameter=tag>\nshop\n</parameter>\n", {"text": "milk", "tag": "shop"}),
        (
            "<parameter=tag>\nshop\n<parameter=count>\n2\n<parameter=text>\nx\n",
            {"tag": "shop", "count": 2, "text": "x"},
        ),
        (f"<parameter=text>\n{LONG_TEXT}\n\n<parameter=count>\n2\n", {"text": LONG_TEXT + "\n", "count": 2}),
        ("<parameter=text>\n<parameter=tag>\nshop\n", {"text": "", "tag": "shop"}),
        (f"<parameter=text>{LONG_TEXT}", {"text": LONG_TEXT}),
        *(
            (f"<parameter=text>\n{LONG_TEXT}{tail}\n</parameter>\n", {"text": LONG_TEXT + tail})
            for tail in ("\n<parameter=other>\nx", "\n<parameter=text>\nx", " <parameter=tag>\nx", "\n<parameter=tag>x")
        ),
        ("<parameter=text>\n</function>\nx </tool_call>\n</parameter>\n", {"text": "</function>\nx </tool_call>"}),
        *(
            (
                f'<parameter={key}>\n{{"count": 4, "text": "{LONG_TEXT}"}}\n</parameter>\n',
                {"count": 4, "text": LONG_TEXT},
            )
            for key in ("properties", "parameters", "arguments")
        ),
        ('<parameter=properties>\n{"count": 4}\n', {"count": 4}),
        ("<parameter=arguments>\n[1]\n</parameter>\n", {"arguments": "[1]"}),
        (
            "<parameter=arguments>\n{}\n</parameter>\n<parameter=count>\n1\n</parameter>\n",
            {"arguments": "{}", "count": 1},
        ),
    ],
)
def test_parser_recovers_missing_end_tags_and_argument_wrappers(parameters, arguments):
    text = format_block(parameters)
    expected = make_output("Done.", [{"name": "note", "arguments": arguments}, CALL])
    output = f"{text}\n<tool_call>\n{FUNCTION}\n</tool_call>Done."
    assert accepts_text(output, random.Random(0), check_masks=True, **OPTIONS)
    assert parse_output(output, **OPTIONS) == parse_output(output, streams_calls=True, **OPTIONS) == expected


@pytest.mark.parametrize(
    "parameters",
    [
        "<parameter=text>\nmilk\n<parameter=count>\nmany\n</parameter>\n",
        "<parameter=tag>\nsho\n",
        '<parameter=properties>\n{"count": "many"}\n</parameter>\n',
    ],
)
def test_constraint_rejects_invalid_recovered_arguments(parameters):
    assert not accepts_text(format_block(parameters), **OPTIONS)


def test_constraint_enforces_required_parameters_with_recovery():
    options = OPTIONS | {"tools": [make_tool("note", SCHEMA | {"required": ["text", "count"]})]}
    assert accepts_text(format_block('<parameter=properties>\n{"text": "", "count": 1}\n</parameter>\n'), **options)
    for tool_choice in ("auto", "required"):
        assert accepts_text(
            format_block("<parameter=count>\n1\n</parameter>\n<parameter=text>\nx\n"),
            tool_choice=tool_choice,
            **options,
        )
        assert not accepts_text(format_block("<parameter=text>\nx\n"), tool_choice=tool_choice, **options)


def test_parser_does_not_unwrap_declared_parameter():
    options = OPTIONS | {"tools": [make_tool("note", {"properties": {"properties": {"type": "object"}}})]}
    [call] = parse_output(format_block('<parameter=properties>\n{"a": 1}\n</parameter>\n'), **options)["tool_calls"]
    assert call["arguments"] == {"properties": {"a": 1}}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_sampled_calls_with_missing_tags_are_valid(tool_choice):
    words = [f"\n<parameter={key}>\n" for key in [*PROPERTIES, "properties"]]
    words += ["<tool_call>", "\n<function=note>", "\n</function>", "\n</tool_call>", "</tool_call>", "\n</parameter>"]
    samples = sample_outputs(
        0, 150, words, tool_choice=tool_choice, response_format=make_response_format({"const": 0}), **OPTIONS
    )
    calls = [call for _, output in samples for call in output["tool_calls"] if call["name"] == "note"]
    assert len(calls) >= 10 and {output["content"] for _, output in samples} <= {"", "0"}
    for call in calls:
        make_validator(SCHEMA).validate(call["arguments"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Saving.\n\n{FUNCTION}\n</tool_call>", make_output("Saving.", [CALL])),
        (f"{FUNCTION}\nDone.", make_output("Done.", [CALL])),
        (f"{FUNCTION}\n{FUNCTION}", make_output(calls=[CALL, CALL])),
        (f"<tool_call>\n{FUNCTION}\n</tool_call>\n{FUNCTION}\n</tool_call>", make_output(calls=[CALL, CALL])),
        ("<function=note>\n<parameter=text>\nmilk\n</function>\n</tool_call>", make_output(calls=[CALL])),
        *(
            (text, make_output(text))
            for text in (f"Use {FUNCTION}", f"```\n{FUNCTION}\n```", FUNCTION.replace("note", "other"), FUNCTION[:-1])
        ),
    ],
)
def test_parser_recovers_call_without_start_marker(text, expected):
    assert accepts_text(text, **OPTIONS)
    assert parse_output(text, **OPTIONS) == expected


@pytest.mark.parametrize("end_tag", ["</parameter>\n", ""])
@pytest.mark.parametrize(("key", "value"), [("text", "milk"), ("text", LONG_TEXT), ("tag", "shop"), ("count", 2)])
def test_next_block_or_end_of_turn_closes_complete_function(key, value, end_tag):
    unclosed = f"<tool_call>\n<function=note>\n<parameter={key}>\n{value}\n{end_tag}</function>"
    call = {"name": "note", "arguments": {key: value}}
    for text, calls in ((unclosed, [call]), (f"{unclosed}\n{BLOCK}", [call, CALL]), (unclosed * 2, [call, call])):
        assert accepts_text(text, random.Random(0), check_masks=True, **OPTIONS)
        assert (
            parse_output(text, **OPTIONS) == parse_output(text, streams_calls=True, **OPTIONS) == make_output("", calls)
        )
        reasoning_options = OPTIONS | {"after_reasoning": False, "in_reasoning": True}
        assert parse_output(text, **reasoning_options) == make_output("", calls)
    assert not accepts_text(f"{unclosed}\n{BLOCK}", parallel_tool_calls=False, **OPTIONS)


def test_constraint_rejects_invalid_call_without_end_delimiter():
    options = OPTIONS | {"tools": [make_tool("note", SCHEMA | {"required": ["count"]})]}
    unclosed = "<tool_call>\n<function=note>\n<parameter=text>\nmilk\n</function>\n"
    assert not accepts_text(unclosed, **options)
    assert not accepts_text(unclosed + format_block("<parameter=count>\n1\n</parameter>\n"), **options)


def test_parser_recovers_call_at_end_of_closed_reasoning():
    block = f"<tool_call>\n{FUNCTION}\n</tool_call>"
    options = OPTIONS | {"after_reasoning": False, "in_reasoning": True}
    assert parse_output(f"Hm.{block}</think>\n", **options) == make_output("", [CALL], "Hm.")
    assert parse_output(f"{block}</think>\nNo.", **options) == make_output("No.", reasoning=block)
    assert parse_output(f"{block}</think>", turn_ends=False, **options) == make_output(reasoning=block)


@pytest.mark.parametrize(
    ("text", "non_streaming", "streaming"),
    [
        ("Draft.</think>\n\nFinal.", make_output("Final.", reasoning="Draft."), make_output("Draft.\n\nFinal.")),
        ("It is 4.</think>", make_output("It is 4."), make_output("It is 4.")),
        ("It is 4.</think>\n</think> \n<|im_end|>", make_output("It is 4."), make_output("It is 4.")),
        ("a</think>b</think>", make_output("b", reasoning="a"), make_output("ab")),
        (f"{FUNCTION}</think>", make_output(calls=[CALL]), make_output(calls=[CALL])),
        (f"{BLOCK}Saved.</think>", make_output("Saved.", [CALL]), make_output("Saved.", [CALL])),
        (f"{BLOCK}</think>Saved.", make_output("Saved.", reasoning=BLOCK), make_output("Saved.", [CALL])),
        (f"{BLOCK}</think>{BLOCK}", make_output("", [CALL], BLOCK), make_output(calls=[CALL, CALL])),
        ("</think>Final.", make_output("Final."), make_output("Final.")),
        ("a</think>b</think>c", make_output("c", reasoning="ab"), make_output("abc")),
        ("`</think>`</think>c", make_output("c", reasoning="`</think>`"), make_output("`</think>`c")),
        (f"<tool_call>{FUNCTION}</tool_call></think>", make_output(calls=[CALL]), make_output(calls=[CALL])),
    ],
)
def test_parser_handles_unmatched_think_end_tag(text, non_streaming, streaming):
    options = OPTIONS | {"every_split": False, "has_stray_think_end": True}
    assert parse_output(text, **options) == non_streaming
    assert parse_output(text, part="bytewise", **options) == streaming


def test_parser_keeps_quoted_think_end_tag_as_text():
    for text in ("Use `</think>`.", "```\n</think>\n```"):
        assert parse_output(text, **OPTIONS) == make_output(text)
    assert parse_output('"</think>"', json_schema={"type": "string"}, **OPTIONS) == make_output('"</think>"')
    [call] = parse_output(format_block("<parameter=text>\n</think>\n</parameter>\n"), **OPTIONS)["tool_calls"]
    assert call["arguments"] == {"text": "</think>"}
