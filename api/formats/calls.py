"""Parse a tool call while it is written, whatever its style, into a name and JSON arguments."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from kapitsad.api.fields import load_json
from kapitsad.api.formats.parameters import Parameter, properties, required
from kapitsad.api.prompt.conversation import Tool, decode_arguments, tool_definition
from kapitsad.api.prompt.template import CallStyle
from kapitsad.api.reply.pieces import Arguments, CallEnd, CallStart, Content, Text
from kapitsad.api.reply.scanner import Scanner, Step

FUNCTION_START, FUNCTION_END = "<function=", "</function>"
PARAMETER_START, PARAMETER_END = "<parameter=", "</parameter>"
_JSON_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*')


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class CallParser:
    def __init__(
        self,
        scanner: Scanner,
        emit: Callable[[Content], None],
        style: CallStyle,
        tools: Sequence[Tool],
        *,
        under_grammar: bool,
    ) -> None:
        self._scanner = scanner
        self._emit = emit
        self._style = style
        self._tools = {tool.name: tool for tool in tools}
        self._under_grammar = under_grammar

    def call(self) -> Step[bool]:
        """Read what follows the start marker. What turns out not to be a call is passed on as text, giving False."""
        if self._style.body == "xml":
            return (yield from self._xml_call())
        if self._style.body == "json" or self._under_grammar:
            return (yield from self._json_call())
        return (yield from self._whole_call(""))

    def _not_a_call(self, text: str) -> bool:
        self._emit(Text(self._style.markers.start + text))
        return False

    def _close(self) -> Step[None]:
        self._emit(CallEnd())
        yield from self._scanner.space()
        yield from self._scanner.accept(self._style.markers.end)

    # <function=NAME> <parameter=KEY> VALUE </parameter> ... </function>

    def _xml_call(self) -> Step[bool]:
        scanner = self._scanner
        space = yield from scanner.space()
        if not (yield from scanner.accept(FUNCTION_START)):
            return self._not_a_call(space)
        name, marker = yield from scanner.collect(">", "\n")
        if marker != ">" or not name.strip():
            return self._not_a_call(space + FUNCTION_START + name + (marker or ""))
        tool = self._tools.get(name.strip())
        self._emit(CallStart(name.strip()))
        self._emit(Arguments("{"))
        separator, owed = "", set(required(tool.parameters) if tool else ())
        while True:
            _, marker = yield from scanner.collect(PARAMETER_START, FUNCTION_END, self._style.markers.end)
            if marker is None:
                return True
            if marker != PARAMETER_START:
                self._emit(Arguments("}"))
                yield from self._close()
                return True
            key = yield from self._xml_key(tool)
            if key is None:
                return True
            self._emit(Arguments(f"{separator}{_dumps(key)}: "))
            separator = ", "
            owed.discard(key)
            yield from self._xml_value(key, tool, owed)

    def _xml_key(self, tool: Tool | None) -> Step[str | None]:
        """A key ends at the first ">", unless the tool has one that holds that character. None if it is cut off."""
        known = [*properties(tool.parameters), *required(tool.parameters)] if tool else []
        for name in sorted((name for name in known if ">" in name), key=len, reverse=True):
            if (yield from self._scanner.accept(f"{name}>")):
                return name
        key, marker = yield from self._scanner.collect(">")
        return key if marker else None

    def _xml_value(self, key: str, tool: Tool | None, owed: set[str]) -> Step[None]:
        parameter = Parameter.of(key, tool.parameters if tool else {})
        quoted = self._under_grammar and tool is not None and tool.strict and not parameter.is_bare_under_grammar
        yield from self._scanner.accept("\n")
        nulls = [f"{word}\n{PARAMETER_END}" for word in ("null", "None") if "null" in parameter.types]
        if parameter.is_text and not quoted and not (yield from self._scanner.sees(*nulls)):
            self._emit(Arguments('"'))
            if (yield from self._xml_text(lambda text: self._emit(Arguments(_dumps(text)[1:-1])), owed)):
                self._emit(Arguments('"'))
            return
        if quoted:  # the grammar writes JSON on one line, whose strings may hold any tag
            raw, end = yield from self._scanner.collect(f"\n{PARAMETER_END}")
            if end:
                self._emit(Arguments(raw.strip()))
            return
        # Held back: only the whole value shows whether it is of its type, or must fall back to a string.
        parts: list[str] = []
        if (yield from self._xml_text(parts.append, owed)):
            self._emit(Arguments(_dumps(parameter.convert("".join(parts)))))

    def _xml_text(self, sink: Callable[[str], None], owed: set[str]) -> Step[bool]:
        """Pass on a value without its framing newline. False if it is cut off.

        `owed` are the required parameters still to come. One's tag ends a value that was left open, but only if the
        call would otherwise lack it, so that a valid call is never read differently.
        """
        scanner, call_end = self._scanner, self._style.markers.end
        unclosed = f"\n{FUNCTION_END}\n{call_end}"
        openings = {f"\n{PARAMETER_START}{name}>" for name in owed}
        while marker := (yield from scanner.until((f"\n{PARAMETER_END}", PARAMETER_END, unclosed, *openings), sink)):
            if marker in openings:
                rest, end = yield from scanner.collect(unclosed)
                scanner.buffer = rest + (end or "") + scanner.buffer
                if re.search(rf"{PARAMETER_END}\s*{re.escape(marker[1:])}", rest):
                    openings.remove(marker)
                    sink(marker)
                    continue
                scanner.buffer = marker + scanner.buffer
                return True
            if marker == unclosed:
                scanner.buffer = marker + scanner.buffer
                return True
            space = yield from scanner.space()
            if not scanner.buffer or (yield from scanner.sees(PARAMETER_START, FUNCTION_END, call_end)):
                return True
            sink(marker)  # the value itself mentions the tag
            scanner.buffer = space + scanner.buffer
        return False

    # {"name": NAME, "arguments": {...}}

    def _json_call(self) -> Step[bool]:
        scanner, call_end = self._scanner, self._style.markers.end
        read = yield from scanner.space()
        if not (yield from scanner.sees("{")):
            return self._not_a_call(read)
        head, marker = yield from scanner.collect(*filter(None, ('"arguments":', '"parameters":', call_end)))
        read += head
        if marker == call_end:
            return self._parse_whole(read, call_end)
        read += (marker or "") + (yield from scanner.space())
        match = _JSON_HEAD.fullmatch(head)
        if not match or not (yield from scanner.sees("{")):
            return (yield from self._whole_call(read))
        self._emit(CallStart(match[1]))
        if (yield from self._json_object()):
            yield from scanner.space()
            yield from scanner.accept("}")
            yield from self._close()
        return True

    def _json_object(self) -> Step[bool]:
        """Pass on one object as it is written. False if it is cut off."""
        depth, in_string, escaped = 0, False, False
        while (yield from self._scanner.more()):
            written = []
            for char in self._scanner.buffer:
                # Models write line breaks into strings, which JSON forbids.
                written.append(_dumps(char)[1:-1] if in_string and char < " " else char)
                if in_string:
                    in_string, escaped = escaped or char != '"', not escaped and char == "\\"
                else:
                    in_string = char == '"'
                    depth += (char == "{") - (char == "}")
                    if not depth:
                        break
            self._scanner.take(len(written))
            self._emit(Arguments("".join(written)))
            if not depth:
                return True
        return False

    # Anything else is parsed once it is whole

    def _whole_call(self, read: str) -> Step[bool]:
        rest, marker = yield from self._scanner.collect(*filter(None, [self._style.markers.end]))
        return self._parse_whole(read + rest, marker or "")

    def _parse_whole(self, text: str, marker: str) -> bool:
        parse = self._style.parse
        try:
            definitions = [tool_definition(tool) for tool in self._tools.values()]
            parsed = parse(text, definitions) if parse else load_json(text, strict=False)
            calls = [
                (call["name"], load_json(json.dumps(decode_arguments(call.get("arguments", call.get("parameters"))))))
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # mlx-lm's parsers raise whatever their regular expressions and literal_eval lead to
            calls = []
        if not calls or not all(isinstance(name, str) and name for name, _ in calls):
            return self._not_a_call(text + marker)
        for name, arguments in calls:
            for piece in (CallStart(name), Arguments(_dumps(arguments)), CallEnd()):
                self._emit(piece)
        return True


def read_offered_call(text: str, style: CallStyle, tools: Sequence[Tool]) -> list[Content]:
    """The pieces of `text`, which follows a start marker. Empty unless it is a whole call to a tool, and no more."""
    scanner = Scanner()
    scanner.buffer, scanner.ended = text, True
    pieces: list[Content] = []
    next(CallParser(scanner, pieces.append, style, tools, under_grammar=False).call(), None)
    names = {piece.name for piece in pieces if isinstance(piece, CallStart)}
    is_whole = pieces[-1:] == [CallEnd()] and not scanner.buffer.strip()
    return pieces if is_whole and names <= {tool.name for tool in tools} else []
