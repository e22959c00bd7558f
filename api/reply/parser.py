"""Split a reply's text into reasoning, answer and tool calls, and find where it must stop."""

from collections.abc import Sequence
from dataclasses import dataclass

from kapitsad.api.formats.calls import CallParser, read_offered_call
from kapitsad.api.prompt.conversation import Tool
from kapitsad.api.prompt.template import JSON_CALLS, CallStyle, Markers, Thinking
from kapitsad.api.reply.pieces import CallEnd, CallStart, Content, Reasoning, Text
from kapitsad.api.reply.scanner import Scanner, Step
from kapitsad.api.reply.stops import Stopper, Stops


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold. By default, only text."""

    think: Markers | None = None
    thinking: Thinking = "closed"
    tools: Sequence[Tool] = ()
    """Under a grammar, those that it holds to their schemas are marked strict."""
    call_style: CallStyle = JSON_CALLS
    parallel_calls: bool = True
    under_grammar: bool = False
    fixed_answer: bool = False
    """A grammar fixes the answer, so a call can only come in place of it."""
    continues: bool = False
    """The prompt ends in the middle of a text, so the reply's first whitespace is part of that."""


class ReplyParser:
    """Stop strings apply to the answer alone: in reasoning or in a call's arguments they would cost the whole reply."""

    def __init__(self, form: ReplyForm, stops: Stops | None = None) -> None:
        self._form = form
        self._pieces: list[Content] = []
        self._scanner = Scanner()
        self._steps = self._reply()
        self.stopper = Stopper(stops or Stops(), lambda text: self._pieces.append(Text(text)))
        self._space_before_call = ""
        self._is_cut = False
        self.in_reasoning = form.thinking == "open"
        self.in_call = False
        self.calls = 0
        self.stopped = False
        """The reply is over, whatever the model writes next."""

    @property
    def stop_string(self) -> str | None:
        return self.stopper.found

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[Content]:
        """`cut` says that the text ends at a limit, and not by the model's choice."""
        self._is_cut = cut
        self._scanner.buffer += text
        self._scanner.ended = last
        next(self._steps, None)
        if last:
            self._flush_answer()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Step[None]:
        scanner, form = self._scanner, self._form
        if form.think:
            yield from self._reasoning(form.think)
        calls = CallParser(scanner, self._emit, form.call_style, form.tools, under_grammar=form.under_grammar)
        start = form.call_style.markers.start
        if not form.tools or (form.fixed_answer and not (yield from scanner.sees(start))):
            yield from scanner.until((), self._emit_text)
            return
        # The whitespace before a call belongs to the template, but is the answer's if no call follows after all.
        while (yield from scanner.until((start,), self._emit_text, trim=True)):
            self._space_before_call = scanner.trimmed
            if (yield from calls.call()):
                yield from scanner.space()

    def _reasoning(self, think: Markers) -> Step[None]:
        scanner, form = self._scanner, self._form
        if form.thinking == "possible":
            space = yield from scanner.space()
            self.in_reasoning = yield from scanner.accept(think.start)
            if not self.in_reasoning:
                scanner.buffer = space + scanner.buffer
        if self.in_reasoning:
            if not form.continues:
                yield from scanner.space()
            start = form.call_style.markers.start
            markers = (think.end, start) if form.tools and not form.under_grammar else (think.end,)
            while (yield from scanner.until(markers, lambda text: self._emit(Reasoning(text)), trim=True)) == start:
                yield from self._calls_in_reasoning(think.end)
            self.in_reasoning = False
            yield from scanner.space("\n")

    def _calls_in_reasoning(self, think_end: str) -> Step[None]:
        """Models forget to close their reasoning before they call, but also draft calls there, which must not run.

        So a call is held back, and counts only if the model then ends its reply. Otherwise it stays reasoning.
        """
        scanner, (start, end) = self._scanner, self._form.call_style.markers
        held = scanner.trimmed
        pieces: list[Content] = []
        while True:
            body, marker = yield from scanner.collect(*filter(None, (start, end, think_end)))
            scanner.buffer = (marker or "") + scanner.buffer
            body += scanner.take(len(end) if marker == end else 0)
            held += start + body
            if not (call := read_offered_call(body, self._form.call_style, self._form.tools)):
                break
            pieces += call
            held += yield from scanner.space()
            if (yield from scanner.accept(start)):
                continue
            closing = think_end + (yield from scanner.space()) if (yield from scanner.accept(think_end)) else ""
            if scanner.buffer or self._is_cut:
                scanner.buffer = closing + scanner.buffer
                break
            for piece in pieces:
                self._emit(piece)
            return
        thought = held.rstrip()
        self._emit(Reasoning(thought))
        scanner.buffer = held[len(thought) :] + scanner.buffer

    def _emit_text(self, text: str) -> None:
        self._emit(Text(text))

    def _emit(self, piece: Content) -> None:
        if isinstance(piece, CallStart):
            self._space_before_call = ""
            self._flush_answer()
        if self.stopped:
            return
        if isinstance(piece, Text):
            self.stopper.feed(self._space_before_call + piece.text)
            self._space_before_call = ""
            self.stopped = self.stopper.found is not None
            return
        self._pieces.append(piece)
        if isinstance(piece, CallStart):
            self.in_call = True
        elif isinstance(piece, CallEnd):
            self.in_call = False
            self.calls += 1
            self.stopped = not self._form.parallel_calls

    def _flush_answer(self) -> None:
        if not self.stopped:
            self.stopper.flush()
            self.stopped = self.stopper.found is not None
