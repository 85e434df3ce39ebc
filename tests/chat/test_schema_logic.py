"""Tests conditionals, negation and name patterns: a strict schema accepts the same values as `jsonschema`."""

import itertools
import json
import random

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
)
from support.schemas import make_closed_object, make_validator

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, -1, 0, 2, 3, 2.5, "", "a", "b", "ab", "ba"]


def generate_instance(rng, depth=2):
    kind = rng.randrange(4 if depth else 1)
    if kind == 0:
        return rng.choice(SCALARS)
    items = [generate_instance(rng, rng.randrange(depth)) for _ in range(rng.randrange(4))]
    return items if kind == 1 else dict(zip(rng.sample([*NAMES, "c"], len(items)), items, strict=True))


def generate_schema(rng, depth=3):
    def generate_subschema():
        return generate_schema(rng, depth - 1)

    def sample_names():
        return rng.sample(NAMES, rng.randint(1, 2))

    leaf_generators = {
        "type": lambda: rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 3),
        "enum": lambda: [generate_instance(rng, 1) for _ in range(3)],
        "required": sample_names,
        "pattern": lambda: rng.choice(["^a", "a$", "^b?$"]),
        "multipleOf": lambda: rng.choice([2, 0.5]),
        "dependentRequired": lambda: {rng.choice(NAMES): sample_names()},
    }
    for name in ("minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems", "minProperties"):
        leaf_generators[name] = lambda: rng.randrange(3)
    nested_generators = dict.fromkeys(
        ("not", "if", "items", "additionalProperties", "propertyNames"), generate_subschema
    )
    nested_generators |= {
        name: lambda: [generate_subschema(), generate_subschema()]
        for name in ("oneOf", "anyOf", "allOf", "prefixItems")
    }
    nested_generators |= {
        name: lambda: {key: generate_subschema() for key in sample_names()}
        for name in ("properties", "dependentSchemas")
    }
    nested_generators["patternProperties"] = lambda: {
        key: generate_subschema() for key in rng.sample(["^a", "b$", "^(a|c)$"], 2)
    }
    generators = nested_generators if depth and rng.random() < 0.7 else leaf_generators
    schema = {name: generators[name]() for name in rng.sample(sorted(generators), rng.randint(1, 2))}
    if "if" in schema:
        schema |= {name: generate_subschema() for name in rng.sample(["then", "else"], rng.randint(1, 2))}
    if "properties" in schema or "patternProperties" in schema:
        schema.setdefault("additionalProperties", True)  # otherwise only listed properties are generated
    if "enum" not in schema:  # otherwise the type is inferred from the keywords
        schema.setdefault("type", ["null", "boolean", "number", "string", "array", "object"])
    return schema


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas_accept_exactly_valid_values(seed):
    rng = random.Random(seed)
    compiled_count = 0
    for _ in range(120):
        schema = generate_schema(rng)
        values = SCALARS + [generate_instance(rng) for _ in range(25)]
        valid = [value for value in values if make_validator(schema).is_valid(value)]
        try:
            accepted_values = [
                value
                for value in values
                if accepts_text(json.dumps(value), response_format=make_response_format(schema))
            ]
        except InvalidRequestError as error:
            assert not valid or "no value satisfies it" not in str(error), schema
        else:
            compiled_count += 1
            assert json.dumps(accepted_values) == json.dumps(valid), schema
            for text, _ in sample_outputs(
                seed, 3, NAMES, response_format=make_response_format(schema), continues_prefill=True
            ):
                make_validator(schema).validate(json.loads(text))
        if valid:
            assert accepts_text(json.dumps(valid), json_schema={"items": schema}), schema
    assert compiled_count > 60


SHAPE_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "number"} for name in ("radius", "width", "height")},
    "oneOf": [{"required": ["radius"]}, {"required": ["width", "height"]}],
}
CONDITIONAL_SCHEMA = make_closed_object(kind={"enum": list(range(20))}, size={"type": "integer"}) | {
    "allOf": [
        {"if": {"properties": {"kind": {"const": i}}}, "then": {"properties": {"size": {"minimum": i}}}}
        for i in range(20)
    ]
}
RECURSIVE_SCHEMA = {
    "oneOf": [
        {"type": "object", "properties": {"not": {"$ref": "#"}, "id": {}}, "required": ["not"]},
        {"type": "object", "properties": {"not": {"$ref": "#"}, "id": {}}, "required": ["id"]},
    ]
}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (
            SHAPE_SCHEMA,
            [{}, {"radius": 1}, {"radius": 1, "width": 1}, {"radius": 1, "width": 1, "height": 1}, {"width": 1}],
        ),
        (
            CONDITIONAL_SCHEMA,
            [{"size": 18, "kind": 19}, {"size": 19, "kind": 19}, {"kind": 0, "size": 0}, {"kind": 1, "size": 0}],
        ),
        (RECURSIVE_SCHEMA, [{"not": {"not": {"id": 1}}}, {"not": {"not": {"id": 1}, "id": 2}}, {"not": {}}]),
        ({"oneOf": [{"items": {"type": "string"}}, {"items": {"type": "null"}}]}, [[], ["a"], [None], [None, "a"], 1]),
        ({"oneOf": [{"const": 1}, {"const": 1.0}, {"const": 2}, {"enum": ["a"]}, {"type": "string"}]}, [1, 2, "a", ""]),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"a": ["b"]}}, [{"a": 1}, {"b": 1}]),
    ],
)
def test_common_conditional_schemas_match_jsonschema(schema, values):
    valid = [value for value in values if make_validator(schema).is_valid(value)]
    assert [
        value for value in values if accepts_text(json.dumps(value), response_format=make_response_format(schema))
    ] == valid
    assert 0 < len(valid) < len(values)


def test_overlapping_one_of_is_rejected_when_strict_and_relaxed_otherwise():
    schema = {"type": "object", "oneOf": [{"properties": {name: {"type": "string"}}} for name in "ab"]}
    with pytest.raises(InvalidRequestError, match="a value can match two branches"):
        accepts_text("", response_format=make_response_format(schema))
    assert accepts_text('{"a": ""}', json_schema=schema)
    assert feed_constraint([], json_schema=schema)["ignored"] == ["oneOf"]


@pytest.mark.parametrize("property_count", [11, 30])
def test_exponential_conditions_are_ignored_and_other_keywords_enforced(property_count):
    names = [f"p{i}" for i in range(property_count)]
    schema = make_closed_object(a={"type": "null"}) | {"dependentRequired": {name: ["a"] for name in names}}
    schema["properties"] |= dict.fromkeys(names, True)
    assert feed_constraint([], json_schema=schema)["ignored"] == ["dependentRequired"]
    assert accepts_text('{"a": null}', json_schema=schema) and not accepts_text('{"a": 1}', json_schema=schema)


@pytest.mark.parametrize(
    "name_constraint", [{"propertyNames": {"pattern": "^[ab]é?$"}}, {"patternProperties": {"^[ab]é?$": {}}}]
)
def test_object_can_be_completed_when_property_names_are_finite(name_constraint):
    schema = name_constraint | {"type": "object", "minProperties": 4, "properties": {"aé": {"type": "null"}}}
    if "propertyNames" in name_constraint:
        schema["additionalProperties"] = True
    options = {"response_format": make_response_format(schema), "continues_prefill": True}
    samples = sample_outputs(0, 20, ["a", "b", "é"], **options)
    assert samples and all(sorted(json.loads(text)) == ["a", "aé", "b", "bé"] for text, _ in samples)
    for order in itertools.permutations(["a", "aé", "b", "bé"]):
        assert accepts_text(json.dumps(dict.fromkeys(order)), check_masks=True, **options)
    assert feed_constraint(['{"b": 1, "bé": 1, "', "b"], **options)["taken"] == 1
    with pytest.raises(InvalidRequestError, match="no value satisfies it"):
        accepts_text("", response_format=make_response_format(schema | {"minProperties": 5}))


def test_pattern_properties_constrain_tool_argument_names():
    schema = {"patternProperties": {"^x[- ]": {"type": "integer"}, "^s": {"type": "string"}}, "minProperties": 1}
    options = {"tools": [make_tool("f", schema, strict=True)], "tool_choice": "required"}
    assert accepts_text(f"{TOOL_CALL_START}[f(x-a=1, s='')]{TOOL_CALL_END}", check_masks=True, **options)
    for arguments in ("x-a=''", "y=1", "s='', s=''"):
        assert not accepts_text(f"{TOOL_CALL_START}[f({arguments})]{TOOL_CALL_END}", **options)
    for template in ("", "<function="):
        words = ["<tool_call>", "</tool_call>", "\n</parameter>", "</function>", ">", "\n"] if template else []
        calls = [
            call
            for _, output in sample_outputs(1, 20, words, template=template, **options)
            for call in output["tool_calls"]
        ]
        assert calls
        for call in calls:
            make_validator(schema).validate(call["arguments"])
