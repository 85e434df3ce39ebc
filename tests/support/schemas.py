"""JSON Schemas as pydantic, zod and MCP servers write them."""

import datetime
import enum
import functools
import ipaddress
import json
import re
import uuid
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, Literal

import jsonschema
from pydantic import BaseModel, Field

Json = Any


class Colour(enum.Enum):
    RED = "red"
    ODD = 'it\'s "ö"\n🍵'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: Annotated[float, Field(gt=0, lt=99.5)]


class Tree(BaseModel):
    label: Annotated[str, Field(min_length=1, max_length=3)]
    children: list["Tree"] = []


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colour: Colour | None = None
    corner: tuple[int, bool]
    stock: dict[Colour, Annotated[int, Field(multiple_of=5, gt=0)]] = {}
    notes: dict[str, float] = {}


class Record(BaseModel):
    day: datetime.date
    at: datetime.datetime
    id: uuid.UUID
    host: ipaddress.IPv4Address
    price: Annotated[str, Field(json_schema_extra={"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"})]
    takes: datetime.timedelta
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$", min_length=5, max_length=6)]


def make_closed_object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


ZOD = make_closed_object(
    mail={
        "type": "string",
        "format": "email",
        "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    },
    count={"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
    again={"$ref": "#/properties/count"},
    note={"anyOf": [{"not": {}}, {"type": ["string", "null"]}]},
    labels={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
    pair={"type": "array", "items": [{"const": "x"}, {"enum": [1, 2.5, None, [1], {"a": True}]}], "minItems": 2},
) | {"$schema": "http://json-schema.org/draft-07/schema#"}

MCP = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "A file"},
        "edits": {
            "type": "array",
            "minItems": 1,
            "items": make_closed_object(old={"type": "string"}, new={"type": "string"}),
        },
        "dry-run": {"type": "boolean", "default": False},
        "$top": {"type": "number", "minimum": 1, "maximum": 100, "format": "double"},
        "page size": {"type": "integer"},
        "extra": {},
    },
    "required": ["path", "edits"],
}

COMBINED = {
    "allOf": [
        {"properties": {"a": {"type": "integer", "minimum": 3}}, "required": ["a"]},
        {"properties": {"a": {"maximum": 5}, "b": {"enum": ["x", "yy", 7]}, "c": False}},
    ],
    "properties": {"b": {"type": "string", "minLength": 2}, "d": {"oneOf": [{"type": "null"}, {"type": "array"}]}},
    "type": "object",
    "minProperties": 2,
    "maxProperties": 2,
}

HOME = Home(pet=Dog(weight=5e-5), colour=Colour.ODD, corner=(-3, True), stock={Colour.RED: 15}, notes={"é": 1.5})
RECORD = Record.model_validate(
    {
        "day": "2024-02-29",
        "at": "1999-12-31T23:59:59.5+01:00",
        "id": uuid.UUID(int=1 << 100),
        "host": "10.0.0.255",
        "price": "-1.50",
        "takes": 90061,
        "code": "AB-12",
    }
)
TREE = Tree(label="🍵🍵🍵", children=[Tree(label="'", children=[Tree(label="\\")])])

# Maps a name to a schema and a valid instance.
SCHEMAS = {
    **{type(m).__name__: (m.model_json_schema(), m.model_dump(mode="json")) for m in (HOME, RECORD, TREE)},
    "zod": (ZOD, {"mail": "a.b@c.de", "count": 1, "again": 2, "note": None, "labels": {"": True}, "pair": ["x", [1]]}),
    "mcp": (MCP, {"path": "a\\b", "edits": [{"old": "'", "new": '"\n'}], "$top": 99.5, "extra": {"a": [None]}}),
    "combined": (COMBINED, {"a": 4, "b": "yy"}),
}


def _check_multiple_of(checker: Any, divisor: float, value: Json, _schema: Json) -> Iterator[Exception]:
    """Checks multipleOf in decimal. `jsonschema` divides doubles, so it rejects 19.99 as a multiple of 0.01."""
    if checker.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


@functools.cache
def _extend_with_exact_multiple_of(draft: Any) -> Any:
    return jsonschema.validators.extend(draft, {"multipleOf": _check_multiple_of})  # type: ignore[no-untyped-call]


def make_validator(schema: Json) -> Any:
    draft = _extend_with_exact_multiple_of(jsonschema.validators.validator_for(schema))
    return draft(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def extract_schema_keys(schema: Json) -> list[str]:
    return sorted(set(re.findall(r'"([\w$-]+)":', json.dumps(schema))) - {"type", "title", "properties", "required"})
