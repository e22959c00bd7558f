"""What a request may demand of its answer, in each API's words and in those of vLLM, SGLang and llama.cpp."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kapitsad.api.config import MAX_GRAMMAR_CHARS, MAX_SCHEMA_VALUES
from kapitsad.api.fields import Fields, Json, check_marks, load_json

Notation = Literal["regex", "choice", "grammar"]


@dataclass(frozen=True)
class AnswerSchema:
    schema: Json
    path: str
    strict: bool = False
    description: str = ""


@dataclass(frozen=True)
class AnswerGrammar:
    notation: Notation
    texts: Sequence[str]
    """The choices, or else one text: a regular expression, or a grammar in GBNF or Lark."""
    path: str


Answer = AnswerSchema | AnswerGrammar
_ANY_OBJECT = {"type": "object"}
_AT_THE_TOP = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}


def read_answer(body: Fields, answer_format: Fields, *, strict: bool = False) -> Answer | None:
    """`answer_format` is the API's own field, which wins over the others unless it asks only for some JSON."""
    own = _read_format(answer_format, strict)
    answers = [*([own] if own else []), *_read_others(body)]
    answers.sort(key=lambda answer: isinstance(answer, AnswerSchema) and answer.schema is _ANY_OBJECT)
    for answer in answers[1:]:
        body.remarks.ignored(answer.path)
    return answers[0] if answers else None


def _read_format(answer_format: Fields, strict: bool) -> Answer | None:
    kind = answer_format.one_of("type", ("text", "json_object", "json_schema", "regex", "grammar"), "text")
    if kind in ("regex", "grammar"):
        answer_format.require(kind)
        return _read(answer_format, kind, kind)
    holder = answer_format.child("json_schema") if "json_schema" in answer_format else answer_format
    if kind == "json_schema" or (kind == "json_object" and "schema" in holder):
        holder.require("schema")
        schema, path = holder.child("schema").values, holder.path_of("schema")
        return AnswerSchema(schema, path, holder.flag("strict", strict), holder.text("description", ""))
    return AnswerSchema(_ANY_OBJECT, answer_format.path) if kind == "json_object" else None


def _read_others(body: Fields) -> Iterator[Answer]:
    nested = body.watched_child("structured_outputs")
    for holder in (body, nested):
        if holder.get("structural_tag"):
            raise holder.bad("structural_tag", "is not supported: use 'tools' with 'strict', or a grammar")
    asked = [(nested, kind, kind) for kind in ("json", "regex", "choice", "grammar")]
    for holder, name, kind in [*asked, *((body, name, kind) for name, kind in _AT_THE_TOP.items())]:
        if holder.get(name) not in (None, "", []):
            yield _read(holder, name, kind)
    if nested.flag("json_object", False):
        yield AnswerSchema(_ANY_OBJECT, nested.path_of("json_object"))


def _read(holder: Fields, name: str, kind: str) -> Answer:
    path = holder.path_of(name)
    if kind == "json":
        if not isinstance(text := holder.get(name), str):
            return AnswerSchema(holder.child(name).values, path)
        check_marks([text.encode()])
        try:
            return AnswerSchema(Fields(load_json(text), path).values, path)
        except ValueError as error:
            raise holder.bad(name, f"cannot be read as JSON: {error}") from None
    texts = holder.array(name, MAX_SCHEMA_VALUES) if kind == "choice" else [holder.required_text(name)]
    if not all(isinstance(text, str) for text in texts):
        raise holder.bad(name, "must hold strings")
    if sum(map(len, texts)) > MAX_GRAMMAR_CHARS:
        raise holder.bad(name, f"must have at most {MAX_GRAMMAR_CHARS} characters")
    return AnswerGrammar("choice" if kind == "choice" else "regex" if kind == "regex" else "grammar", texts, path)
