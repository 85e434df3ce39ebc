"""Tests the output parser. The driver also checks that the result is invariant to how the text is chunked."""

import ast
import json
import random

import pytest

from support.output_parser import (
    END_OF_TURN,
    TOOL_CALL_END,
    TOOL_CALL_START,
    format_pythonic_calls,
    make_random_value,
    make_tool,
    parse_output,
)
from support.programs import require_shared_directory

TOOLS = [make_tool("f"), make_tool("g.h")]
F_CALL = {"name": "f", "arguments": {}}
REASONING_FORMAT_NONE, REASONING_FORMAT_LEGACY = 0, 2  # values of the C++ enum ReasoningFormat


def expand_markers(text):
    return text.replace("«", TOOL_CALL_START).replace("»", TOOL_CALL_END)


def make_output(content="", calls=(), reasoning=""):
    return {"content": content, "reasoning": reasoning, "tool_calls": list(calls)}


def parse_calls_with_ast(text):
    def evaluate_literal(node):
        return json.loads(json.dumps(ast.literal_eval(node)))

    nodes = ast.parse(text, mode="eval").body.elts
    return [
        {"name": ast.unparse(n.func), "arguments": {k.arg: evaluate_literal(k.value) for k in n.keywords}}
        for n in nodes
    ]


def generate_calls(rng):
    def generate_arguments():
        return {name: make_random_value(rng) for name in rng.sample(["a", "b_1", "città"], rng.randrange(4))}

    return [{"name": rng.choice(["f", "g.h"]), "arguments": generate_arguments()} for _ in range(rng.randint(1, 2))]


def test_parser_matches_reference_cases():
    lines = (require_shared_directory() / "data" / "tool-call-cases.jsonl").read_text().strip().split("\n")
    for case in map(json.loads, lines):
        assert parse_output(case["output"], tools=case["tools"]) == case["expect"], case["id"]


def test_pythonic_calls_match_python_ast():
    rng = random.Random(1)
    for index in range(300):
        calls = generate_calls(rng)
        text = format_pythonic_calls(calls, rng)
        assert parse_calls_with_ast(text) == calls
        wrapped = rng.choice([TOOL_CALL_START + text + TOOL_CALL_END, TOOL_CALL_START + text, text])
        assert parse_output(wrapped, tools=TOOLS, every_split=index < 20) == make_output(calls=calls), text


def test_json_calls_round_trip():
    rng = random.Random(2)
    for _ in range(100):
        calls = generate_calls(rng)
        text = json.dumps(calls, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2])).replace("/", "\\/")
        assert parse_output(TOOL_CALL_START + text + TOOL_CALL_END, tools=TOOLS, every_split=False) == make_output(
            calls=calls
        ), text


def test_parser_is_invariant_to_chunking_of_random_fragments():
    parts = [
        "<think>",
        "</think>",
        TOOL_CALL_START,
        TOOL_CALL_END,
        "[f()]",
        "[f(a='",
        "')]",
        "[",
        "(",
        "`",
        "```",
        "\n",
        " ",
        "é",
        "<|",
        "x",
    ]
    fragments = [part.encode() for part in parts] + [b"\xf0\x9f", b"\x8d"]
    rng = random.Random(3)
    for _ in range(300):
        text = b"".join(rng.choices(fragments, k=rng.randrange(10)))
        output = parse_output(text, tools=TOOLS, reasoning_format=rng.randrange(3), in_reasoning=rng.random() < 0.2)
        assert TOOL_CALL_START not in json.dumps(output) and TOOL_CALL_END not in json.dumps(output), text
        assert output["content"] == output["content"].strip()


def test_invalid_utf8_in_text_is_replaced_as_in_python():
    rng = random.Random(4)
    for _ in range(200):
        text = bytes(rng.choices(b"[[]f(=' \n`<|\xc3\xa9\xe2\x82\xf0\x9f\xff", k=rng.randrange(24)))
        assert parse_output(text, tools=TOOLS) == make_output(text.decode(errors="replace").strip()), text


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("'it's'", "it's"),
        ("'a 'b' c'", "a 'b' c"),
        ('"""say "hi""""', 'say "hi"'),
        ("''''''", ""),
        ("'a\nb'", "a\nb"),
        ("'a\\\nb'", "ab"),
        (r"'\d\/\8'", r"\d\/\8"),
        (r"'C:\users\x\U00110000'", r"C:\users\x\U00110000"),
        (r"'\ud83c\udf75 \ud83c \0\101\a'", "🍵 \ufffd \0A\a"),
        ("[true, null, False]", [True, None, False]),
        ("[.5, 5., -007, +1E3, 1e-999]", [0.5, 5.0, -7, 1000.0, 0.0]),
        ("9" * 400, int("9" * 400)),
        ("[(1), (1,), ()]", [1, [1], []]),
        ("{'k': 1, 'k': 2}", {"k": 2}),
    ],
)
def test_parser_decodes_python_literals(literal, expected):
    output = parse_output(f"{TOOL_CALL_START}[f(a={literal})]{TOOL_CALL_END}", tools=TOOLS, every_split=False)
    assert output == make_output(calls=[{"name": "f", "arguments": {"a": expected}}])


@pytest.mark.parametrize(
    "block",
    [
        *["[f(1)]", "[f(a)]", "[f(a=)]", "[f(a=1, a=2)]", "[f(a=x)]", "[f(a=1+1)]", "[f(a=1e999)]", "[f(a=.)]"],
        *["[f(a={1: 2})]", "[f(a=[,])]", "[f(), 3]", "[f()] and", "f()", "[f(a='cut", "[f(a=1)", "[f(a=nan)]"],
        *['{"name": 1}', '{"name": "f", "a": 1}', '{"name": "f", "arguments": [1]}', '[{"name": "f"}, f()]'],
        '{"name": "f", "arguments": "{}], [{}"}',
        "[f(a=" + "[" * 100 + "]" * 100 + ")]",
    ],
)
def test_malformed_tool_call_block_is_content(block):
    assert parse_output(
        f"See: {TOOL_CALL_START}{block}{TOOL_CALL_END}!", tools=TOOLS, every_split=False
    ) == make_output(f"See: {block}!")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a«[f()]»b\n«[f()]» ", make_output("ab", [F_CALL, F_CALL])),
        ("«[other()]»", make_output(calls=[{"name": "other", "arguments": {}}])),
        ("«[]»", make_output()),
        ("«[f(a=«[f()]»", make_output("[f(a=", [F_CALL])),
        (f"«[f()] {END_OF_TURN}«[f()]»", make_output(calls=[F_CALL])),
        ('«{"name": "f"}»', make_output(calls=[F_CALL])),
        ('«{"arguments": "{\\"a\\": 1}", "name": "f"}»', make_output(calls=[{"name": "f", "arguments": {"a": 1}}])),
        ("«[f()]»\n[other()] »[f()]»Done", make_output("Done", [F_CALL])),
        ("«[f()]»\n[f()]", make_output(calls=[F_CALL, F_CALL])),
        ("```\n«[f()]»", make_output("```", [F_CALL])),
        ("a»b", make_output("ab")),
        ("  [f()] then", make_output("   then", [F_CALL])),
        ("Now [f()] \n", make_output("Now", [F_CALL])),
        ("Now [[f()]", make_output("Now [", [F_CALL])),
        ("```a``` b\n~~~\nc\n~~~\nA ` here\n[f()]", make_output("```a``` b\n~~~\nc\n~~~\nA ` here", [F_CALL])),
        (" \n<think> «[f()]» </think> a </think>", make_output("a </think>", reasoning="[f()]")),
        ("<think>a</think>[f()] b", make_output("b", [F_CALL], "a")),
        ("<think>a</thi", make_output(reasoning="a</thi")),
    ],
)
def test_parser_separates_content_reasoning_and_tool_calls(text, expected):
    assert parse_output(expand_markers(text), tools=TOOLS) == expected


@pytest.mark.parametrize(
    "text",
    [
        *["Use [f()] here", "[f()](link)", "[]", "[f(), other()]", '[{"name": "f", "arguments": {}}]', "``a ` [f()]"],
        *["~~~\n[f()]", "````\n```\n[f()]", "```\n```python\n[f()]", "a <think>b</think>", "<|tool_call"],
    ],
)
def test_text_resembling_call_or_tag_is_content(text):
    assert parse_output(text, tools=TOOLS) == make_output(text)


def test_parser_applies_options():
    assert parse_output(expand_markers("«[f()]»"), tools=TOOLS, tool_choice="none") == make_output("[f()]")
    assert parse_output(
        expand_markers("«[f(), g.h()]»\n[g.h()]"), tools=TOOLS, parallel_tool_calls=False
    ) == make_output(calls=[F_CALL])
    assert parse_output("a</think>b", in_reasoning=True) == make_output("b", reasoning="a")
    assert parse_output(" <think>a ", continues_prefill=True) == make_output(" <think>a")
    assert parse_output(" a</think> b", continues_prefill=True, in_reasoning=True) == make_output("b", reasoning=" a")
    text = "<think>\n[f()]\n</think>\nb"
    assert parse_output(text, tools=TOOLS, reasoning_format=REASONING_FORMAT_NONE) == make_output(text)
    assert parse_output(
        text[7:], tools=TOOLS, reasoning_format=REASONING_FORMAT_LEGACY, in_reasoning=True
    ) == make_output(text, reasoning="[f()]")


def test_parser_streams_text_once_unambiguous():
    def parse_streaming(text):
        return parse_output(expand_markers(text), "streamed", tools=TOOLS)

    assert parse_streaming("a [1, 2") == make_output("a [1, 2")
    assert parse_streaming("a [other(b") == make_output("a [other(b")
    assert parse_streaming("a [f(b") == make_output("a")
    assert parse_streaming("<think>a <") == make_output(reasoning="a")
    assert parse_streaming("«[f()]»") == make_output(calls=[F_CALL])
    assert parse_streaming("«not a call") == make_output("not a call")


def test_deeply_nested_call_candidates_are_text_and_later_call_is_parsed():
    text = '[f(a="' * 3000 + '")!'
    assert parse_output(text + "\n[f()]", tools=TOOLS, every_split=False) == make_output(text, [F_CALL])


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("    return a\n  ", "    return a"),
        (" \n\t\r\n\tb", "\tb"),
        (" Yes", "Yes"),
        ("\n\n Yes", "Yes"),
        ("  <think>a</think>Yes", "Yes"),
        ("<think>  a</think>\n\n  - b", "  - b"),
    ],
)
def test_parser_preserves_first_line_indentation(text, content):
    assert parse_output(text, tools=TOOLS)["content"] == content
