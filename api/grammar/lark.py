"""Write the grammar of a whole reply, in llguidance's Lark: free reasoning, then an answer or tool calls."""

import json
import re

from kapitsad.api.config import MAX_GRAMMAR_BYTES
from kapitsad.api.fields import Json
from kapitsad.api.formats.calls import FUNCTION_END, FUNCTION_START, PARAMETER_END, PARAMETER_START
from kapitsad.api.formats.parameters import Parameter, properties, required
from kapitsad.api.grammar.definitions import standalone
from kapitsad.api.grammar.forcing import NO_FORCING, may_force_too_much
from kapitsad.api.prompt.conversation import Tool
from kapitsad.api.prompt.vocabulary import Vocabulary
from kapitsad.api.reply.parser import ReplyForm

# With fixed spacing a model cannot loop on whitespace, and the punctuation and keys become forced tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
TOO_LONG = ""
"""Stands for a grammar whose text alone would be over the limit on memory."""
_MAX_CHARS = MAX_GRAMMAR_BYTES // 8
_ANY = "/(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Json) -> str:
    """The body of a rule, to the end of its line."""
    rule = "%json " + json.dumps({**schema, "x-guidance": _SPACING})
    return f"{rule}\n{NO_FORCING}" if may_force_too_much(schema) else rule


def alone(lark: str) -> str:
    """A grammar as llguidance takes it. Bare Lark would do, but for a client's text that looks like JSON."""
    return json.dumps({"grammars": [{"lark_grammar": lark}]})


class ReplyGrammar:
    """The schemas of the strict tools in its form must have been rewritten."""

    def __init__(self, vocabulary: Vocabulary, form: ReplyForm) -> None:
        self._control_tokens = vocabulary.control_tokens
        self._form = form
        self._rules: dict[str, str] = {}
        self._chars = 0

    def write(self, answer: Json | str | None, *, must_call: bool) -> str:
        """`answer` is a rewritten schema, or a whole grammar in Lark, which keeps its rules' names to itself."""
        form, answers, others = self._form, [], []
        if isinstance(answer, str):
            answers.append("@answer")
            others.append({"name": "answer", "lark_grammar": answer})
        elif answer is not None:
            answers.append(self._rule(json_rule(answer)))
        if form.tools:
            start, end = form.call_style.markers
            call = self._rule(f"({' | '.join(map(self._call, form.tools))}) {self._literal(end)}")
            if must_call or answers:
                first = f"{self._literal(start)} {call}"
                answers.append(f'{first} ("\\n" {first})*' if form.parallel_calls else first)
            else:
                answers.append(f"({self._text_through(start)} {call})* {self._text_without(start)}")
        if self._chars > _MAX_CHARS:
            return TOO_LONG
        top = f"start: {self._reasoning()} ({' | '.join(answers)})"
        lark = "\n".join([top, *(f"{name}: {body}" for body, name in self._rules.items())])
        if any(tool.strict and may_force_too_much(tool.parameters) for tool in form.tools):
            lark += f"\n{NO_FORCING}"  # XML writes names and plain strings outside any rule for JSON
        return json.dumps({"grammars": [{"lark_grammar": lark}, *others]})

    def _rule(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        self._chars += len(body)
        name = self._rules.setdefault(body, f"{prefix}_{len(self._rules)}{attributes}")
        return name.removesuffix(attributes)

    def _literal(self, text: str) -> str:
        """Grammar text never matches a control token, which must be named by its id."""
        present = [spelling for spelling in self._control_tokens if spelling in text]
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return " ".join(f"<[{self._control_tokens[p]}]>" if p in present else quoted(p) for p in parts if p)

    def _text_without(self, marker: str) -> str:
        return self._rule(f"{_ANY} & ~({_ANY} {quoted(marker)} {_ANY})", "TEXT")

    def _text_through(self, marker: str) -> str:
        if any(spelling in marker for spelling in self._control_tokens):
            return f"{self._text_without(marker)} {self._literal(marker)}"
        return self._rule(f"{_ANY} {quoted(marker)}", attributes="[lazy]")

    def _reasoning(self) -> str:
        think, thinking = self._form.think, self._form.thinking
        if think is None or thinking == "closed":
            return ""
        rest = f"{self._text_through(think.end)} /\\n{{1,2}}/?"
        return rest if thinking == "open" else f"({self._literal(think.start)} {rest})?"

    def _call(self, tool: Tool) -> str:
        """Every style but XML is written as JSON between the model's own markers."""
        if self._form.call_style.body == "xml":
            head, tail = quoted(f"\n{FUNCTION_START}{tool.name}>\n"), quoted(f"{FUNCTION_END}\n")
            return self._rule(f"{head} {self._xml_parameters(tool)} {tail}")
        schema = tool.parameters if tool.strict and tool.parameters else {"type": "object"}
        head, tail = quoted(f'\n{{"name": {quoted(tool.name)}, "arguments": '), quoted("}\n")
        return self._rule(f"{head} {self._rule(json_rule(schema))} {tail}")

    def _xml_parameters(self, tool: Tool) -> str:
        root = tool.parameters
        lists_nothing = root.keys().isdisjoint(("properties", "required"))
        if not tool.strict or (lists_nothing and root.get("additionalProperties") is not False):
            value = self._text_through(PARAMETER_END)
            return f'({quoted(PARAMETER_START)} /[^<>\\n]+/ ">\\n" {value} "\\n")*'
        listed, needed = properties(root), required(root)
        return " ".join(
            f'({quoted(f"{PARAMETER_START}{name}>")} "\\n" {self._xml_value(name, root)} "\\n")'
            + ("" if name in needed else "?")
            for name in dict.fromkeys([*listed, *needed])
            if listed.get(name) is not False
        )

    def _xml_value(self, name: str, root: Json) -> str:
        if self._chars > _MAX_CHARS:  # each parameter repeats the definitions that it needs
            return TOO_LONG
        parameter, end = Parameter.of(name, root), quoted(f"\n{PARAMETER_END}")
        if not parameter.is_bare_under_grammar:
            own = properties(root).get(name, root.get("additionalProperties", True))
            return f"{self._rule(json_rule(standalone(own, root)))} {end}"
        if parameter.literals is None:
            return self._text_through(PARAMETER_END)
        values = (quoted("null" if value is None else value) for value in parameter.literals)
        return f"{self._rule(' | '.join(values))} {end}"
