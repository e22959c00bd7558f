"""What each of JSON Schema's keywords means to a grammar. One that is not named here is an annotation."""

from collections.abc import Callable
from typing import Any

from kapitsad.api.fields import Json

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""Those that llguidance enforces."""
_EXACT_INTEGERS = 2**53
_WIDEST_BOUND = 10**18


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**63 and value == int(value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_exact(value: Any) -> bool:
    """llguidance holds every number as a double."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return all(map(_is_exact, items)) if items is not None else not _is_number(value) or abs(value) <= _EXACT_INTEGERS


def _is_type(value: Any) -> bool:
    return value in TYPES or (isinstance(value, list) and bool(value) and all(kind in TYPES for kind in value))


COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
PLAIN: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "const": _is_exact,
    "enum": lambda value: isinstance(value, list) and _is_exact(value),
    "required": lambda value: isinstance(value, list) and all(isinstance(name, str) for name in value),
    "multipleOf": lambda value: _is_number(value) and 0 < value <= _EXACT_INTEGERS,
    **dict.fromkeys(COUNTS, _is_count),
    **dict.fromkeys(BOUNDS[:2], _is_number),
    **dict.fromkeys(BOUNDS[2:], lambda value: isinstance(value, int | float)),  # true and false are draft 4's
}
"""The keywords that hold no schema and are passed on, each with the test of a usable value."""

COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
STRUCTURAL = (
    *("properties", "patternProperties", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
)


def _needs_only_required(value: Any, schema: Json) -> bool:
    required = schema.get("required")
    return isinstance(value, dict) and all(
        needs in (True, {}, [])
        or (isinstance(needs, list) and isinstance(required, list) and all(name in required for name in needs))
        for needs in value.values()
    )


UNSUPPORTED: dict[str, Callable[[Any, Json], bool]] = {
    "uniqueItems": lambda value, schema: value is False or schema.get("maxItems") in (0, 1),
    "not": lambda value, schema: value is False,
    "if": lambda value, schema: all(schema.get(branch, True) in (True, {}) for branch in ("then", "else")),
    "contains": lambda value, schema: schema.get("minContains") == 0 and "maxContains" not in schema,
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), _needs_only_required),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), lambda value, schema: False),
}
"""The keywords that no grammar follows, each with the test of a use that rules nothing out."""

CONSTRAINING = frozenset((*PLAIN, *COMBINING, *STRUCTURAL, *UNSUPPORTED, "pattern", "format"))


def plain_value(keyword: str, value: Any) -> Any:
    """A bound at the edge of a float's range, as Rust and Java emit, is drawn in to what llguidance can write."""
    if keyword in COUNTS:
        return int(value)
    if keyword in BOUNDS and abs(value) > 2**63 and (value > 0) == keyword.endswith("aximum"):
        return _WIDEST_BOUND if value > 0 else -_WIDEST_BOUND
    return value
