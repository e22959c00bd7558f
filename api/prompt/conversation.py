"""A chat as every API describes it, and the readers that the APIs share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from kapitsad.api.errors import BadField
from kapitsad.api.fields import Fields, Json, load_json

Role = Literal["system", "user", "assistant", "tool"]
PART_SEPARATOR = "\n\n"
_TOOL_NAME = re.compile(r'[^\s<>"]{1,256}')
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ATTACHMENTS = ("image", "audio", "video", "file", "document")


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Json


@dataclass
class Message:
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""
    """The call that a tool message answers."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    strict: bool = False
    path: str = "tools"
    """Where the request defines it, for errors."""


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"
    """auto, none or required."""
    names: Sequence[str] | None = None
    """The only tools that may be called."""
    parallel: bool = True


@dataclass(frozen=True)
class AnswerSchema:
    schema: Json
    path: str


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    answer_schema: AnswerSchema | None = None
    thinking: bool = True
    effort: str | None = None
    preserve_thinking: bool | None = None
    """None leaves this, like the effort, to the template."""
    answer_start: str = ""
    """Text that the reply continues."""

    def callable_tools(self) -> list[Tool]:
        names = self.tool_choice.names
        if not self.tools or self.tool_choice.mode == "none":
            return []
        if unknown := set(names or ()) - {tool.name for tool in self.tools}:
            raise BadField("tool_choice", f"names {min(unknown)!r}, which is not among the tools")
        return [tool for tool in self.tools if names is None or tool.name in names]


def join_parts(*parts: str) -> str:
    return PART_SEPARATOR.join(part for part in parts if part)


def part_text(part: Fields) -> str:
    """History is resent every turn, so a part that the model cannot read is noted or skipped, and never refused."""
    kind = part.text("type", "text")
    if kind in ("text", "input_text", "output_text", "summary_text", "reasoning_text"):
        return part.text("text", "")
    if kind == "refusal":
        return part.text("refusal", "")
    if kind == "document" and part.child("source").get("type") == "text":
        return part.child("source").text("data", "")
    if kind == "search_result":
        return read_text(part, "content")
    noun = next((noun for noun in _ATTACHMENTS if noun in kind.split("_")), None)
    return f"[{noun} omitted: this model reads only text]" if noun else ""


def read_parts(holder: Fields, name: str) -> list[Fields]:
    """A string counts as one text part."""
    content = holder.get(name)
    if isinstance(content, str):
        return [Fields({"type": "text", "text": content})]
    if content is not None and not isinstance(content, list):
        raise holder.bad(name, "must be a string or an array of parts")
    return holder.children(name)


def read_text(holder: Fields, name: str) -> str:
    return join_parts(*map(part_text, read_parts(holder, name)))


def read_system(holder: Fields, name: str) -> Message:
    # Claude Code's billing line changes between requests, and would spoil the prefix cache from the first token.
    parts = (_BILLING_LINE.sub("", part_text(part)) for part in read_parts(holder, name))
    return Message("system", join_parts(*parts))


def decode_arguments(arguments: object) -> Json:
    """A past call's arguments. The model may have written them badly, so they are kept whatever they are."""
    if isinstance(arguments, str):
        try:
            arguments = load_json(arguments.strip() or "{}", strict=False)
        except ValueError:
            return {"arguments": arguments}
    if isinstance(arguments, dict):
        return arguments
    return {} if arguments is None else {"arguments": arguments}


def read_tool(definition: Fields, schema_field: str) -> Tool:
    name = definition.required_text("name")
    if not _TOOL_NAME.fullmatch(name):
        raise definition.bad("name", "must be 1 to 256 characters, without spaces, quotes or angle brackets")
    return Tool(
        name,
        definition.text("description", ""),
        definition.child(schema_field).values or {"type": "object", "properties": {}},
        definition.flag("strict", False),
        definition.path_of(schema_field),
    )


def read_answer_schema(answer_format: Fields, holder: Fields) -> AnswerSchema | None:
    """`holder` has the schema, if the format's type calls for one."""
    kind = answer_format.one_of("type", ("text", "json_object", "json_schema"), "text")
    if kind == "json_schema":
        holder.require("schema")
        return AnswerSchema(holder.child("schema").values, holder.path_of("schema"))
    return AnswerSchema({"type": "object"}, answer_format.path) if kind == "json_object" else None


def effort_thinks(effort: str | None) -> bool:
    return effort not in ("none", "minimal")
