"""An ordinary small model as a drafter. It steps along one spine, and each step's runners-up become branches."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from statistics import median_low
from typing import Self, cast

import mlx.core as mx
import numpy as np

from kapitsad.kernels.drafters.base import DrafterState
from kapitsad.kernels.drafters.scoring import MAX_CANDIDATES
from kapitsad.kernels.plan import LEAF, DraftRequest, Floats, Ints, Lattice
from kapitsad.kernels.sampling.noise import host_gumbel
from kapitsad.kernels.state import Arrays
from kapitsad.kernels.targets.base import Rows, Target, TargetState
from kapitsad.kernels.transfer import Download, upload

MAX_STEPS = 15
_MAX_UNREAD_TOKENS = 31
_MIN_SPINE_PROB = 0.05
"""A member below this leaves the pass to the others."""
_UNKNOWN_STEP_TOKENS = 0.25
"""What a step is taken to cost until time has a price."""


@dataclass
class HitRate:
    """How often guesses of one sort were right. Old ones fade, and so does the weight of `prior`."""

    hits: float = 0.0
    guesses: float = 0.0

    def record(self, was_right: bool) -> None:
        self.hits, self.guesses = 0.99 * self.hits + was_right, 0.99 * self.guesses + 1

    def estimate(self, prior: float) -> float:
        return (self.hits + 4 * prior) / (self.guesses + 4)


class ModelState:
    """The small model's own state, which lags behind the committed tokens by `_unread`, or leads them by `_ahead`.

    An attention cache commits each guess and is cut back afterwards. A recurrent one cannot be, so every step runs
    the whole spine again without committing it, and the part that proves right is committed in the end.
    """

    def __init__(self, model: Target, inner: TargetState) -> None:
        self._model, self._inner = model, inner
        self._can_cut = not model.footprint.checkpoint_bytes
        self.num_tokens = inner.num_tokens
        self._unread: list[int] = []
        self._ahead: list[int] = []
        self._holds_ahead = False
        self._guesses: deque[tuple[int, Sequence[HitRate]]] = deque()
        """The last draft's anchor and spine, each with the rates that its outcome counts towards."""

    def extend(self, tokens: Sequence[int], taps: mx.array | None, rows: Sequence[int] | None = None) -> None:
        self.num_tokens += len(tokens)
        self._unread += tokens
        for token in tokens[: MAX_STEPS + 1]:
            self._judge(token)
        if len(self._unread) > _MAX_UNREAD_TOKENS:
            self.flush()

    def flush(self) -> None:
        self._settle()
        if self._unread:
            rows = Rows(self._inner, range(-1, len(self._unread) - 1), 0, is_prefill=True)
            self._model.forward(_known(self._model, self._unread), [rows])
            self._unread = []
        self._inner.flush()

    def history(self, num_tokens: int, start: int = 0) -> Arrays:
        self.flush()
        return self._inner.history(num_tokens, start)

    def fork(self, num_tokens: int, checkpoint: Arrays) -> Self:
        self.flush()
        return type(self)(self._model, self._inner.fork(num_tokens, checkpoint))

    def checkpoint(self) -> Arrays:
        self.flush()
        return self._inner.checkpoint()

    def arrays(self) -> list[mx.array]:
        return self._inner.arrays()

    def begin_draft(self, anchor: int) -> None:
        self._judge(anchor)
        self._guesses = deque([(anchor, ())])
        self._settle()

    def begin_step(self, token: int) -> tuple[list[int], Rows]:
        """The rows that give the logits after `token`. They carry any unread tokens."""
        self._ahead.append(token)
        tokens = self._unread + (self._ahead[-1:] if self._can_cut else self._ahead)
        return tokens, Rows(self._inner, range(-1, len(tokens) - 1), 1)

    def end_step(self, guess: int, rates: Sequence[HitRate]) -> None:
        if num_committed := len(self._unread) + self._can_cut:
            self._inner.commit(range(num_committed))
        self._holds_ahead = self._can_cut or not num_committed  # a commit drops the segment's other rows
        self._unread = []
        self._guesses.append((guess, rates))

    def _settle(self) -> None:
        """Keep the rows ahead that turned out to be the next tokens, and take back the others."""
        pairs = zip(self._ahead if self._holds_ahead else (), self._unread, strict=False)
        num_right = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if self._can_cut and self._ahead:
            self._inner.cut(self.num_tokens - len(self._unread) + num_right)
        elif num_right:
            self._inner.commit(range(num_right))
        self._unread, self._ahead = self._unread[num_right:], []

    def _judge(self, token: int) -> None:
        if self._guesses:
            guess, rates = self._guesses.popleft()
            for rate in rates:
                rate.record(guess == token)
            if guess != token:
                self._guesses.clear()


@dataclass
class _Spine:
    state: ModelState
    request: DraftRequest
    tip: int
    prob: float = 1.0
    steps: list[tuple[Ints, Floats, int]] = field(default_factory=list)
    """Each step's candidates, their log q, and which one the spine follows."""

    @property
    def mode(self) -> str:
        return "greedy" if not self.request.temperature else "drawn" if self.request.noise_seed is None else "matched"

    def choose(self, tokens: Ints, log_q: Floats) -> float:
        """Follow the candidate that the target is likeliest to pick; returns the drafter's confidence in it."""
        scores = log_q.astype(np.float64) / max(self.request.temperature or 1, 1e-30)
        if self.mode == "matched":
            assert self.request.noise_seed is not None
            scores += host_gumbel(self.request.noise_seed, self.state.num_tokens + 1 + len(self.steps), tokens)
        choice = int(scores.argmax())
        self.tip = int(tokens[choice])
        self.steps.append((tokens, log_q, choice))
        if not np.isfinite(scores[choice]):
            return 0.0
        return float(np.exp(log_q).sum() / np.exp(scores - scores[choice]).sum())

    def lattice(self) -> Lattice:
        tokens, log_q, choices = zip(*self.steps, strict=True)
        nodes = np.full((len(tokens), len(tokens[0])), LEAF, np.int32)
        for step, choice in enumerate(choices[:-1]):
            nodes[step, choice] = step + 1
        return Lattice(np.stack(tokens), np.stack(log_q), nodes)


class ModelDrafter:
    kind = "model"
    taps: Sequence[int] = ()

    def __init__(self, model: Target, target_vocab_size: int) -> None:
        self._model = model
        self._vocab_size = min(model.vocab_size, target_vocab_size)  # models pad one vocabulary differently
        self.footprint = model.footprint
        self._step_ms: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=9))
        """Recent steps, by their number of members."""
        self._rates: dict[tuple[str, int | None], HitRate] = defaultdict(HitRate)
        """By mode, and by tenth of confidence or over all."""

    def new_state(self, num_tokens: int = 0, arrays: Arrays | None = None) -> ModelState:
        return ModelState(self._model, self._model.new_state(num_tokens, arrays))

    def catch_up(self, states: Sequence[DrafterState]) -> None:
        """Each state reads its own unread tokens, when they are many."""

    def trim(self) -> None:
        self._model.trim()

    def draft(
        self, states: Sequence[DrafterState], requests: Sequence[DraftRequest], tokens_per_ms: float
    ) -> list[Lattice]:
        members = zip(cast(Sequence[ModelState], states), requests, strict=True)
        active = spines = [_Spine(state, request, request.anchor) for state, request in members]
        for spine in spines:
            spine.state.begin_draft(spine.request.anchor)
        while active:
            step_ms = self._step(active)
            active = [
                spine
                for spine in active
                if spine.prob >= _MIN_SPINE_PROB and len(spine.steps) < min(spine.request.max_depth, MAX_STEPS)
            ]
            gained_tokens = sum(spine.prob * self._rates[spine.mode, None].estimate(0.7) for spine in active)
            if gained_tokens < (step_ms * tokens_per_ms or _UNKNOWN_STEP_TOKENS):
                break
        return [spine.lattice() for spine in spines]

    def _step(self, spines: Sequence[_Spine]) -> float:
        """Lengthen every spine in one pass. Returns what such a step usually takes, in milliseconds."""
        started_s = time.perf_counter()
        tokens, segments = zip(*(spine.state.begin_step(spine.tip) for spine in spines), strict=True)
        logits = self._model.forward(_known(self._model, [t for own in tokens for t in own]), segments).logits
        assert logits is not None
        download = Download(self._model.choices.shortlist(logits[:, : self._vocab_size], MAX_CANDIDATES))
        mx.async_eval(download.pending, [spine.state.arrays() for spine in spines])
        best, ids, log_total = download.read()
        with np.errstate(invalid="ignore"):
            log_q = np.fmax(best - log_total, -np.inf)
        for spine, own_ids, own_log_q in zip(spines, ids, log_q, strict=True):
            confidence = spine.choose(own_ids.astype(np.int32), own_log_q)
            rate = self._rates[spine.mode, int(confidence * 10)]
            spine.prob *= rate.estimate(confidence)
            spine.state.end_step(spine.tip, (rate, self._rates[spine.mode, None]))
        times_ms = self._step_ms[len(spines)]
        times_ms.append((time.perf_counter() - started_s) * 1e3)
        return median_low(times_ms)


def _known(model: Target, tokens: Sequence[int]) -> mx.array:
    """The target may have more tokens than the drafter; any stand-in will do for those."""
    return upload(np.array([token if token < model.vocab_size else 0 for token in tokens], np.uint32))[0]
