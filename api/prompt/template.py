"""Render a conversation through the model's chat template, making up for whatever the template lacks."""

import bisect
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from tokenizers import Encoding

from kapitsad.api.errors import ApiError
from kapitsad.api.fields import Json
from kapitsad.api.prompt.conversation import Call, Conversation, Message, Tool, join_parts
from kapitsad.api.prompt.vocabulary import Vocabulary

Thinking = Literal["open", "possible", "closed"]
_TURN_HEADER_TOKENS = 8
_PROBE = "zq7probe"
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_TOOLS_NOTE = """# Tools

You can call these tools:

{tools}

To call one, write the call in this form, then stop. Its result comes in the next message.

<tool_call>
{{"name": "TOOL_NAME", "arguments": {{"ARGUMENT_NAME": "VALUE"}}}}
</tool_call>"""


class Markers(NamedTuple):
    start: str
    end: str


class CallStyle(NamedTuple):
    """How a model writes a tool call between its markers."""

    body: Literal["xml", "json", "other"]
    markers: Markers
    parse: Callable[[str, list[Json]], Json | list[Json]] | None = None
    """mlx-lm's parser, for the other styles."""


JSON_CALLS = CallStyle("json", Markers("<tool_call>", "</tool_call>"))
"""What a model is asked for when its template has no style of its own."""


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    boundaries: Sequence[int] = ()
    thinking: Thinking = "closed"
    """Whether the reply starts inside a reasoning block, may open one, or has none."""


def tool_definition(tool: Tool) -> Json:
    """The same from every API, so that they share cached prefixes."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


class ChatTemplate:
    def __init__(
        self, apply: Callable[..., str], vocabulary: Vocabulary, think: Markers | None, call_style: CallStyle | None
    ) -> None:
        """`apply` is the tokenizer's `apply_chat_template`. What it can render is found by trying."""
        self._apply = apply
        self._vocabulary = vocabulary
        self.think = think
        user, assistant = Message("user", "a"), Message("assistant", "b")
        self._takes_system = _PROBE in self._probe([Message("system", _PROBE), user])
        late = self._probe([Message("user", f"{_PROBE}0"), assistant, Message("system", f"{_PROBE}1"), user])
        self._takes_late_system = 0 <= late.find(f"{_PROBE}0") < late.find(f"{_PROBE}1")
        self._takes_repeats = self._probe([Message("user", _PROBE)] * 2).count(_PROBE) == 2
        tool = Tool(_PROBE, "c", {"type": "object", "properties": {}})
        self._takes_tools = call_style is not None and _PROBE in self._probe([user], [tool])
        self.call_style = call_style if call_style and self._takes_tools else JSON_CALLS
        on: Json = {"add_generation_prompt": True, "enable_thinking": True}
        self._efforts = _nearest_efforts([e for e in _EFFORTS if self._probe([user], reasoning_effort=e, **on)])

    def _probe(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        try:
            return self._text(self._entries(messages), tools=[tool_definition(t) for t in tools] or None, **options)
        except ApiError:
            return ""

    def render(self, conversation: Conversation, context_tokens: int) -> Prompt:
        thinking = conversation.thinking and self.think is not None and not conversation.answer_start
        tools = self._vocabulary.as_text([tool_definition(tool) for tool in conversation.tools])
        entries = self._entries(self._adapted(conversation, tools))
        options: Json = {"tools": tools if tools and self._takes_tools else None, "enable_thinking": thinking}
        if conversation.thinking and conversation.effort in self._efforts:
            options["reasoning_effort"] = self._efforts[conversation.effort]
        if conversation.preserve_thinking is not None:
            options["preserve_thinking"] = conversation.preserve_thinking
        text = self._text(entries, add_generation_prompt=True, **options)

        state: Thinking = "closed"
        if self.think and text.rstrip().endswith(self.think.start):
            if thinking:
                state = "open"
            else:  # the template has no switch
                text += f"\n{self.think.end}\n\n"
        elif self.think and not conversation.answer_start and not text.rstrip().endswith(self.think.end):
            state = "possible"
        text += self._vocabulary.as_text(conversation.answer_start)

        encoding = self._vocabulary.encode(text, context_tokens)
        tokens = encoding.ids
        if not tokens:
            raise ApiError(400, "The conversation is empty.")
        ends = {self._stable_tokens(encoding, tokens, end) for end in self._shared_chars(text, entries, options)}
        return Prompt(tokens, sorted(ends - {0}), state)

    def _text(self, entries: list[Json], **options: Any) -> str:
        try:
            return self._apply(entries, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ApiError(400, f"The model's chat template cannot render this conversation: {error}") from None

    # Fitting the conversation to the template

    def _adapted(self, conversation: Conversation, tools: list[Json]) -> list[Message]:
        messages = [self._as_text(message) for message in conversation.messages]
        leading = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
        system = [message.text for message in messages[:leading]]
        if tools and not self._takes_tools:
            system.append(_TOOLS_NOTE.format(tools="\n".join(_dumps(tool["function"]) for tool in tools)))
        if conversation.answer_schema:
            schema = self._vocabulary.as_text(_dumps(conversation.answer_schema.schema))
            system.append(f"Answer in JSON that matches this schema: {schema}")

        adapted = []
        if system_text := join_parts(*system):
            adapted.append(Message("system" if self._takes_system else "user", system_text))
        for message in messages[leading:]:
            if message.role == "system" and not self._takes_late_system:
                message.role = "user"
            if not self._takes_tools:
                message = _without_tool_roles(message)
            last = adapted[-1] if adapted else None
            if last and not self._takes_repeats and last.role == message.role != "tool":
                last.text = join_parts(last.text, message.text)
                last.calls += message.calls
            else:
                adapted.append(message)
        return adapted

    def _as_text(self, message: Message) -> Message:
        text, reasoning = message.text, message.reasoning
        if self.think and message.role == "assistant" and not reasoning and text.startswith(self.think.start):
            thought, closed, answer = text.removeprefix(self.think.start).partition(self.think.end)
            if closed:  # a client that keeps reasoning inside the answer
                text, reasoning = answer.lstrip("\n"), thought.strip()
        as_text = self._vocabulary.as_text
        calls = [Call(call.id, as_text(call.name), as_text(call.arguments)) for call in message.calls]
        return replace(message, text=as_text(text), reasoning=as_text(reasoning), calls=calls)

    @staticmethod
    def _entries(messages: Sequence[Message]) -> list[Json]:
        names = {call.id: call.name for message in messages for call in message.calls}
        entries = []
        for message in messages:
            entry: Json = {"role": message.role, "content": message.text}
            if message.reasoning:
                entry["reasoning_content"] = message.reasoning
            if message.calls:
                entry["tool_calls"] = [
                    {"id": _short_id(c.id), "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                    for c in message.calls
                ]
            if message.role == "tool":
                entry |= {"tool_call_id": _short_id(message.call_id), "name": names.get(message.call_id, "")}
            entries.append(entry)
        return entries

    # Boundaries: found by rendering shorter conversations, so that the prompt is tokenized only once

    def _shared_chars(self, text: str, entries: list[Json], options: Json) -> list[int]:
        """What `text` shares with a new conversation, with its part up to the last user message, and with itself
        without the generation prompt."""
        system = [entry for entry in entries[:1] if entry["role"] == "system"]
        last_user = max((index for index, entry in enumerate(entries) if entry["role"] == "user"), default=-1)
        variants = [[*system, {"role": "user", "content": "\ufdd1"}], entries]
        if 0 <= last_user < len(entries) - 1:
            variants.append(entries[: last_user + 1])
        lengths = []
        for variant in variants:
            try:
                lengths.append(_common_chars(text, self._text(variant, add_generation_prompt=False, **options)))
            except ApiError:
                continue
        return lengths

    def _stable_tokens(self, encoding: Encoding, tokens: Sequence[int], shared_chars: int) -> int:
        """How many tokens any prompt that shares those characters starts with.

        Ordinary tokens can merge with the text after them, so the count ends before a control token if one is near.
        """
        spans = encoding.token_to_chars
        end = bisect.bisect_right(range(len(tokens) - 1), shared_chars, key=lambda i: (spans(i) or (0, 0))[1])
        near = range(end, max(end - _TURN_HEADER_TOKENS, -1), -1)
        return next((index for index in near if tokens[index] in self._vocabulary.control_ids), max(end - 2, 0))


def _nearest_efforts(taken: Sequence[str]) -> dict[str, str]:
    """For each effort, the nearest that the template takes; of two as near, the higher."""
    ranks = [_EFFORTS.index(effort) for effort in reversed(taken)]
    return {e: _EFFORTS[min(ranks, key=lambda r: abs(r - rank))] for rank, e in enumerate(_EFFORTS) if ranks}


def _common_chars(first: str, second: str) -> int:
    return bisect.bisect_left(range(1, len(second) + 1), True, key=lambda n: not first.startswith(second[:n]))


def _without_tool_roles(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"<tool_response>\n{message.text}\n</tool_response>")
    calls = (f"<tool_call>\n{_dumps({'name': c.name, 'arguments': c.arguments})}\n</tool_call>" for c in message.calls)
    return replace(message, text=join_parts(message.text, "\n".join(calls)), calls=[])
