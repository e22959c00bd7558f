"""Anthropic's Messages."""

import hashlib

from kapitsad.api.config import MAX_MESSAGES, MAX_TOOLS
from kapitsad.api.errors import ApiError, ContextOverflow
from kapitsad.api.fields import Fields, Json
from kapitsad.api.job import Job, Planner, new_id
from kapitsad.api.model import ServedModel
from kapitsad.api.prompt.conversation import (
    Call,
    Conversation,
    Message,
    ToolChoice,
    decode_arguments,
    join_parts,
    part_text,
    read_answer_schema,
    read_parts,
    read_system,
    read_text,
    read_tool,
)
from kapitsad.api.protocols.writer import EventForm, Events, Writer, event
from kapitsad.api.reply.pieces import Arguments, CallEnd, CallStart, End, Piece, Reasoning, Text

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
"""For each type of block, the type of its deltas and the field that holds their text."""
_TOOL_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


def accept(body: Fields, planner: Planner) -> Writer:
    options = planner.reader.read(body, "max_tokens", stop_field="stop_sequences")
    return MessagesWriter(planner.chat_job("msg_", _read_conversation(body), options), planner.model)


def count_tokens(body: Fields, planner: Planner) -> Json:
    try:
        return {"input_tokens": len(planner.chat_prompt(_read_conversation(body)).tokens)}
    except ContextOverflow as overflow:
        return {"input_tokens": overflow.prompt_tokens}


def _read_conversation(body: Fields) -> Conversation:
    turns = [turn for message in body.children("messages", MAX_MESSAGES) for turn in _read_message(message)]
    if not turns:
        raise body.bad("messages", "must hold at least one message")
    answer_start = turns.pop().text if turns[-1].role == "assistant" and not turns[-1].calls else ""
    # Tools of any other type run on Anthropic's servers, or have schemas that only its models know.
    tools = [tool for tool in body.children("tools", MAX_TOOLS) if tool.text("type", "custom") == "custom"]
    answer_format = (
        body.child("output_format") if "output_format" in body else body.child("output_config").child("format")
    )
    return Conversation(
        [read_system(body, "system"), *turns],
        [read_tool(tool, "input_schema") for tool in tools],
        _read_tool_choice(body.child("tool_choice")),
        read_answer_schema(answer_format, answer_format),
        thinking=body.child("thinking").text("type", "disabled") != "disabled",
        effort=body.child("output_config").text("effort", None),
        answer_start=answer_start,
    )


def _read_message(message: Fields) -> list[Message]:
    role = message.one_of("role", ("user", "assistant", "system"))
    if role == "system":
        return [read_system(message, "content")]
    blocks = read_parts(message, "content")
    text = join_parts(*map(part_text, blocks))
    if role == "assistant":
        reasoning = join_parts(*(block.text("thinking", "") for block in blocks if block.get("type") == "thinking"))
        calls = [
            Call(block.text("id", ""), block.text("name", ""), decode_arguments(block.get("input")))
            for block in blocks
            if block.get("type") == "tool_use"
        ]
        return [Message("assistant", text, reasoning, calls)]
    results = [_read_result(block) for block in blocks if block.get("type") == "tool_result"]
    return [*results, Message("user", text)] if text or not results else results


def _read_result(block: Fields) -> Message:
    label = "Error: " if block.flag("is_error", False) else ""
    return Message("tool", label + read_text(block, "content"), call_id=block.text("tool_use_id", ""))


def _read_tool_choice(choice: Fields) -> ToolChoice:
    kind = choice.one_of("type", _TOOL_MODES, "auto")
    names = [choice.required_text("name")] if kind == "tool" else None
    return ToolChoice(_TOOL_MODES[kind], names, not choice.flag("disable_parallel_tool_use", False) and not names)


def _event(kind: str, **fields: object) -> str:
    return event({"type": kind, **fields}, kind)


class MessagesWriter(Writer):
    def __init__(self, job: Job, model: ServedModel) -> None:
        super().__init__(job, model)
        self._blocks: list[Json] = []
        self._open: str | None = None
        """The type of the last block, until it is closed."""
        self._parts: list[str] = []

    def start(self) -> Events:
        # What the cache holds is not known yet. The usage in message_delta replaces this one.
        usage = _usage(len(self.job.requests[0].prompt), 0, 0)
        yield _event("message_start", message=self._message(stop_reason=None, stop_sequence=None, usage=usage))

    def _write(self, index: int, piece: Piece) -> Events:
        match piece:
            case Reasoning(text):
                if self._open != "thinking":
                    yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
                yield self._more(text)
            case Text(text):
                if self._open != "text":
                    yield from self._begin({"type": "text", "text": ""})
                yield self._more(text)
            case CallStart(name):
                yield from self._begin({"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}})
            case Arguments(text):
                yield self._more(text)
            case CallEnd():
                self._blocks[-1]["input"] = decode_arguments("".join(self._parts))
                yield from self._close()
            case End():
                yield from self._close()

    def _begin(self, block: Json) -> Events:
        yield from self._close()
        self._blocks.append(block)
        self._open, self._parts = block["type"], []
        self._delta_form = EventForm(self._delta(*_DELTAS[block["type"]], EventForm.BLANK))
        yield _event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _more(self, text: str) -> str:
        self._parts.append(text)
        return self._delta_form.fill(text)

    def _delta(self, kind: str, field: str, text: str) -> str:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, field: text})

    def _close(self) -> Events:
        if self._open is None:
            return
        block, text = self._blocks[-1], "".join(self._parts)
        if self._open in ("text", "thinking"):
            block[self._open] = text
        if self._open == "thinking":
            # Never checked, but some clients drop a thinking block that has none.
            block["signature"] = hashlib.sha256(text.encode()).hexdigest()
            yield self._delta("signature_delta", "signature", block["signature"])
        self._open = None
        yield _event("content_block_stop", index=len(self._blocks) - 1)

    def keep_alive(self) -> str:
        return _event("ping")

    def finish(self) -> Events:
        yield _event("message_delta", delta=self._stop(), usage=self._final_usage())
        yield _event("message_stop")

    def fail(self, error: ApiError) -> Events:
        yield event(error.anthropic_body(), "error")

    def body(self) -> Json:
        return self._message(**self._stop(), usage=self._final_usage())

    def _message(self, **fields: object) -> Json:
        head = {"id": self.job.id, "type": "message", "role": "assistant", "model": self.model.name}
        return {**head, "content": self._blocks, **fields}

    def _stop(self) -> Json:
        end = self.ends[0]
        reason = "stop_sequence" if end.reason == "stop" and end.stop_string else _STOP_REASONS[end.reason]
        return {"stop_reason": reason, "stop_sequence": end.stop_string}

    def _final_usage(self) -> Json:
        usage = self.usage()
        return {**_usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens), "kapitsad": usage.kapitsad}


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }
