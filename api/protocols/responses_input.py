"""Read a request to OpenAI's Responses API."""

from dataclasses import dataclass, replace

from kapitsad.api.config import MAX_MESSAGES, MAX_TOOLS
from kapitsad.api.fields import Fields
from kapitsad.api.prompt.conversation import (
    Call,
    Conversation,
    Message,
    Tool,
    ToolChoice,
    decode_arguments,
    effort_thinks,
    join_parts,
    read_answer_schema,
    read_system,
    read_text,
    read_tool,
)

_CUSTOM_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Offered:
    """The model sees only plain functions. This is how the client knows one of them."""

    tool: Tool
    name: str
    namespace: str | None
    custom: bool


def read_tools(holder: Fields, namespace: str | None = None) -> list[Offered]:
    """Hosted tools are left out."""
    offered = []
    for entry in holder.children("tools", MAX_TOOLS):
        kind = entry.text("type", "function")
        if kind == "namespace":
            offered += read_tools(entry, entry.required_text("name"))
        elif kind in ("function", "custom"):
            tool = read_tool(entry, "parameters")
            if kind == "custom":
                grammar = entry.child("format").text("definition", "")
                description = join_parts(tool.description, grammar and f"The input follows this grammar:\n{grammar}")
                tool = replace(tool, description=description, parameters=_CUSTOM_SCHEMA)
            flat = replace(tool, name=_flat_name(namespace, tool.name))
            offered.append(Offered(flat, tool.name, namespace, kind == "custom"))
    if len(offered) > MAX_TOOLS:
        raise holder.bad("tools", f"must have at most {MAX_TOOLS} items")
    return offered


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _called_name(item: Fields) -> str:
    return _flat_name(item.text("namespace", None), item.text("name", ""))


def read_conversation(body: Fields, tools: list[Tool]) -> Conversation:
    for name in ("previous_response_id", "conversation", "background"):
        if body.get(name):
            raise body.bad(name, "is not supported, since responses are not stored: send the whole history as 'input'")
    messages = [read_system(body, "instructions")]
    if isinstance(body.require("input"), str):
        messages.append(Message("user", body.required_text("input")))
    else:
        for item in body.children("input", MAX_MESSAGES):
            _add_item(messages, item)
    if len(messages) == 1:
        raise body.bad("input", "must hold at least one message")
    answer_format = body.child("text").child("format")
    effort = body.child("reasoning").text("effort", None)
    return Conversation(
        messages,
        tools,
        _read_tool_choice(body),
        read_answer_schema(answer_format, answer_format),
        thinking=effort_thinks(effort),
        effort=effort,
    )


def _add_item(messages: list[Message], item: Fields) -> None:
    """One assistant turn arrives as several items: its reasoning, its text and each of its calls."""

    def assistant_turn(*, fresh: bool = False) -> Message:
        if messages[-1].role != "assistant" or fresh:
            messages.append(Message("assistant"))
        return messages[-1]

    match item.text("type", "message"):
        case "message":
            role = item.one_of("role", ("system", "developer", "user", "assistant"))
            if role == "assistant":
                turn = assistant_turn()
                turn.text = join_parts(turn.text, read_text(item, "content"))
            elif role == "user":
                messages.append(Message("user", read_text(item, "content")))
            else:
                messages.append(read_system(item, "content"))
        case "reasoning":
            if reasoning := read_text(item, "content") or read_text(item, "summary"):
                turn = assistant_turn(fresh=bool(messages[-1].text or messages[-1].calls))
                turn.reasoning = join_parts(turn.reasoning, reasoning)
        case "function_call" | "custom_tool_call" as kind:
            custom = kind == "custom_tool_call"
            arguments = {"input": item.text("input", "")} if custom else decode_arguments(item.get("arguments"))
            assistant_turn().calls.append(Call(item.text("call_id", ""), _called_name(item), arguments))
        case "function_call_output" | "custom_tool_call_output":
            messages.append(Message("tool", read_text(item, "output"), call_id=item.text("call_id", "")))


def _read_tool_choice(body: Fields) -> ToolChoice:
    parallel = body.flag("parallel_tool_calls", True)
    if not isinstance(body.get("tool_choice"), dict):
        return ToolChoice(body.one_of("tool_choice", ("auto", "none", "required"), "auto"), None, parallel)
    choice = body.child("tool_choice")
    if choice.one_of("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
        return ToolChoice("required", [_called_name(choice)], parallel=False)
    names = [_called_name(tool) for tool in choice.children("tools") if tool.get("type") in ("function", "custom")]
    return ToolChoice(choice.one_of("mode", ("auto", "required"), "auto"), names, parallel)
