"""Runs the output parser and the output constraint through reply_driver, and generates random tool calls."""

import atexit
import functools
import json
import random
import re
import subprocess
from collections.abc import Sequence
from typing import Any

from support.programs import find_program

Json = Any
TOOL_CALL_START, TOOL_CALL_END, END_OF_TURN = "<|tool_call_start|>", "<|tool_call_end|>", "<|im_end|>"


class InvalidRequestError(Exception):
    """The driver rejected the options as an invalid request."""


@functools.cache
def _get_driver() -> "subprocess.Popen[bytes]":
    process = subprocess.Popen([find_program("reply_driver")], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    return process


def _query_driver(**request: Json) -> Json:
    process = _get_driver()
    assert process.stdin and process.stdout
    process.stdin.write(json.dumps(request).encode() + b"\n")
    process.stdin.flush()
    response = json.loads(process.stdout.readline())
    assert "fault" not in response, response["fault"]
    if "error" in response:
        raise InvalidRequestError(response["error"])
    return response


def _to_byte_list(text: str | bytes) -> list[int]:
    return list(text.encode() if isinstance(text, str) else text)


def parse_strict_json(text: str) -> Json:
    """Parses JSON like json.loads, but rejects NaN, overflowing numbers and duplicate keys."""

    def make_unique_dict(items: list[tuple[str, Json]]) -> Json:
        assert len(dict(items)) == len(items), text
        return dict(items)

    value = json.loads(text, object_pairs_hook=make_unique_dict)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def _decode_arguments(output: Json) -> Json:
    """Parses each tool call's `arguments`. A call truncated during streaming has the text `unfinished` instead."""
    for call in output["tool_calls"]:
        if "arguments" in call:
            call["arguments"] = parse_strict_json(call["arguments"])
    return output


def make_tool(name: str, parameters: Json = None, **fields: Json) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def make_response_format(schema: Json, strict: bool = True) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


def parse_output(text: str | bytes, part: str = "reply", **options: Json) -> Json:
    """Parses `text`; the driver checks that the result does not depend on how `text` is split.

    With part="streamed", returns only the output emitted before the end of input.
    """
    return _decode_arguments(_query_driver(action="parse", text=_to_byte_list(text), **options)[part])


def split_into_pieces(text: str, rng: random.Random | None = None) -> list[bytes]:
    """Splits `text` into one piece per marker, and otherwise single bytes or, with `rng`, pieces of 1 to 6 bytes."""
    pieces = []
    for index, part in enumerate(re.split(rb"(<\|[a-z_]+\|>|</?tool_call>)", text.encode())):
        while part:
            size = len(part) if index % 2 else rng.randint(1, 6) if rng else 1
            pieces.append(part[:size])
            part = part[size:]
    return pieces


def feed_constraint(pieces: Sequence[str | bytes], **options: Json) -> Json:
    """Feeds `pieces` to the constraint.

    In the result, `taken` counts the accepted pieces, `can_end` tells whether the output may end there, and `forced` is
    the forced continuation.
    """
    return _query_driver(action="follow", pieces=[_to_byte_list(piece) for piece in pieces], **options)


def accepts_text(text: str, rng: random.Random | None = None, **options: Json) -> bool:
    pieces = split_into_pieces(text, rng)
    response = feed_constraint(pieces, **options)
    return bool(response["taken"] == len(pieces) and response["can_end"])


_CLOSING_TOKENS = [
    '"',
    "'",
    '"""',
    "'''",
    ")",
    "]",
    "}",
    ",",
    ":",
    "=",
    "(",
    "[",
    "{",
    "@",
    ".co",
    "0",
    "Z",
    TOOL_CALL_START,
    TOOL_CALL_END,
]
_BOUNDARY_CROSSING_TOKENS: list[str | bytes] = [
    *["()", '="', "='", '",', "',", '")', "')]", '"}', '":', '": "', '{"', "[{", "}]", ", ", " ,", ",)", "\n  ", "''"],
    *[
        "\\n",
        "\\u00",
        "\\ud83d",
        "\\ude00",
        "\\x",
        "\\0",
        "\\\\",
        '\\"',
        "\\U0001",
        "é",
        "抹茶",
        "🍵",
        " the",
        "ab",
        "it's",
    ],
    *[
        "True",
        "false",
        "None",
        "null",
        "-1",
        "00",
        "10",
        "99",
        ".5",
        "e-",
        "E+3",
        "2024-",
        "-02-",
        "<|tool_call_",
        "end|>",
    ],
    b"\xe6\x8a",
    b"\x8d\xb5x",
]


def sample_outputs(seed: int, count: int, words: Sequence[str] = (), **options: Json) -> list[tuple[str, Json]]:
    """Samples `count` constrained outputs from a random model biased toward `words`.

    Returns (text, parsed output) pairs, omitting samples that reach the token limit.
    """
    closing_tokens = [_to_byte_list(piece) for piece in [*_CLOSING_TOKENS, *words, "</think>"]]
    pieces = [_to_byte_list(piece) for piece in _BOUNDARY_CROSSING_TOKENS] + [
        piece for piece in closing_tokens if piece[:2] != _to_byte_list("<|")
    ]
    closing_tokens.append(_to_byte_list(END_OF_TURN))
    response = _query_driver(
        action="sample", seed=seed, count=count, limit=600, pieces=pieces, closers=closing_tokens, **options
    )
    return [(entry["text"], _decode_arguments(entry["reply"])) for entry in response["samples"]]


def make_random_text(rng: random.Random) -> str:
    return "".join(rng.choices("ab 0'\"\\\n\t\r,)]}:=[(`<|>/\0\x1b\x7féß抹\u2028🍵", k=rng.randrange(8)))


def make_random_value(rng: random.Random, depth: int = 3) -> Json:
    kind = rng.randrange(8 if depth else 6)
    if kind == 0:
        return rng.choice([None, True, False])
    if kind == 1:
        return rng.choice([1, -1]) * rng.randrange(10 ** rng.choice([1, 3, 30]))
    if kind == 2:
        return rng.uniform(-10, 10) * 10.0 ** rng.choice([0, 0, -7, 20, -300, 300])
    if kind < 6:
        return make_random_text(rng)
    items = [make_random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 6 else {make_random_text(rng): item for item in items}


def _format_python_string(text: str, rng: random.Random) -> str:
    quote = rng.choice(["'", '"', "'''", '"""'])

    def escape_character(character: str) -> str:
        code = ord(character)
        if character in (quote[0], "\\"):
            return "\\" + character
        if character == "\n" and len(quote) == 3:
            return rng.choice(["\n", "\\n"])
        if code < 0x20 or (code > 0x7E and rng.random() < 0.5):
            short_escapes = [f"\\x{code:02x}", f"\\{code:03o}"] if code < 0x100 else []
            return rng.choice([ascii(character)[1:-1], f"\\U{code:08X}", *short_escapes])
        return character

    return quote + "".join(map(escape_character, text)) + quote


def _join_in_brackets(brackets: str, items: list[str], rng: random.Random, needs_comma: bool = False) -> str:
    def choose_whitespace() -> str:
        return rng.choice(["", "", "", " ", "\n    ", "\t", "  "])

    content = ",".join(choose_whitespace() + item + choose_whitespace() for item in items)
    return brackets[0] + content + ("," if items and (needs_comma or rng.random() < 0.2) else "") + brackets[1]


def format_python_literal(value: Json, rng: random.Random) -> str:
    """Formats `value` as a Python literal with random quoting, escapes and whitespace."""
    if isinstance(value, str):
        return _format_python_string(value, rng)
    if isinstance(value, list):
        brackets = rng.choice(["[]", "[]", "()"])
        items = [format_python_literal(item, rng) for item in value]
        return _join_in_brackets(brackets, items, rng, needs_comma=brackets == "()" and len(items) == 1)
    if isinstance(value, dict):
        items = [
            f"{_format_python_string(key, rng)}: {format_python_literal(item, rng)}" for key, item in value.items()
        ]
        return _join_in_brackets("{}", rng.sample(items, len(items)), rng)
    has_plus_sign = not isinstance(value, bool) and value is not None and value > 0 and rng.random() < 0.1
    return ("+" if has_plus_sign else "") + repr(value)


def format_pythonic_calls(calls: list[Json], rng: random.Random) -> str:
    """Formats a list of {"name", "arguments"} as Python calls with random argument order and whitespace."""
    formatted_calls = []
    for call in calls:
        arguments = [k + rng.choice(["=", " = "]) + format_python_literal(v, rng) for k, v in call["arguments"].items()]
        formatted_calls.append(call["name"] + _join_in_brackets("()", rng.sample(arguments, len(arguments)), rng))
    return _join_in_brackets("[]", formatted_calls, rng)
