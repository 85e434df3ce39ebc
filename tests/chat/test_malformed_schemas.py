"""Tests that a schema which constrains nothing by mistake is enforced as intended or rejected."""

import json

import pytest

from support.output_parser import (
    TOOL_CALL_END,
    TOOL_CALL_START,
    InvalidRequestError,
    accepts_text,
    feed_constraint,
    make_response_format,
    make_tool,
)
from support.schemas import make_closed_object

AGE_SCHEMA = make_closed_object(age={"const": 7})
UNIQUE_ITEMS_SCHEMA = {"type": "array", "uniqueItems": True}
ENVELOPES = [
    lambda schema: {"name": "person", "strict": True, "schema": schema},
    lambda schema: {"type": "json_schema", "name": "person", "strict": True, "schema": schema},
    make_response_format,
    lambda schema: {"response_format": make_response_format(schema)},
]


@pytest.mark.parametrize("wrap", ENVELOPES)
def test_schema_envelope_is_unwrapped(wrap):
    for options in (
        {"json_schema": wrap(AGE_SCHEMA)},
        {"response_format": make_response_format(wrap(AGE_SCHEMA), strict=False)},
    ):
        assert [text for text in ('{"age": 7}', '{"age": 8}', "7") if accepts_text(text, **options)] == ['{"age": 7}']
    assert [
        age
        for age in (7, 8)
        if accepts_text(f"{TOOL_CALL_START}[f(age={age})]{TOOL_CALL_END}", tools=[make_tool("f", wrap(AGE_SCHEMA))])
    ] == [7]
    with pytest.raises(InvalidRequestError, match='"uniqueItems" cannot be enforced'):
        feed_constraint([], json_schema=wrap(UNIQUE_ITEMS_SCHEMA))


@pytest.mark.parametrize("format_type", ["json_schema", "json_object"])
def test_strict_applies_to_flat_response_format(format_type):
    assert feed_constraint([], response_format={"type": format_type, "schema": UNIQUE_ITEMS_SCHEMA})["ignored"] == [
        "uniqueItems"
    ]
    with pytest.raises(InvalidRequestError, match='"uniqueItems" cannot be enforced'):
        feed_constraint([], response_format={"type": format_type, "schema": UNIQUE_ITEMS_SCHEMA, "strict": True})


def test_request_schema_is_never_ignored():
    assert not accepts_text("{}", response_format=make_response_format(AGE_SCHEMA) | {"type": "json_object"})
    assert not accepts_text("{}", response_format=make_response_format(AGE_SCHEMA), json_schema={})
    with pytest.raises(InvalidRequestError, match="different schemas"):
        feed_constraint([], response_format=make_response_format(AGE_SCHEMA), json_schema={"type": "null"})
    with pytest.raises(InvalidRequestError, match='its type is "text"'):
        feed_constraint([], response_format=make_response_format(AGE_SCHEMA) | {"type": "text"})


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"properties": {"a": {}}}, [{"a": 1}]),
        ({"required": ["a"]}, [{"a": 1}]),
        ({"items": {"type": "integer"}}, [[1]]),
        ({"maxLength": 3}, ["a"]),
        ({"minimum": 0}, [1]),
        ({"anyOf": [{"required": ["a"]}, {"type": "null"}]}, [None, {"a": 1}]),
        ({"allOf": [{"required": ["a"]}]}, [{"a": 1}]),
        ({"required": ["a"], "nullable": True}, [None, {"a": 1}]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 3}, [None, "a"]),
        ({"enum": [1, "a"], "maxLength": 3}, [1, "a"]),
    ],
)
def test_missing_type_is_inferred(schema, expected):
    values = [None, 1, "a", [1], {"a": 1}]
    assert [value for value in values if accepts_text(json.dumps(value), json_schema=schema)] == expected
    assert [
        value for value in values if accepts_text(json.dumps({"x": value}), json_schema=make_closed_object(x=schema))
    ] == expected


@pytest.mark.parametrize(
    ("schema", "expected_error"),
    [
        ({"$ref": "#/$defs/Missing"}, "there is nothing at"),
        (make_closed_object(a={"$ref": "#missing"}), "there is nothing at"),
        ({"name": "Ada", "age": 7}, 'the key "name" constrains nothing'),
        ({"title": "Dune", "format": "paperback", "year": 1965}, "constrains nothing"),
        ({"city": {"type": "string"}}, 'the key "city" constrains nothing'),
        ({"$defs": {"Person": AGE_SCHEMA}}, "constrains nothing"),
        ({"name": "f", "parameters": AGE_SCHEMA}, "constrains nothing"),
    ],
)
def test_invalid_schema_is_rejected_without_strict(schema, expected_error):
    tools = [make_tool("f", schema)]
    for options in ({"json_schema": schema}, {"tools": tools}, {"tools": tools, "template": "<function="}):
        with pytest.raises(InvalidRequestError, match=expected_error):
            feed_constraint([], **options)


@pytest.mark.parametrize(
    ("schema", "expected_error"),
    [
        (make_closed_object(a={"type": "int"}), '"int" is not a type'),
        (make_closed_object(a={"$ref": "other.json"}), "expected a reference into this schema"),
        (make_closed_object(a="integer"), "expected a schema, got string"),
        (make_closed_object(a={"street": {"type": "string"}}), 'the key "street" constrains nothing'),
    ],
)
def test_malformed_subschema_is_rejected_only_in_output_schema(schema, expected_error):
    with pytest.raises(InvalidRequestError, match=expected_error):
        feed_constraint([], json_schema=schema)
    assert accepts_text(f"{TOOL_CALL_START}[f(a=1)]{TOOL_CALL_END}", tools=[make_tool("f", schema)])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "expected_error"),
    [
        ({"title": {"type": "string"}, "description": {"type": "string"}}, 'key "title"'),
        ({"description": {"type": "string"}, "required": ["description"]}, 'key "description"'),
        ({"type": "object", "schema": AGE_SCHEMA}, 'key "schema"'),
        ({"type": "object", "age": {"enum": [7]}, "name": {"type": "string"}}, 'key "age"'),
        ({"type": "object", "propertes": {"age": {"minimum": 7}}}, 'key "propertes"'),
        ({"items": {"type": "array"}, "total": {"type": "number"}}, 'key "total"'),
        (make_closed_object(a={"name": "a", "schema": AGE_SCHEMA}), 'key "schema"'),
        ({"$ref": "#"}, "cycle without another keyword"),
        ({"allOf": [{"$ref": "#"}]}, "cycle without another keyword"),
        (make_closed_object(a={"$ref": "#/properties/a", "title": "A"}), "cycle without another keyword"),
    ],
)
def test_ineffective_output_schema_is_rejected(schema, expected_error, strict):
    with pytest.raises(InvalidRequestError, match=f"{expected_error} constrains nothing"):
        feed_constraint([], response_format=make_response_format(schema, strict))


@pytest.mark.parametrize(
    "schema",
    [
        *(
            AGE_SCHEMA | {key: {"type": "string"}}
            for key in ("x-meta", "example", "examples", "default", "contentSchema")
        ),
        AGE_SCHEMA | {"discriminator": {"propertyName": "age", "mapping": {"const": "#"}}, "xml": {"name": "a"}},
        AGE_SCHEMA | {"widget": {"type": "textarea", "required": True}, "$defs": {"Unused": {"type": "null"}}},
        {"$ref": "#/models/Person", "models": {"Person": AGE_SCHEMA, "Unused": {"type": "null"}}},
    ],
)
def test_annotations_and_definition_containers_are_accepted(schema):
    assert [age for age in (7, 8) if accepts_text(f'{{"age": {age}}}', json_schema=schema)] == [7]


@pytest.mark.parametrize(
    ("reference", "definition"),
    [
        ("#age", {"$anchor": "age", "const": 7}),
        ("#age", {"$id": "#age", "const": 7}),
        ("https://example.com/a/root.json#/$defs/Age", {"const": 7}),
        ("urn:age", {"$id": "urn:age", "const": 7}),
        ("../b/age.json", {"$id": "/b/age.json", "const": 7}),
        ("https://example.com/a/age.json#n", {"$id": "age.json", "$defs": {"N": {"$anchor": "n", "const": 7}}}),
        ("age.json", {"$id": "age.json", "$ref": "#/$defs/Other", "$defs": {"Other": {"const": 7}}}),
        ("age.json", {"$id": "age.json", "$ref": "#/$defs/Age/$defs/N", "$defs": {"N": {"const": 7}}}),
    ],
)
def test_anchor_and_id_references_are_resolved(reference, definition):
    schema = make_closed_object(age={"$ref": reference}) | {
        "$id": "https://example.com/a/root.json",
        "$defs": {"Other": {"$anchor": "n", "const": 8}, "Age": definition},
    }
    assert [age for age in (7, 8) if accepts_text(f'{{"age": {age}}}', json_schema=schema)] == [7]


@pytest.mark.parametrize(
    "schema", [make_closed_object(a={"$ref": "other.json#/a"}), {"$ref": "other.json", "$defs": {}}]
)
def test_external_reference_is_ignored_only_in_non_strict_tool(schema):
    assert feed_constraint([], tools=[make_tool("f", schema)])["ignored"] == ["$ref"]
    with pytest.raises(InvalidRequestError, match="expected a reference into this schema"):
        feed_constraint([], tools=[make_tool("f", schema, strict=True)])


def test_annotation_only_schema_accepts_any_value():
    assert accepts_text("[1]", json_schema={"title": "Any", "description": "Any value."})


def test_prefill_is_rejected_when_it_violates_schema():
    options = {"json_schema": AGE_SCHEMA, "continues_prefill": True}
    with pytest.raises(InvalidRequestError, match="violates the schema at byte 8"):
        feed_constraint([], prefill='{"age": 8', **options)
    for prefill in ("[Answer] ", '{"age": 7} or '):
        assert accepts_text('{"age": 7}', prefill=prefill, **options)
