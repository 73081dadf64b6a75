"""JSON Schemas that can be enforced: as libraries write them, and drawn at random."""

import datetime
import enum
import ipaddress
import random
import uuid
from typing import Annotated, Any, Literal

from pydantic import UUID4, Base64Bytes, Base64UrlBytes, BaseModel, Field, HttpUrl, IPvAnyAddress


class Colour(enum.Enum):
    RED = "red"
    SKY = 'sky "blue"/é'


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=99.5)


class Owner(BaseModel):
    """Keeps a pet."""

    name: str = Field(min_length=2, max_length=8, description="Given name")
    code: str = Field(pattern=r"^[A-Z][a-z]*$", max_length=5)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colour: Colour = Colour.RED
    nickname: str | None = None
    spot: tuple[int, bool]


class Record(BaseModel):
    day: datetime.date
    moment: datetime.datetime
    key: uuid.UUID
    host: ipaddress.IPv4Address
    counts: dict[Colour, int]
    extra: dict[str, Any]


class Link(BaseModel):
    url: HttpUrl


class Tree(BaseModel):
    value: int
    children: list["Tree"] = Field(max_length=2)


class Session(BaseModel):
    key: UUID4
    peer: IPvAnyAddress
    secret: Base64Bytes
    token: Base64UrlBytes


class Zero(BaseModel):
    kind: Literal["zero"] = "zero"


class Successor(BaseModel):
    """A union whose tags have defaults, and which holds itself."""

    kind: Literal["successor"] = "successor"
    of: Annotated["Zero | Successor", Field(discriminator="kind")]


MODELS = [Owner, Record, Tree, Session, Successor]

SAFE = 2**53 - 1
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
        "mail": {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
            r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        },
        "again": {"$ref": "#/properties/count"},
        "pair": {"type": "array", "items": [{"type": "null"}, {"const": 1.5}], "minItems": 2},
        "map": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    },
    "required": ["count", "mail", "again", "pair", "map"],
    "additionalProperties": False,
}

# Left to itself, xgrammar would give an invalid answer to each of these, or only an empty one.
AWKWARD = [
    {},
    {"type": "object"},
    {"type": "array", "minItems": 1},
    {"type": "object", "required": ["unnamed"], "additionalProperties": {"type": "boolean"}},
    {"type": "string", "minLength": 6, "maxLength": 6},
    {"type": "string", "pattern": "^é.[^a]\\S$"},
    {"type": "string", "pattern": "^[\\^_]{2}-|x\\.y$", "maxLength": 6},
    {"type": "string", "pattern": r"^x(\.\d{1,9})?y$"},
    {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
    {"type": "integer", "enum": [1, "1", 2.5]},
    {"minimum": 2.5, "exclusiveMaximum": 7, "anyOf": [{"type": "integer"}, {"type": "null"}]},
    {"$ref": "#/$defs/a%20b", "maximum": 3, "$defs": {"a b": {"type": "integer", "minimum": 0}}},
    {
        "allOf": [
            {"type": "object", "properties": {"a": {"type": "number"}}, "required": ["a"]},
            {"properties": {"a": {"type": "integer"}, "b": {"const": "x"}}, "required": ["b"]},
        ]
    },
    {"allOf": [{"properties": {"a": {"type": "null"}}}], "unevaluatedProperties": False},
    {"type": "object", "patternProperties": {"^n.$": {"type": "null"}}, "minProperties": 1},
    {"oneOf": [{"type": "string"}, {"enum": [1, 2]}, {"const": 3}, {"type": "array"}]},
]


def random_schema(rng: random.Random, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    low = rng.randrange(-300, 300)
    scalars = [
        {"type": rng.sample(["string", "integer", "number", "boolean", "null"], rng.randint(1, 2))},
        {"type": "string", "minLength": rng.randrange(3), "maxLength": rng.randint(3, 9)},
        {"type": "string", "pattern": rng.choice([r"^\d{2,4}(-[a-f]+)?$", r"^(on|off)\s\S$"])},
        {"type": "string", "format": rng.choice(["date", "ipv4", "ipv6", "uuid"])},
        {"type": "integer", "exclusiveMinimum": low, "maximum": low + rng.randint(1, 2000)},
        {"type": "integer", "minimum": low, "maximum": low + 50, "multipleOf": rng.randint(2, 9)},
        {"type": "number", "minimum": low / 7, "exclusiveMaximum": low / 7 + 10 * rng.random()},
        {"enum": rng.sample(["a", "", "日本", 'q"\\\n', 0, -1.25, None, True, [1], {"k": 2}], 3)},
    ]
    kind = rng.randrange(4 if depth == 0 else 8) if depth < 3 else -1
    if kind in (0, 1):
        names = rng.sample(["id", "name", "type", "title", "$ref", "a b", "é", 'say "x"'], 3)
        return {
            "type": "object",
            "properties": {name: inner() for name in names},
            "required": names[: rng.randint(0, 3)],
        } | rng.choice([{}, {"additionalProperties": False}, {"maxProperties": 3}])
    if kind == 2:
        prefix = {"prefixItems": [inner()]} if rng.random() < 0.3 else {}
        return {"type": "array", "items": inner(), "minItems": low % 3, "maxItems": 3} | prefix
    return {"anyOf": [inner(), inner()]} if kind == 3 else rng.choice(scalars)
