"""Where drafts come from. A source answers for a path: the tokens drafted so far, after the anchor."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import exp
from typing import Protocol

import numpy as np

from kapitsad.kernels.plan import LEAF, Ints, Lattice
from kapitsad.scheduler.request import Request
from kapitsad.scheduler.speculation.index import MAX_MATCH_TOKENS, PIECE_TOKENS, Place, TextIndex

Path = tuple[int, ...]
MAX_CHILDREN = 16
_EXPECTED_REPLY_TOKENS = 16_384
_NEGLIGIBLE_LOG_RATIO = 6.0
"""A candidate whose log-probability is this far below the best one's is not worth even scoring."""
_NO_TOKEN = -1
_NO_CHILDREN: Mapping[int, float] = {}


class Source(Protocol):
    name: str
    is_distribution: bool
    """Its q is a model's probability, after the request's temperature, so tokens may be drawn from it."""

    def children(self, path: Path) -> Mapping[int, float]:
        """Tokens and their q. A path is asked for only after its parent."""


class _Copier:
    """Continues the places in a text that end as the conversation now does.

    Each place votes for its next token with the square of its match length, against a fixed vote for none of them.
    """

    is_distribution = False
    _NONE_VOTE, _FAVOURED_WEIGHT = 8.0, 4

    def __init__(self, expected_tokens: int) -> None:
        self._index = TextIndex(expected_tokens)
        self._places: dict[Path, list[Place]] = {}
        self._favoured = range(0)
        """The positions whose votes weigh more."""

    def children(self, path: Path) -> Mapping[int, float]:
        if not (places := self._places.get(path)):
            return _NO_CHILDREN
        votes: dict[int, float] = {}
        followers: dict[int, list[Place]] = {}
        index, size, total = self._index, len(self._index), self._NONE_VOTE
        for position, match_tokens in places:
            token = index[position] if position < size else self._past_the_end(path, position - size)
            if token >= 0:  # an image's marks are no tokens either
                vote = match_tokens * match_tokens * (self._FAVOURED_WEIGHT if position in self._favoured else 1)
                votes[token] = votes.get(token, 0) + vote
                total += vote
                followers.setdefault(token, []).append((position + 1, match_tokens + (match_tokens < MAX_MATCH_TOKENS)))
        children = {}
        for token in votes if len(votes) <= MAX_CHILDREN else sorted(votes, key=votes.__getitem__)[-MAX_CHILDREN:]:
            children[token], self._places[*path, token] = votes[token] / total, followers[token]
        return children

    def _past_the_end(self, path: Path, offset: int) -> int:
        return _NO_TOKEN


class Lookup(_Copier):
    """Copies from the conversation itself, favouring the prompt: a reply copies that more faithfully than itself."""

    name = "lookup"

    def __init__(self, num_prompt_tokens: int, max_tokens: int = 0) -> None:
        super().__init__(num_prompt_tokens + min(max_tokens, _EXPECTED_REPLY_TOKENS))
        self._favoured, self._is_whole = range(num_prompt_tokens), False

    def catch_up(self, history: Ints) -> bool:
        return self._index.catch_up(history)

    def is_promising(self, history: Ints) -> bool:
        return self._index.has_match(history, len(history))

    def aim(self, history: Ints) -> None:
        """Call it before each tree. A long history that is not yet indexed to its end is searched as far as it is."""
        self._is_whole = len(history) - len(self._index) <= PIECE_TOKENS and self._index.catch_up(history)
        self._places = {(): self._index.places(history, len(history))}

    def _past_the_end(self, path: Path, offset: int) -> int:
        """A match that reaches the end of the history goes on into the draft, so a repeating pattern continues."""
        return path[offset] if self._is_whole else _NO_TOKEN


class Prediction(_Copier):
    """Copies from the text that the client expects the reply to be.

    After an edit, the places just past the last long match are favoured, so a token or two finds the place again.
    """

    name = "prediction"
    _SURE_MATCH_TOKENS, _NEAR_TOKENS = 8, 128

    def __init__(self, tokens: Sequence[int]) -> None:
        super().__init__(len(tokens))
        self._tokens, self._favoured = np.array(tokens, np.int32), range(self._NEAR_TOKENS)

    def catch_up(self) -> bool:
        return self._index.catch_up(self._tokens)

    def is_promising(self, reply: Ints) -> bool:
        return self._index.has_match(reply, len(self._index))

    def aim(self, reply: Ints) -> None:
        places = self._index.places(reply, len(self._index))
        self._places = {(): places}
        position, match_tokens = max(places, key=lambda place: (place[1], place[0] in self._favoured), default=(0, 0))
        if match_tokens >= self._SURE_MATCH_TOKENS:
            self._favoured = range(position, position + self._NEAR_TOKENS)


class Echo:
    """The target's own likeliest tokens, as it last gave them after the same one or two tokens of this reply."""

    name, is_distribution = "echo", True
    NUM_TOP = 8
    _MAX_ENTRIES = 8192

    def __init__(self, temperature: float = 0.0) -> None:
        self._temperature = temperature
        self._entries: dict[Path, tuple[Sequence[int], Sequence[float]]] = {}
        self._tail: Path = ()

    def remember(self, before: int, token: int, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        self._entries[before, token] = self._entries[token,] = tokens[: self.NUM_TOP], logprobs[: self.NUM_TOP]
        if len(self._entries) > self._MAX_ENTRIES:
            self._entries = dict(list(self._entries.items())[self._MAX_ENTRIES // 4 :])

    def aim(self, history: Ints) -> None:
        self._tail = tuple(history[-2:].tolist())

    def children(self, path: Path) -> Mapping[int, float]:
        """Their q is scaled down, since a context of one or two tokens must not outweigh a long match."""
        context = self._tail + path
        for length, trust in ((2, 0.5), (1, 0.25)):
            if entry := self._entries.get(context[-length:]):
                return _tempered(*entry, self._temperature, trust)
        return _NO_CHILDREN


class Drafted:
    """A drafter's lattice."""

    name, is_distribution = "drafter", True

    def __init__(self, lattice: Lattice, temperature: float = 0.0) -> None:
        self._lattice, self._temperature = lattice, temperature
        self._nodes: dict[Path, int] = {(): 0 if len(lattice.tokens) else LEAF}
        self._read: dict[int, tuple[list[int], Mapping[int, float]]] = {LEAF: ([], _NO_CHILDREN)}

    def children(self, path: Path) -> Mapping[int, float]:
        lattice = self._lattice
        if (node := self._nodes.get(path)) is None:
            parent = self._nodes.get(path[:-1], LEAF)
            tokens = self._read[parent][0]
            node = lattice.nodes.item(parent, tokens.index(path[-1])) if path[-1] in tokens else LEAF
            self._nodes[path] = node
        if node not in self._read:
            tokens = lattice.tokens[node].tolist()
            self._read[node] = tokens, _tempered(tokens, lattice.log_q[node].tolist(), self._temperature)
        return self._read[node][1]


def _tempered(
    tokens: Sequence[int], log_qs: Sequence[float], temperature: float, trust: float = 1.0
) -> Mapping[int, float]:
    """The likely candidates, sharing out the probability of them all as softmax(log q / T). Greedy leaves q alone."""
    best = max(log_qs)
    if not -80 < best < 1:  # NaN from a broken drafter fails the test too
        return _NO_CHILDREN
    least = best - _NEGLIGIBLE_LOG_RATIO * (temperature or 1.0)
    if not temperature:
        return {tokens[i]: trust * exp(log_q) for i, log_q in enumerate(log_qs) if log_q >= least}
    weights = {tokens[i]: exp((log_q - best) / temperature) for i, log_q in enumerate(log_qs) if log_q >= least}
    scale = trust * min(1.0, sum(map(exp, log_qs))) / sum(weights.values())
    for token in weights:
        weights[token] *= scale
    return weights


class Forced:
    """What a grammar leaves no choice about. The target may still spell it with other tokens."""

    name, is_distribution = "grammar", False

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tuple(tokens)

    def children(self, path: Path) -> Mapping[int, float]:
        depth = len(path)
        is_on_it = depth < len(self._tokens) and path == self._tokens[:depth]
        return {self._tokens[depth]: 0.95} if is_on_it else _NO_CHILDREN


class OwnSources:
    """The sources that live as long as one sequence. Their indexes are made when they are first needed."""

    def __init__(self, request: Request) -> None:
        self._num_prompt_tokens, self._max_tokens = len(request.prompt), request.max_tokens
        self._predicted = request.prediction
        self.echo = Echo(request.sampling.temperature)
        self.is_behind = True
        """A prompt or a prediction is not yet indexed to its end."""
        self.was_promising = False
        """The last answer of `is_promising`."""

    def catch_up(self, history: Ints) -> None:
        """Index one more piece, while a pass runs."""
        is_whole = self._lookup.catch_up(history)
        self.is_behind = not ((self._prediction is None or self._prediction.catch_up()) and is_whole)

    def is_promising(self, history: Ints) -> bool:
        """Whether the reply seems to be copying something. It costs far less than a tree."""
        self.catch_up(history)
        is_predicted = self._prediction and self._prediction.is_promising(history[self._num_prompt_tokens :])
        self.was_promising = is_predicted or self._lookup.is_promising(history)
        return self.was_promising

    def copiers(self, history: Ints) -> list[Source]:
        """Lookup and any prediction, ready for a tree that follows this history."""
        self._lookup.aim(history)
        if self._prediction is None:
            return [self._lookup]
        self._prediction.aim(history[self._num_prompt_tokens :])
        return [self._prediction, self._lookup]

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self._num_prompt_tokens, self._max_tokens)

    @cached_property
    def _prediction(self) -> Prediction | None:
        return Prediction(self._predicted) if len(self._predicted) else None
