"""Tokenize a text of any length, at a cost that the context bounds.

A tokenizer takes hundreds of bytes for each character and cannot be interrupted, so it is given a window at a time.
Neighbouring windows overlap, and are joined at tokens on which they agree, far from the edge of either.
"""

import bisect
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenizers import Encoding, Tokenizer

from kapitsad.api.errors import ContextOverflow

WINDOW_CHARS = 2**16
_OVERLAP_CHARS = 2**12
_CHARS_A_TOKEN = 4
"""Texts that are no longer than this for each token of the context are cheap enough to put together unchecked."""


@dataclass(frozen=True)
class Room:
    context_tokens: int
    check: Callable[[], None] = lambda: None
    """Raises if the work is no longer wanted."""
    counted_tokens: int = 0
    """The length of a prompt that overflows is exact up to this or twice the context, and beyond that an estimate."""

    @classmethod
    def of(cls, room: "Room | int") -> "Room":
        return room if isinstance(room, Room) else cls(room)

    def give_up_if_far_over(self, tokens: int, chars: int, total_chars: int) -> None:
        self.check()
        if tokens > max(2 * self.context_tokens, self.counted_tokens):
            raise ContextOverflow(tokens * total_chars // max(chars, 1), self.context_tokens)


@dataclass(frozen=True)
class Tokenized:
    ids: list[int]
    ends: Sequence[int]
    """Where each token ends in the text."""

    def __len__(self) -> int:
        return len(self.ids)


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> Encoding:
    # Unlike encode, encode_batch releases the interpreter's lock.
    return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]


def _window(tokenizer: Tokenizer, text: str, start: int, end: int) -> tuple[list[int], list[int]]:
    encoding = _encode(tokenizer, text[start:end])
    return encoding.ids, [start + token_end for _, token_end in encoding.offsets]


def tokenize(tokenizer: Tokenizer, text: str, room: Room, add_special_tokens: bool) -> Tokenized:
    """Raises ContextOverflow unless a token of the context is left for the reply."""
    read_chars, overlap_chars = WINDOW_CHARS, _OVERLAP_CHARS
    first_ids, first_ends = _window(tokenizer, text, 0, read_chars)
    ids, ends = array("i", first_ids), array("i", first_ends)
    while read_chars < len(text):
        room.give_up_if_far_over(len(ids), read_chars, len(text))
        # It starts where a token ends, since a run of digits or spaces is split by counting from the run's start.
        before = bisect.bisect_right(ends, read_chars - overlap_chars)
        start = ends[before - 1] if before else 0
        more_ids, more_ends = _window(tokenizer, text, start, read_chars + max(WINDOW_CHARS, overlap_chars))
        seam = _seam(ids, ends, more_ids, more_ends, start, read_chars) if start else (0, 0)
        if seam is None:
            overlap_chars *= 4
            continue
        ids[seam[0] :], ends[seam[0] :] = array("i", more_ids[seam[1] :]), array("i", more_ends[seam[1] :])
        read_chars, overlap_chars = read_chars + max(WINDOW_CHARS, overlap_chars), _OVERLAP_CHARS
    head, tail = _frame(tokenizer) if add_special_tokens else ([], [])
    if (length := len(head) + len(ids) + len(tail)) >= room.context_tokens:
        raise ContextOverflow(length, room.context_tokens)
    return Tokenized([*head, *ids, *tail], array("i", [0] * len(head)) + ends + array("i", [len(text)] * len(tail)))


def _seam(
    ids: Sequence[int], ends: Sequence[int], more_ids: list[int], more_ends: list[int], start: int, end: int
) -> tuple[int, int] | None:
    """Where the middle half of the overlap begins in each list, if they have the same tokens all through it."""
    low, high = start + (end - start) // 4, end - (end - start) // 4
    ours = slice(bisect.bisect_right(ends, low), bisect.bisect_right(ends, high))
    theirs = slice(bisect.bisect_right(more_ends, low), bisect.bisect_right(more_ends, high))
    agree = list(ids[ours]) == more_ids[theirs] and list(ends[ours]) == more_ends[theirs]
    return (ours.start, theirs.start) if agree and more_ids[theirs] else None


def _frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer adds before and after a text."""
    framed = _encode(tokenizer, "a", add_special_tokens=True)
    own = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
    return framed.ids[: min(own, default=len(framed))], framed.ids[max(own, default=len(framed)) + 1 :]


def check_room(tokenizer: Tokenizer, texts: Sequence[str], room: Room) -> None:
    total_chars = sum(map(len, texts))
    if total_chars <= max(_CHARS_A_TOKEN * room.context_tokens, 4 * WINDOW_CHARS):
        return
    tokens = chars = 0
    for text in texts:
        for start in range(0, len(text), WINDOW_CHARS):
            piece = text[start : start + WINDOW_CHARS]
            tokens, chars = tokens + len(_encode(tokenizer, piece)), chars + len(piece)
            room.give_up_if_far_over(tokens, chars, total_chars)
