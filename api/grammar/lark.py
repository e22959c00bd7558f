"""Write the grammar of a whole reply, in llguidance's Lark: free reasoning, then a JSON answer or tool calls."""

import json
import re
from typing import Any

from kapitsad.api.config import MAX_PATTERN_PROPERTIES, MAX_REFERENCE_DEPTH, MAX_SCHEMA_VALUES
from kapitsad.api.fields import Json
from kapitsad.api.formats.calls import FUNCTION_END, FUNCTION_START, PARAMETER_END, PARAMETER_START
from kapitsad.api.formats.parameters import Parameter, properties, required, resolved
from kapitsad.api.grammar.matcher import GrammarError
from kapitsad.api.prompt.conversation import Tool
from kapitsad.api.prompt.vocabulary import Vocabulary
from kapitsad.api.reply.parser import ReplyForm

# With fixed spacing a model cannot loop on whitespace, and the punctuation and keys become forced tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
# An XML call is checked one parameter at a time.
_WHOLE_OBJECT_RULES = (
    *("anyOf", "oneOf", "allOf", "not", "if", "enum", "const"),
    *("minProperties", "maxProperties", "patternProperties", "dependentRequired", "dependentSchemas"),
)
_ANY = "/(?s:.*)/"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _check_size(schema: Json) -> None:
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


def json_rule(schema: Json, *, lenient: bool = False) -> str:
    _check_size(schema)
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING | (_LENIENT if lenient else {})})


class ReplyGrammar:
    def __init__(self, vocabulary: Vocabulary, form: ReplyForm) -> None:
        self._control_tokens = vocabulary.control_tokens
        self._form = form
        self._rules: dict[str, str] = {}

    def lark(self, answer_schema: Json | None, *, must_call: bool, lenient_tools: frozenset[str]) -> str:
        """`lenient_tools` may have keywords that cannot be enforced, which are then ignored."""
        form = self._form
        answers = [self._rule(json_rule(answer_schema))] if answer_schema is not None and not must_call else []
        if form.tools:
            start, end = form.call_style.markers
            bodies = " | ".join(self._call(tool, tool.name in lenient_tools) for tool in form.tools)
            call = self._rule(f"({bodies}) {self._literal(end)}")
            if must_call or answers:
                first = f"{self._literal(start)} {call}"
                answers.append(f'{first} ("\\n" {first})*' if form.parallel_calls else first)
            else:
                answers.append(f"({self._text_through(start)} {call})* {self._text_without(start)}")
        top = f"start: {self._reasoning()} ({' | '.join(answers)})"
        return "\n".join([top, *(f"{name}: {body}" for body, name in self._rules.items())])

    def _rule(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        name = self._rules.setdefault(body, f"{prefix}_{len(self._rules)}{attributes}")
        return name.removesuffix(attributes)

    def _literal(self, text: str) -> str:
        """Grammar text never matches a control token, which must be named by its id."""
        present = [spelling for spelling in self._control_tokens if spelling in text]
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return " ".join(f"<[{self._control_tokens[p]}]>" if p in present else _quoted(p) for p in parts if p)

    def _text_without(self, marker: str) -> str:
        return self._rule(f"{_ANY} & ~({_ANY} {_quoted(marker)} {_ANY})", "TEXT")

    def _text_through(self, marker: str) -> str:
        if any(spelling in marker for spelling in self._control_tokens):
            return f"{self._text_without(marker)} {self._literal(marker)}"
        return self._rule(f"{_ANY} {_quoted(marker)}", attributes="[lazy]")

    def _reasoning(self) -> str:
        think, thinking = self._form.think, self._form.thinking
        if think is None or thinking == "closed":
            return ""
        rest = f"{self._text_through(think.end)} /\\n{{1,2}}/?"
        return rest if thinking == "open" else f"({self._literal(think.start)} {rest})?"

    def _call(self, tool: Tool, lenient: bool) -> str:
        """Every style but XML is written as JSON between the model's own markers."""
        if self._form.call_style.body == "xml":
            head, tail = _quoted(f"\n{FUNCTION_START}{tool.name}>\n"), _quoted(f"{FUNCTION_END}\n")
            return self._rule(f"{head} {self._xml_parameters(tool, lenient)} {tail}")
        schema = {"type": "object", **tool.parameters} if tool.strict else {"type": "object"}
        head, tail = _quoted(f'\n{{"name": {_quoted(tool.name)}, "arguments": '), _quoted("}\n")
        return self._rule(f"{head} {self._rule(json_rule(schema, lenient=lenient))} {tail}")

    def _xml_parameters(self, tool: Tool, lenient: bool) -> str:
        root = resolved(tool.parameters, tool.parameters)
        lists_nothing = root.keys().isdisjoint(("properties", "required"))
        is_open = lists_nothing and root.get("additionalProperties") is not False
        unchecked = [key for key in _WHOLE_OBJECT_RULES if key in root]
        if is_open and root.get("additionalProperties") not in (None, True, {}):
            unchecked.append("additionalProperties")
        if tool.strict and unchecked and not lenient:
            raise GrammarError(f"{unchecked[0]} at the top of a tool's schema is not supported in this model's calls")
        if not tool.strict or is_open:
            value = self._text_through(PARAMETER_END)
            return f'({_quoted(PARAMETER_START)} /[^<>\\n]+/ ">\\n" {value} "\\n")*'
        _check_size(tool.parameters)
        needed = required(tool.parameters)
        return " ".join(
            f'({_quoted(f"{PARAMETER_START}{name}>")} "\\n" {self._xml_value(name, tool.parameters, lenient)} "\\n")'
            + ("" if name in needed else "?")
            for name in dict.fromkeys([*properties(tool.parameters), *needed])
        )

    def _xml_value(self, name: str, root: Json, lenient: bool) -> str:
        parameter, end = Parameter.of(name, root), _quoted(f"\n{PARAMETER_END}")
        if not parameter.is_bare_under_grammar:
            own = properties(root).get(name, {})
            schema: Json = {"allOf": [_rebased(own)]}
            if schema["allOf"] != [own]:
                schema["$defs"] = {"root": _rebased(root)}
            return f"{self._rule(json_rule(schema, lenient=lenient))} {end}"
        if parameter.literals is None:
            return self._text_through(PARAMETER_END)
        return f"({' | '.join(_quoted('null' if value is None else value) for value in parameter.literals)}) {end}"


def _rebased(schema: Any) -> Any:
    """`schema`, for a document in which its root has moved to $defs/root."""
    if isinstance(schema, list):
        return [_rebased(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value) for key, value in schema.items() if not (key == "$id" and isinstance(value, str))}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved
