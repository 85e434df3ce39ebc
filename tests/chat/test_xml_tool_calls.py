"""Tests the parser and the constraint for LFM3 tool calls, which are XML-style tags around raw text."""

import json
import random

import pytest

from support import output_parser
from support.output_parser import InvalidRequestError, make_random_value, make_response_format, make_tool
from support.programs import require_shared_directory
from support.schemas import SCHEMAS, extract_schema_keys, make_closed_object, make_validator

LFM3_OPTIONS = {"template": "<function="}
TAGS = [
    "<tool_call>",
    "</tool_call>",
    "\n",
    "<function=",
    "</function>",
    "<parameter=",
    ">",
    "\n</",
    "\n</parameter>\n<",
]


def parse_lfm3_output(text, *tools, **options):
    return output_parser.parse_output(text, tools=list(tools), **LFM3_OPTIONS, **options)


def is_accepted_by_lfm3(text, *tools, **options):
    return output_parser.accepts_text(
        text, random.Random(0), tools=list(tools), check_masks=True, **LFM3_OPTIONS, **options
    )


def format_block(values, name="f", separator="\n"):
    """Formats a tool call block. `values` maps parameter names to serialized text."""
    parameters = "".join(
        f"<parameter={key}>{separator}{text}{separator}</parameter>{separator}" for key, text in values.items()
    )
    return f"<tool_call>{separator}<function={name}>{separator}{parameters}</function>{separator}</tool_call>"


def format_call(arguments, **block_options):
    """Formats a tool call like the chat template: strings verbatim, other `arguments` as JSON."""
    return format_block(
        {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}, **block_options
    )


def parse_argument(text, schema):
    [call] = parse_lfm3_output(format_block({"a": text}), make_tool("f", make_closed_object(a=schema)))["tool_calls"]
    return call["arguments"]["a"]


def test_parser_matches_reference_cases():
    lines = (require_shared_directory() / "data" / "lfm3" / "tool-call-cases.jsonl").read_text().strip().split("\n")
    for case in map(json.loads, lines):
        assert parse_lfm3_output(case["output"], *case["tools"]) == case["expect"], case["id"]


def test_formatted_calls_are_accepted_and_round_trip():
    rng = random.Random(1)
    for index in range(200):
        arguments = {key: make_random_value(rng) for key in rng.sample(["a", "b c", "città"], rng.randrange(4))}
        tool_definition = make_tool(
            "f", {"properties": {k: {"type": "string"} if isinstance(v, str) else {} for k, v in arguments.items()}}
        )
        text = format_call(arguments)
        assert parse_lfm3_output(text, tool_definition, every_split=index < 10)["tool_calls"] == [
            {"name": "f", "arguments": arguments}
        ], text
        assert output_parser.accepts_text(
            text, rng, tools=[tool_definition], tool_choice=rng.choice(["auto", "required"]), **LFM3_OPTIONS
        ), text


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"', '"a"'),
        ({}, '"a"', '"a"'),
        ({}, " None\r", None),
        ({}, "NaN", "NaN"),
        ({}, "1e999", "1e999"),
        ({}, "007", "007"),
        ({}, "[1] x", "[1] x"),
        ({}, "[1]\0x", "[1]\0x"),
        ({}, '["\\ud800"]', '["\\ud800"]'),
        ({}, "[True]", "[True]"),
        ({"type": "integer"}, "9" * 400, int("9" * 400)),
        ({"type": "integer"}, "2.0", 2.0),
        ({"type": "integer"}, "2.5", "2.5"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "integer", "maximum": 5}, "7", 7),
        ({"type": "boolean"}, "1", "1"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "{}", "{}"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"oneOf": [{"type": "array"}, {"const": True}]}]}, "False", False),
    ],
)
def test_schema_determines_argument_type(schema, text, expected):
    assert repr(parse_argument(text, schema)) == repr(expected)


def test_undeclared_parameter_is_string_unless_schema_excludes_strings():
    for additional_properties, expected in (
        ({}, "1"),
        ({"type": ["string", "integer"]}, "1"),
        ({"type": "integer"}, 1),
    ):
        [call] = parse_lfm3_output(
            format_block({"x": "1"}), make_tool("f", {"additionalProperties": additional_properties})
        )["tool_calls"]
        assert call["arguments"] == {"x": expected}


def test_duplicate_parameter_keeps_last_value():
    text = format_block({"a": "1", "b": "2", "c": "3"}).replace("=c>", "=a>")
    assert list(parse_lfm3_output(text, make_tool("f"))["tool_calls"][0]["arguments"].items()) == [
        ("a", "3"),
        ("b", "2"),
    ]


@pytest.mark.parametrize(
    "block_body",
    [
        "<function=f>junk</function>",
        "<function=></function>",
        "<function=f><parameter=a\n1</parameter></function>",
        "<function=f><parameter=a>1",
        "<function=f></function><function=f></function>",
        '{"name": "f", "arguments": {}}',
    ],
)
def test_malformed_block_is_content(block_body):
    expected = {"content": f"So {block_body}", "reasoning": "", "tool_calls": []}
    assert parse_lfm3_output(f"So <tool_call>{block_body}</tool_call>\n", make_tool("f")) == expected


def test_markers_without_tool_call_are_text():
    assert parse_lfm3_output("a </tool_call> b", make_tool("f"))["content"] == "a </tool_call> b"
    assert (
        parse_lfm3_output("a <tool_call></think>b", make_tool("f"), in_reasoning=True)["reasoning"] == "a <tool_call>"
    )
    assert (
        parse_lfm3_output(format_block({}), make_tool("f"), tool_choice="none")["content"]
        == "<function=f>\n</function>"
    )


def test_call_is_streamed_when_block_ends():
    text = format_block({}) + "\n\n" + format_block({"a": "1"})[:-1]
    assert parse_lfm3_output(text, make_tool("f"), part="streamed") == {
        "content": "",
        "reasoning": "",
        "tool_calls": [{"name": "f", "arguments": {}}],
    }


UNION_SCHEMA = {
    "anyOf": [
        make_closed_object(kind={"const": "text"}, value={"type": "string", "pattern": r"^\d+x?$"}),
        make_closed_object(kind={"const": "count"}, value={"type": "integer", "minimum": 1000}),
        {"required": ["other"], "properties": {"other": {"const": 1}}, "additionalProperties": {"type": "boolean"}},
    ],
    "maxProperties": 2,
}


@pytest.mark.parametrize(
    "schema", [*(schema for schema, _ in SCHEMAS.values()), UNION_SCHEMA], ids=[*SCHEMAS, "unions"]
)
def test_sampled_calls_satisfy_schema(schema):
    options = {"tools": [make_tool("f", schema, strict=True)], "tool_choice": "required", "parallel_tool_calls": False}
    samples = output_parser.sample_outputs(
        1, 30, [*extract_schema_keys(schema), *TAGS], after_reasoning=True, **options, **LFM3_OPTIONS
    )
    assert len(samples) >= 10
    for text, output in samples:
        assert len(output["tool_calls"]) == 1 and not output["content"], text
        make_validator(schema).validate(output["tool_calls"][0]["arguments"])


@pytest.mark.parametrize("name", SCHEMAS)
def test_constraint_accepts_valid_calls(name):
    schema, value = SCHEMAS[name]
    assert is_accepted_by_lfm3(format_call(value), make_tool("f", schema, strict=True), tool_choice="required")
    for separator in ("", "\n"):
        assert is_accepted_by_lfm3(
            "So. " + format_call(value, separator=separator) + "\n\n" + format_call(value), make_tool("f", schema)
        )
    assert not is_accepted_by_lfm3(format_call(value, separator=""), make_tool("f", schema), tool_choice="required")


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string"}, ["", "\n", "<tool_call></tool_call>", "<p></parameter>\n<parameter>"], ["<|im_end|>"]),
        ({"type": "string", "maxLength": 2}, ["é\n", "\n\n"], ["abc", "ab\n"]),
        ({"enum": ['a"b\\']}, ['a"b\\'], ['"a\\"b\\\\"']),
        ({"type": ["string", "null"]}, ["null", "None", "null and void", "nul"], []),
        ({"type": ["string", "integer"], "maximum": 5}, ["5", "7 days", "07"], ["7", " 7"]),
        ({"type": "boolean"}, ["true", "False", " true "], ["yes", '"true"']),
        ({"type": "array"}, ['["</parameter>"]'], ['["</parameter> </function>"]', '[{"</parameter><parameter=": 1}]']),
    ],
)
def test_constraint_validates_edge_case_values(schema, valid, invalid):
    tool_definition = make_tool("f", make_closed_object(a=schema), strict=True)
    assert [
        text for text in valid + invalid if is_accepted_by_lfm3(format_block({"a": text}), tool_definition)
    ] == valid
    for text in valid:
        make_validator(schema).validate(parse_argument(text, schema))


def test_constraint_rejects_end_tag_when_required_parameter_is_missing():
    """The rejected end tag must not be accepted as part of the last value either."""
    prefix = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<"
    options = {
        "tools": [make_tool("f", make_closed_object(a={"type": "string"}, b={"type": "integer"}))],
        **LFM3_OPTIONS,
    }
    assert output_parser.feed_constraint(output_parser.split_into_pieces(prefix + "/"), **options)["taken"] == len(
        output_parser.split_into_pieces(prefix)
    )
    assert (
        output_parser.feed_constraint(output_parser.split_into_pieces(prefix), **options)["forced"] == "parameter=b>\n"
    )


def test_constraint_reports_forced_text():
    options = {
        "tools": [make_tool("f", make_closed_object(a={"const": "on"}))],
        "tool_choice": "required",
        **LFM3_OPTIONS,
    }
    forced_text = output_parser.feed_constraint(["<tool_call>"], **options)["forced"]
    assert len(forced_text) > 40 and format_block({"a": "on"}).startswith("<tool_call>" + forced_text)


def test_names_with_tag_delimiters_are_rejected():
    with pytest.raises(InvalidRequestError, match='cannot call the tool "a>b"'):
        is_accepted_by_lfm3("", make_tool("a>b"))
    with pytest.raises(
        InvalidRequestError, match=r"tools\[0\].function.parameters: this model cannot write a parameter"
    ):
        is_accepted_by_lfm3("", make_tool("f", make_closed_object(**{"a>b": {}}), strict=True))
    assert is_accepted_by_lfm3(format_block({"c": "1"}), make_tool("f", make_closed_object(**{"a>b": {}})))


def test_constraint_rejects_reasoning_when_prompt_closed_it():
    options = {"response_format": make_response_format({"const": 1})}
    assert is_accepted_by_lfm3("<think>a</think>1", **options)
    assert not is_accepted_by_lfm3("<think>a</think>1", after_reasoning=True, **options)
    assert not is_accepted_by_lfm3('"<tool_call>"', response_format=make_response_format({"type": "string"}))
