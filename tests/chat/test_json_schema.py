"""Tests JSON schema constraints: every sampled value satisfies `jsonschema`, and valid values are accepted."""

import functools
import itertools
import json
import random
import re
import string
from fractions import Fraction

import pytest

from support.output_parser import (
    TOOL_CALL_END,
    TOOL_CALL_START,
    InvalidRequestError,
    accepts_text,
    feed_constraint,
    format_pythonic_calls,
    make_random_value,
    make_response_format,
    make_tool,
    sample_outputs,
)
from support.schemas import SCHEMAS, Record, extract_schema_keys, make_closed_object, make_validator


def sample_json_values(schema, seed, count):
    samples = sample_outputs(
        seed, count, extract_schema_keys(schema), response_format=make_response_format(schema), continues_prefill=True
    )
    assert len(samples) >= count // 2
    assert all(output["content"] == text for text, output in samples)
    return [json.loads(text) for text, _ in samples]


def sample_tool_arguments(schema, seed, count):
    tools = [make_tool("f", schema, strict=True)]
    samples = sample_outputs(
        seed, count, extract_schema_keys(schema), tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    assert len(samples) >= count // 2
    for text, output in samples:
        assert len(output["tool_calls"]) == 1 and not output["content"], text
    return [output["tool_calls"][0]["arguments"] for _, output in samples]


def accepts_argument(literal, schema):
    return accepts_text(
        f"{TOOL_CALL_START}[f(a={literal})]{TOOL_CALL_END}",
        tools=[make_tool("f", make_closed_object(a=schema), strict=True)],
    )


@pytest.mark.parametrize("name", SCHEMAS)
def test_sampled_values_satisfy_schema(name):
    schema, _ = SCHEMAS[name]
    for value in sample_json_values(schema, 1, 6) + sample_tool_arguments(schema, 2, 12):
        make_validator(schema).validate(value)
        if name == "Record":
            Record.model_validate(value)


@pytest.mark.parametrize("name", SCHEMAS)
def test_valid_values_are_accepted_in_any_serialization(name):
    schema, value = SCHEMAS[name]
    make_validator(schema).validate(value)
    rng = random.Random(3)
    for options in ({}, {"indent": 4, "ensure_ascii": False}, {"separators": ",:", "sort_keys": True}):
        assert accepts_text(json.dumps(value, **options), rng, response_format=make_response_format(schema))
    for _ in range(5):
        text = format_pythonic_calls([{"name": "f", "arguments": value}], rng)
        assert accepts_text(TOOL_CALL_START + text + TOOL_CALL_END, rng, tools=[make_tool("f", schema)]), text


def test_empty_schema_accepts_any_value():
    rng = random.Random(4)
    for _ in range(100):
        value = make_random_value(rng)
        assert accepts_text(json.dumps(value, ensure_ascii=rng.random() < 0.5), rng, json_schema={}), value
        text = format_pythonic_calls([{"name": "f", "arguments": {"a": value}}], rng)
        assert accepts_text(TOOL_CALL_START + text + TOOL_CALL_END, rng, tools=[make_tool("f", {})]), text


def generate_number_schema(rng):
    boundary_values = [-1000, -12.5, -1, -1e-7, 0, 0.001, 0.25, 1, 7, 99.99, 100, 1234, 2**53 + 1, 1e21]
    low, high = sorted(rng.sample(boundary_values, 2))
    schema = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
    kind = rng.choice([{"type": "number"}] * 2 + [{"type": "integer"}, {"type": "integer", "multipleOf": 7}])
    return kind | dict(rng.sample(list(schema.items()), rng.choice([1, 2, 2]))), [low, high, -7, 0, 14, 0.5, 5e-5]


def test_numbers_are_accepted_exactly_within_bounds():
    rng = random.Random(5)
    for seed in range(25):
        schema, boundary_values = generate_number_schema(rng)
        schema = {"anyOf": [schema, {"type": "null"}]}  # the bounds may exclude every number
        for value in sample_tool_arguments(make_closed_object(a=schema), seed, 4):
            make_validator(schema).validate(value["a"])
        for value in (edge + delta for edge in boundary_values for delta in (0, rng.choice([-1, 1, -1e-3, 1e-3]))):
            if abs(value) < 1e15 or (isinstance(value, int) and "integer" in str(schema)):
                assert accepts_argument(value, schema) == make_validator(schema).is_valid(value), (value, schema)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "number"}, [".5", "5.", "+007.0", "1E+05", "-0.0"], [".", "1e999", "1e", "--1", "1" * 50, "0" * 9]),
        ({"type": "number", "exclusiveMaximum": 1}, ["0.9999", "9e-1"], ["0.99999999999999999999", "1.0"]),
        ({"type": "integer", "minimum": 2, "exclusiveMinimum": True}, ["3"], ["2"]),
        ({"type": "string", "maxLength": 2}, ["'é🍵'", r"'\ud83c\udf75\0'", r"'\d'"], ["'abc'", r"'a\d'", r"'\udf75'"]),
        ({"type": "string", "minLength": 3}, ["'a'b'", '"""ab""""'], ["'ab'", r"'\101b'"]),
        ({"type": "array", "items": {"type": "null"}}, ["(None,)", "()", "[null,]"], ["(None)", "[,]", "[0]"]),
        ({"type": "integer", "nullable": True}, ["None", "1"], ["'1'"]),
        ({"enum": list(range(1000))}, ["0", "999"], ["1000"]),
        ({"type": "string", "format": "date"}, ["'2000-02-29'"], ["'1900-02-29'", "'2023-04-31'", "'0000-01-01'"]),
        ({"items": {"anyOf": [{"type": "integer"}, {"type": "number"}]}}, [str([1] * 50)], ["[" * 60 + "]" * 60]),
    ],
)
def test_schema_validates_edge_case_literals(schema, valid, invalid):
    assert [literal for literal in valid + invalid if accepts_argument(literal, schema)] == valid


@pytest.mark.parametrize(
    "pattern",
    [
        *[
            "ab",
            "^a|b$",
            "^(a|b1)*$",
            "^a{2}b{,1}1{1,}$",
            r"^[^a\d]+?$",
            r"^\w\s\S$",
            "(^|1)é(?:$|a)",
            "^$",
            "^.[a-b-]",
        ],
        *[r"^(?=.*1)(?!a)[\u00e9\x61b1]{1,3}$", "^(?P<name>a*)*b$"],
    ],
)
def test_pattern_matches_python_re(pattern):
    texts = ["".join(letters) for size in range(4) for letters in itertools.product("ab1é ", repeat=size)]
    texts = [text for text in texts if "é" not in text or r"\w" not in pattern]  # Python's \w matches Unicode letters
    matches = [text for text in texts if re.search(pattern, text)]
    schema = {"type": "string", "pattern": pattern}
    assert accepts_text(json.dumps(matches), response_format=make_response_format({"items": schema}))
    non_matching_schema = {"anyOf": [{"const": 0}, schema | {"enum": [text for text in texts if text not in matches]}]}
    assert set(sample_json_values(non_matching_schema, 0, 12)) == {0}
    for value in sample_tool_arguments(make_closed_object(a=schema | {"maxLength": 5}), 1, 6):
        assert re.search(pattern, value["a"]) and len(value["a"]) <= 5


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("uniqueItems", True),
        ("not", {"multipleOf": 2}),
        ("contains", {"type": "string"}),
        ("patternProperties", {"(?<=a)b": {}}),
        ("oneOf", [{"type": "integer"}, {"type": "number"}]),
        ("multipleOf", 0),
        ("format", "regex"),
        ("pattern", r"(a)\1"),
        ("pattern", "(" * 1000),
        ("pattern", "a.{40}$"),
        ("pattern", "((a{999}){999}){999}"),
        ("type", "int"),
        ("required", True),
        ("minLength", -1),
    ],
)
def test_unenforceable_keyword_is_rejected_when_strict_and_ignored_otherwise(keyword, value):
    schema = make_closed_object(a={keyword: value})
    with pytest.raises(InvalidRequestError, match=re.escape(f'json_schema.schema: "{keyword}" cannot be enforced')):
        accepts_text("", response_format=make_response_format(schema))
    assert accepts_text(f"{TOOL_CALL_START}[f(a=1)]{TOOL_CALL_END}", tools=[make_tool("f", schema)])
    assert not accepts_text(f"{TOOL_CALL_START}[f()]{TOOL_CALL_END}", tools=[make_tool("f", schema)])
    assert feed_constraint([], tools=[make_tool("f", schema)])["ignored"] == [keyword]


@pytest.mark.parametrize(
    ("schema", "expected_error"),
    [
        (False, "its keywords rule out every value"),
        ({"enum": []}, "its keywords rule out every value"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "its keywords rule out every value"),
        ({"type": "string", "pattern": "^(aa)*$", "minLength": 3, "maxLength": 3}, "its keywords rule out every value"),
        (
            make_closed_object(a={}, b={"type": "array", "minItems": 1, "items": make_closed_object(c=False)}),
            "its keywords at b[].c rule out",
        ),
        (make_closed_object(a={}) | {"required": ["a", "b"]}, '"required" names "b", which "properties" lacks'),
        (
            make_closed_object(a=make_closed_object() | {"required": ["b"]}),
            '"required" at a names "b", which "properties" lacks',
        ),
        (make_closed_object(next={"$ref": "#"}), "its required parts nest too deeply"),
        (
            functools.reduce(lambda inner, _: make_closed_object(a=inner), range(49), {}),
            "its required parts nest too deeply",
        ),
    ],
)
def test_unsatisfiable_schema_is_rejected(schema, expected_error):
    with pytest.raises(InvalidRequestError, match=re.escape(f"json_schema: no value satisfies it: {expected_error}")):
        accepts_text("", json_schema=schema)


def test_required_name_is_enforced_when_missing_from_properties():
    response_format = make_response_format({"type": "object", "properties": {"a": {"type": "null"}}, "required": ["b"]})
    assert accepts_text('{"b": [1]}', response_format=response_format)
    assert not accepts_text('{"a": null}', response_format=response_format)


def test_schema_with_thousands_of_definitions_compiles():
    definitions = {f"d{i}": {"type": "integer" if i % 2 else "null"} for i in range(6000)}
    response_format = make_response_format(
        {"$defs": definitions, "properties": {d: {"$ref": f"#/$defs/{d}"} for d in definitions}}
    )
    assert accepts_text('{"d5999": 1, "d0": null}', response_format=response_format)
    assert not accepts_text('{"d5998": 1}', response_format=response_format)


def test_pathological_schemas_have_bounded_cost():
    exponential = {"allOf": [{"anyOf": [{"minLength": i}, {"maxItems": i}]} for i in range(40)]}
    with pytest.raises(InvalidRequestError, match="too complex"):
        accepts_text("", response_format=make_response_format(exponential))
    assert accepts_text(f"{TOOL_CALL_START}[f(a=1)]{TOOL_CALL_END}", tools=[make_tool("f", exponential)])
    with pytest.raises(InvalidRequestError, match="too complex"):
        accepts_text("", json_schema=exponential)

    chain = {"$defs": {str(i): {"$ref": f"#/$defs/{(i + 1) % 500}"} for i in range(500)}, "$ref": "#/$defs/0"}
    with pytest.raises(InvalidRequestError, match="cycle without another keyword"):
        accepts_text("1", response_format=make_response_format(chain))

    ambiguous = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": i} for i in range(1, 9)]}
    assert accepts_text("[" * 3 + "]" * 3, response_format=make_response_format(ambiguous))
    with pytest.raises(InvalidRequestError, match="too ambiguous"):
        accepts_text("[" * 40 + "]" * 40, response_format=make_response_format(ambiguous))


LARGE_ENUMS = {
    "integers": list(range(-500, 2001)),
    "fractions": [i / 8 for i in range(-300, 2000)] + [1e-7, 2.5e30],
    "strings": [f"value {i}" for i in range(2000)],
}


@pytest.mark.parametrize("keyword", ["enum", "anyOf", "oneOf"])
@pytest.mark.parametrize("kind", LARGE_ENUMS)
def test_large_enum_accepts_exactly_its_values(kind, keyword):
    values = LARGE_ENUMS[kind][::2] if kind == "fractions" else LARGE_ENUMS[kind]
    item = {keyword: values if keyword == "enum" else [{"const": value, "title": "one"} for value in values]}
    options = {"response_format": make_response_format({"items": item})}
    assert accepts_text(json.dumps(values), **options)
    for other in (2001, -501, 0.125, 19.9, 10000, "value 2000", "value"):
        assert not accepts_text(json.dumps([other]), **options)
    assert set(sample_json_values(item, 0, 30)) <= set(values)


def test_large_discriminated_union_accepts_last_branch():
    schema = {"oneOf": [make_closed_object(kind={"const": f"kind {i}"}, size={"type": "integer"}) for i in range(250)]}
    assert accepts_text('{"size": 1, "kind": "kind 249"}', response_format=make_response_format(schema))


def test_token_mask_includes_every_branch_of_large_union():
    schema = {"oneOf": [make_closed_object(kind={"const": letter}) for letter in string.ascii_letters]}
    assert accepts_text('{"kind": "Z"}', response_format=make_response_format(schema), check_masks=True)


@pytest.mark.parametrize("multiple_of", ["0.01", "0.25", "2.5", "0.3", "1e-8"])
def test_fractional_multiple_of_is_enforced(multiple_of):
    schema = {"type": "number", "multipleOf": float(multiple_of), "exclusiveMinimum": -7.5, "maximum": 19.99}
    texts = ["0", "0.07", "0.070", "0.075", "-0.3", "-7.5", "-7.25", "7.5", "19.99", "19.8", "20", "0.00000001", "12"]
    valid = [text for text in texts if Fraction(text) % Fraction(multiple_of) == 0 and -7.5 < float(text) <= 19.99]
    assert [text for text in texts if accepts_text(text, response_format=make_response_format(schema))] == valid
    for value in sample_json_values(schema, 1, 20) + [
        call["a"] for call in sample_tool_arguments(make_closed_object(a=schema), 2, 20)
    ]:
        make_validator(schema).validate(value)
    integer_schema = schema | {"type": "integer"}
    assert all(make_validator(integer_schema).is_valid(value) for value in sample_json_values(integer_schema, 3, 10))


@pytest.mark.parametrize(
    ("format_name", "valid", "invalid"),
    [
        ("hostname", ["db-1.example.org", "localhost", "a" * 63], ["-a", "a..b", "a_b", "a" * 64, "a." * 127 + "a"]),
        ("ipv6", ["::", "::1", "fe80::1:2", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"], ["1::2::3", "1:2", "12345::", ":1"]),
        ("uri", ["https://u@a.b:80/c?d=%20#e", "urn:a:b", "file:///a"], ["/a", "http://a b", "http://a:b/", "a:%2"]),
        ("uri-reference", ["", "../a#b", "//a/b", "http://a"], ["a b", "#a#b", "\\"]),
        ("uri-template", ["/users/{id}{?a,b*}"], ["/{id", "{}"]),
        ("json-pointer", ["", "/a/~0/0"], ["a", "/~2"]),
        ("byte", ["", "YQ==", "YWI=", "YWJj"], ["YQ", "Y===", "YQ==YQ=="]),
    ],
)
def test_string_formats_are_enforced(format_name, valid, invalid):
    schema = {"type": "string", "format": format_name}
    assert [
        text for text in valid + invalid if accepts_text(json.dumps(text), response_format=make_response_format(schema))
    ] == valid
    for value in sample_json_values(schema, 1, 10):
        make_validator(schema).validate(value)


@pytest.mark.parametrize(
    "segment", ["a~1b", "a%7E1b", "a~0b", "a%7e0b", "a~01b", "a~b", "a%7Eb", "%C3%A9%20", "5%", "5%25"]
)
def test_ref_is_unescaped_as_uri_then_as_json_pointer(segment):
    names = ["a/b", "a~b", "a~0b", "a~1b", "a/", "é ", "5%"]
    schema = {"$defs": {name: {"const": i} for i, name in enumerate(names)}, "$ref": f"#/$defs/{segment}"}
    (valid,) = filter(make_validator(schema).is_valid, range(len(names)))
    assert [i for i in range(len(names)) if accepts_text(str(i), response_format=make_response_format(schema))] == [
        valid
    ]


def test_unknown_format_is_ignored_and_reported():
    response_format = make_response_format({"type": "string", "format": "postcode"})
    assert accepts_text('"?"', response_format=response_format)
    assert feed_constraint([], response_format=response_format)["ignored"] == ["format"]


def test_empty_properties_forbid_extra_keys_only_in_tool_arguments():
    empty_schema = {"type": "object", "properties": {}}
    assert accepts_text('{"b": 1}', response_format=make_response_format(empty_schema))
    assert accepts_argument("{'b': 1}", empty_schema)
    options = {"tools": [make_tool("f", empty_schema)], "tool_choice": "required"}
    assert accepts_text(f"{TOOL_CALL_START}[f()]{TOOL_CALL_END}", **options) and not accepts_text(
        f"{TOOL_CALL_START}[f(b=1)]{TOOL_CALL_END}", **options
    )


@pytest.mark.parametrize(
    ("prefill", "continuation"),
    [
        ('{"ok":', " true}"),
        ('\n {\n            "o', 'k": true}'),
        ('{"ok": true}\n', ""),
        ("Here {it} is:\n```json\n{", '"ok": true}'),
        ("Here it is: ", '{"ok": true}'),
        ('Unlike {"ok": false}', '{"ok": true}'),
    ],
)
def test_prefill_is_continued_when_it_starts_json_value(prefill, continuation):
    options = {"json_schema": make_closed_object(ok={"type": "boolean"}), "prefill": prefill, "continues_prefill": True}
    assert accepts_text(continuation, **options)
    assert accepts_text('{"ok": true}', **options) == continuation.startswith("{")
