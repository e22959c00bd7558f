"""Finds the places in a text that end as a given run of tokens does, at a cost that does not grow with the text.

It keeps hash chains, as LZ77 compressors do: each run of 1, 2, 4 or 8 tokens links to the last run in the same slot.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from kapitsad.kernels.plan import Ints

MAX_MATCH_TOKENS = 48
MAX_PLACES = 32
PIECE_TOKENS = 4096
"""The most that one call indexes, which takes about half a millisecond."""

_RUN_TOKENS = (1, 2, 4, 8)
_MAX_LINKS = MAX_PLACES + 8
"""A chain is followed no further than this, which leaves room for other runs that share its slot."""
_BULK_TOKENS = 16
"""From this many tokens on, NumPy indexes them faster than a loop."""
_FACTOR, _WORD = 0x9E3779B1, 2**32 - 1
_POWERS = [pow(_FACTOR, back + 1, 2**32) for back in range(_RUN_TOKENS[-1])]
_WEIGHTS = np.array([[_POWERS[back] * (back < size) for size in _RUN_TOKENS] for back in range(7, -1, -1)], np.uint32)
"""[8, 4]: what each of the last tokens, oldest first, counts for in the hash of each length of run."""
_OFFSETS = 2 * _WEIGHTS.sum(axis=0, dtype=np.uint32)
_BEFORE_START = array("i", [-1] * MAX_MATCH_TOKENS)
_TOKEN_BYTES = _BEFORE_START.itemsize

Place = tuple[int, int]
"""The position of the token that follows a match, and the match's length."""


class TextIndex:
    def __init__(self, expected_tokens: int) -> None:
        """A longer text only makes for more collisions."""
        slot_bits = (len(_RUN_TOKENS) * max(expected_tokens, 256)).bit_length()
        self._shift = 32 - slot_bits
        self._heads = np.zeros(1 << slot_bits, np.int32)
        self._head_of = self._heads.data
        self._padded = _BEFORE_START[:]
        # A run's number is 4 times the position after it, plus its length's index. No run has the number 0.
        self._links = array("i", [0] * len(_RUN_TOKENS))

    def __len__(self) -> int:
        return len(self._padded) - MAX_MATCH_TOKENS

    def __getitem__(self, position: int) -> int:
        return self._padded[MAX_MATCH_TOKENS + position]

    def catch_up(self, text: Ints) -> bool:
        """Index the next piece of a text that has grown. Returns whether all of it is now indexed."""
        start = len(self)
        if start < len(text):
            piece = text[start : start + PIECE_TOKENS]
            self._padded.frombytes(piece.tobytes())
            (self._link_in_bulk if len(piece) >= _BULK_TOKENS else self._link_one_by_one)(start)
        return len(self) == len(text)

    def has_match(self, tail: Ints, before: int) -> bool:
        """A quick guess at whether `places` would find a match of four tokens or more."""
        ending = _padded_ending(tail)
        run = self._head_of[self._slots(ending, len(ending))[2]]
        for _ in range(_MAX_LINKS):
            if not run:
                break
            end = MAX_MATCH_TOKENS + (run >> 2)
            if run >> 2 < before and self._padded[end - 4 : end] == ending[-4:]:
                return True
            run = self._links[run]
        return False

    def places(self, tail: Ints, before: int) -> list[Place]:
        """The longest matches with the end of `tail`, the latest among equals, at positions below `before`.

        Shorter matches are added only if they are few enough to be taken all together.
        """
        ending, padded, links = _padded_ending(tail), self._padded, self._links
        last_token, last_at = ending[-1], MAX_MATCH_TOKENS - 1
        # As little-endian integers, two runs first differ, counting from their ends, at the top bit of their XOR.
        number, token_bits = int.from_bytes(ending, "little"), 8 * _TOKEN_BYTES
        found: dict[int, int] = {}
        for size, slot in zip(reversed(_RUN_TOKENS), reversed(self._slots(ending, len(ending))), strict=True):
            run, positions = self._head_of[slot], []
            for _ in range(_MAX_LINKS):
                if not run:
                    break
                position, run = run >> 2, links[run]
                if padded[last_at + position] == last_token and position < before:
                    positions.append(position)
            is_many = run or len(positions) > MAX_PLACES
            for position in () if is_many and found else positions[:MAX_PLACES]:
                if size == 1:
                    found.setdefault(position, 1)
                elif position not in found:
                    difference = number ^ int.from_bytes(padded[position : position + MAX_MATCH_TOKENS], "little")
                    found[position] = MAX_MATCH_TOKENS - (difference.bit_length() + token_bits - 1) // token_bits
            if is_many and found:
                break
        return list(found.items())

    def _slots(self, padded: Sequence[int], end: int) -> tuple[int, int, int, int]:
        """Of the runs that end before `padded[end]`, shortest first."""
        t7, t6, t5, t4, t3, t2, t1, t0 = padded[end - 8 : end]
        p0, p1, p2, p3, p4, p5, p6, p7 = _POWERS
        one = (t0 + 2) * p0
        two = one + (t1 + 2) * p1
        four = two + (t2 + 2) * p2 + (t3 + 2) * p3
        eight = four + (t4 + 2) * p4 + (t5 + 2) * p5 + (t6 + 2) * p6 + (t7 + 2) * p7
        shift = self._shift
        return (one & _WORD) >> shift, (two & _WORD) >> shift, (four & _WORD) >> shift, (eight & _WORD) >> shift

    def _link_one_by_one(self, start: int) -> None:
        head_of, links = self._head_of, self._links
        for end in range(MAX_MATCH_TOKENS + start + 1, len(self._padded) + 1):
            for slot in self._slots(self._padded, end):
                links.append(head_of[slot])
                head_of[slot] = len(links) - 1

    def _link_in_bulk(self, start: int) -> None:
        count, longest = len(self) - start, _RUN_TOKENS[-1]
        # [count, 8], as overlapping views: the tokens that end at each new position.
        endings = np.ndarray((count, longest), np.uint32, self._padded[-count - longest + 1 :], 0, 2 * (_TOKEN_BYTES,))
        slots = ((endings @ _WEIGHTS + _OFFSETS) >> self._shift).ravel().astype(np.int64)
        # Sorted by slot and then by number, each run stands after the one that it links to.
        ordered = np.sort(slots << 32 | np.arange(slots.size))
        slot, offset = ordered >> 32, ordered & _WORD
        runs, earlier = (offset + len(self._links)).astype(np.int32), self._heads[slot]
        np.copyto(earlier[1:], runs[:-1], where=slot[1:] == slot[:-1])
        links = np.empty_like(earlier)
        links[offset] = earlier
        np.maximum.at(self._heads, slot, runs)  # a slot's head is its latest run
        self._links.frombytes(links.tobytes())


def _padded_ending(tail: Ints) -> "array[int]":
    """The last MAX_MATCH_TOKENS tokens. A shorter text is padded as the index is, so two beginnings match fully."""
    ending = array("i", tail[-MAX_MATCH_TOKENS:].tobytes())
    return _BEFORE_START[len(ending) :] + ending
