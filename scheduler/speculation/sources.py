"""Where drafts come from. A source answers for a path: the tokens drafted so far, after the anchor."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from kapitsad.kernels.plan import LEAF, Ints, Lattice

Path = tuple[int, ...]
MAX_CHILDREN = 16


class Source(Protocol):
    name: str
    is_distribution: bool
    """Its q is a model's probability at temperature 1, which temperature and the sampler's noise then act on."""

    def children(self, path: Path) -> Mapping[int, float]:
        """Tokens and their q. A path is asked for only after its parent."""


class Lookup:
    """Continues the earlier places that end as the conversation now does.

    Each place votes for its next token with the square of its match length, against a fixed vote for none of them.
    A place in the prompt votes more: a reply copies its prompt more faithfully than it repeats itself.
    """

    name, is_distribution = "lookup", False
    _MAX_PLACES, _MAX_MATCH_TOKENS, _NONE_VOTE, _PROMPT_WEIGHT = 32, 48, 8.0, 4

    def __init__(self, history: Ints, num_prompt_tokens: int) -> None:
        self._history, self._num_prompt_tokens = history, num_prompt_tokens
        self._places: dict[Path, list[tuple[int, int]]] = {(): self._search()}

    def children(self, path: Path) -> Mapping[int, float]:
        votes: dict[int, float] = {}
        size = len(self._history)
        for position, match_tokens in self._places.get(path, ()):
            # A repeating pattern runs on into the draft itself.
            token = int(self._history[position]) if position < size else path[position - size]
            weight = self._PROMPT_WEIGHT if position < self._num_prompt_tokens else 1
            votes[token] = votes.get(token, 0) + weight * min(match_tokens, self._MAX_MATCH_TOKENS) ** 2
            self._places.setdefault((*path, token), []).append((position + 1, match_tokens + 1))
        total = self._NONE_VOTE + sum(votes.values())
        return {token: votes[token] / total for token in sorted(votes, key=lambda t: -votes[t])[:MAX_CHILDREN]}

    def _search(self) -> list[tuple[int, int]]:
        """The longest matches, the latest among equals, as (position of the next token, match length)."""
        history = self._history
        ends = np.flatnonzero(history[:-1] == history[-1])
        for back in range(1, min(8, len(history))):
            if len(ends) <= self._MAX_PLACES:
                break
            longer = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
            if not len(longer):
                break
            ends = longer
        ends = ends[-self._MAX_PLACES :]
        backs = np.arange(min(self._MAX_MATCH_TOKENS, len(history)))
        places = ends[:, None] - backs
        lengths = ((places >= 0) & (history[places] == history[-1 - backs])).cumprod(axis=1).sum(axis=1)
        return list(zip((ends + 1).tolist(), lengths.tolist(), strict=True))


class EchoTable:
    """The target's own likeliest tokens, as it last gave them after the same one or two tokens of this reply."""

    NUM_TOP = 8
    _MAX_ENTRIES = 8192

    def __init__(self) -> None:
        self._entries: dict[Path, Mapping[int, float]] = {}

    def remember(self, before: int, token: int, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        likeliest = {t: math.exp(logprob) for t, logprob in zip(tokens[: self.NUM_TOP], logprobs, strict=False)}
        self._entries[before, token] = self._entries[token,] = likeliest
        while len(self._entries) > self._MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]

    def recall(self, context: Path) -> Mapping[int, float]:
        """Discounted, since so short a context says little: undiscounted, it would drown a long match's evidence."""
        for length, trust in ((2, 0.5), (1, 0.25)):
            if likeliest := self._entries.get(context[-length:]):
                return {token: trust * q for token, q in likeliest.items()}
        return {}


class Echo:
    name, is_distribution = "echo", True

    def __init__(self, table: EchoTable, history: Ints) -> None:
        self._table, self._tail = table, tuple(history[-2:].tolist())

    def children(self, path: Path) -> Mapping[int, float]:
        return self._table.recall(self._tail + path)


class Drafted:
    """A drafter's lattice."""

    name, is_distribution = "drafter", True

    def __init__(self, lattice: Lattice) -> None:
        self._tokens, self._q, self._next = lattice.tokens, np.exp(lattice.log_q), lattice.nodes
        self._nodes: dict[Path, int] = {(): 0 if len(lattice.tokens) else LEAF}

    def children(self, path: Path) -> Mapping[int, float]:
        if path not in self._nodes:
            parent = self._nodes.get(path[:-1], LEAF)
            tokens = [] if parent == LEAF else self._tokens[parent].tolist()
            self._nodes[path] = int(self._next[parent, tokens.index(path[-1])]) if path[-1] in tokens else LEAF
        node = self._nodes[path]
        if node == LEAF:
            return {}
        # NaN from a broken drafter fails the test too.
        return {t: q for t, q in zip(self._tokens[node].tolist(), self._q[node].tolist(), strict=True) if 0 < q < 2}


class Forced:
    """What a grammar leaves no choice about. The target may still spell it with other tokens."""

    name, is_distribution = "grammar", False

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tuple(tokens)

    def children(self, path: Path) -> Mapping[int, float]:
        depth = len(path)
        return {self._tokens[depth]: 0.95} if depth < len(self._tokens) and path == self._tokens[:depth] else {}
