"""Ordinary schemas: generated with pydantic, and written in the manner of zod and MCP servers."""

import datetime
import decimal
import enum
import functools
import ipaddress
import operator
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field, create_model

from tests.api.schemas import record


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Point(NamedTuple):
    x: int
    y: bool


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "hound"] = "dog"


class Number(BaseModel):
    op: Literal["number"]
    value: bool


class Negation(BaseModel):
    op: Literal["not"]
    of: Annotated["Number | Negation", Field(discriminator="op", description="What is negated.")]


class Folder(BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    parent: "Folder | None" = Field(None, description="The one above.")


def union_of_levels(levels, variants):
    inner = bool
    for level in range(levels):
        models = [
            create_model(f"Level{level}Variant{n}", tag=(Literal[f"v{n}"], ...), inner=(inner, ...))
            for n in range(variants)
        ]
        inner = Annotated[functools.reduce(operator.or_, models), Field(discriminator="tag")]
    return inner


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
TYPES = [
    *(int, float, bool, str, bytes, None, Any, Colour, Point, Cat, Folder, Negation, Pet, list[Pet], Pet | None),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, decimal.Decimal, pathlib.Path),
    *(uuid.UUID, pydantic.UUID4, pydantic.Base64Str, pydantic.AnyUrl, pydantic.HttpUrl, pydantic.SecretStr),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, pydantic.ByteSize, pydantic.JsonValue),
    *(pydantic.PositiveInt, pydantic.NegativeFloat, pydantic.FilePath, pydantic.Json[list[int]], complex),
    *(list[int], tuple[int, str], tuple[bool, ...], dict[str, bool], dict[Colour, int], dict[uuid.UUID, bool]),
    *(dict[int, Cat], Literal[1, "1", None], int | str | None, list[list[Colour]], union_of_levels(4, 12)),
    Annotated[int, Field(ge=0, le=2**31, multiple_of=86400)],
    Annotated[float, Field(gt=0, lt=1, multiple_of=0.25)],
    Annotated[str, Field(min_length=2, max_length=5, pattern=r"^\w+$")],
    Annotated[list[bool], Field(min_length=1, max_length=3, deprecated=True, examples=[[True]])],
    Annotated[dict[str, bool], Field(min_length=1, max_length=1)],
    dict[Annotated[str, Field(pattern="^[a-c]$")], bool],
    dict[Annotated[str, Field(max_length=3)], bool],
]
PYDANTIC = [create_model("Holder", value=(kind, ...)).model_json_schema() for kind in TYPES]

SAFE = 2**53 - 1
BOOLEAN, TEXT = {"type": "boolean"}, {"type": "string"}
ZOD_VALUES = [
    {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
    {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
    {"type": "object", "propertyNames": TEXT, "additionalProperties": BOOLEAN},
    {
        "type": "object",
        "propertyNames": {**TEXT, "enum": ["a", "b"]},
        "additionalProperties": BOOLEAN,
        "required": ["a"],
    },
    {**TEXT, "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-c.]{1,4}@[a-c]{1,3}\.[a-z]{2}$"},
    {**TEXT, "format": "starts_with", "pattern": "^ab.*"},
    {**TEXT, "allOf": [{"pattern": "^ab"}, {"pattern": "^.{3}$"}]},
    {**TEXT, "pattern": r"^(?=.*[0-9])[a-c0-9]{2}$"},
    {**TEXT, "format": "base64", "contentEncoding": "base64"},
    {"type": "array", "items": [BOOLEAN, {"const": 1}], "additionalItems": False, "minItems": 2},
    {"anyOf": [{"not": {}}, BOOLEAN]},
    {"oneOf": [record(kind={**TEXT, "const": "a"}), record(kind={**TEXT, "const": "b"}, size=BOOLEAN)]},
    {"oneOf": [BOOLEAN, {"type": "array", "items": BOOLEAN}, {"type": "null"}]},
    {"allOf": [{"type": "object", "properties": {name: BOOLEAN}, "required": [name]} for name in "ab"]},
    {"anyOf": [{"$ref": "#"}, {"type": "null"}], "default": None, "readOnly": True},
    {"type": ["string", "null"], "enum": ["x", None], "nullable": True, "x-order": 1},
    {"type": "integer", "format": "uint32", "minimum": 0.0},
    {"type": "array", "items": BOOLEAN, "uniqueItems": False},
]
ZOD = [record(value=value) for value in ZOD_VALUES]
MCP = [
    {"type": "object", "properties": {}},
    {"type": "object", "properties": {"a": BOOLEAN, "b": {"$ref": "#/properties/a"}}, "required": ["b"]},
    record(at={"$ref": "#/definitions/a%20b"}) | {"definitions": {"a b": BOOLEAN}},
    record(at={"$ref": "#flag"}) | {"$defs": {"x": {"$anchor": "flag", **BOOLEAN}}},
    {"$ref": "#/$defs/top", "$defs": {"top": record(a=BOOLEAN)}},
    record(**{"a>b": BOOLEAN, "a": TEXT, "$ref": BOOLEAN, "type": {"enum": ["</parameter>", "x"]}}),
    {"type": "object", "properties": {f"p{n}": BOOLEAN for n in range(600)}, "additionalProperties": False},
]
ENFORCEABLE = [*PYDANTIC, *ZOD, *MCP]

UNENFORCEABLE = [
    (create_model("Holder", value=(set[bool], ...)).model_json_schema(), "uniqueItems", "#/properties/value"),
    (record(a={**TEXT, "pattern": r"^a(?!b)[a-c]$"}), "pattern", "#/properties/a"),
    (record(a={**TEXT, "pattern": r"^(a)\1$"}), "pattern", "#/properties/a"),
    (record(a={"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf", "#/properties/a"),
    (record(a={"not": {"const": 1}}), "not", "#/properties/a"),
    (record(a={"type": "int"}), "type", "#/properties/a"),
    (record(a={"const": 2**64 + 1}), "const", "#/properties/a"),
    (record(a={"$ref": "other.json"}), "$ref", "#/properties/a"),
    (record(a={"$ref": "#"}), "$ref", "#/properties/a"),
    (record(a={"type": "integer", "minimum": 3, "maximum": 1}), "maximum", "#/properties/a"),
    (record(a=BOOLEAN) | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, "if", "#"),
    (
        record(a={"type": "object", "properties": dict.fromkeys("abc", BOOLEAN), "minProperties": 2}),
        "minProperties",
        "#/properties/a",
    ),
]
"""Each with the keyword and the path that stand in the way."""
