"""The limits on a schema that is to be enforced."""

from typing import Any

from kapitsad.api.config import MAX_PATTERN_PROPERTIES, MAX_REFERENCE_DEPTH, MAX_SCHEMA_VALUES
from kapitsad.api.fields import Json
from kapitsad.api.grammar.matcher import GrammarError


def check_size(schema: Json) -> None:
    """llguidance compiles by recursion, and a stack overflow there would kill the process."""
    reference_depths: dict[str, int] = {}
    pending: list[tuple[Any, int]] = [(schema, 1)]
    for _ in range(MAX_SCHEMA_VALUES):
        value, depth = pending.pop()
        if isinstance(value, dict) and isinstance(reference := value.get("$ref"), str):
            reference_depths[reference] = max(depth, reference_depths.get(reference, 0))
        patterns = value.get("patternProperties") if isinstance(value, dict) else None
        if isinstance(patterns, dict) and len(patterns) > MAX_PATTERN_PROPERTIES:  # every pair of them is compared
            raise GrammarError(f"it has more than {MAX_PATTERN_PROPERTIES} patternProperties in one object")
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        pending += ((item, depth + 1) for item in items)
        if not pending:
            break
    if pending:
        raise GrammarError(f"it holds more than {MAX_SCHEMA_VALUES} values")
    if sum(reference_depths.values()) > MAX_REFERENCE_DEPTH:
        raise GrammarError(f"its references could nest more than {MAX_REFERENCE_DEPTH} levels deep")
