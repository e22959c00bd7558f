"""Pick the token after each row of a segment, on the device. Each row sees its own path, and no other row's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from kapitsad.kernels.plan import NO_PARENT, Picker, Picks, Sampling, paths_of
from kapitsad.kernels.sampling.noise import gumbel, position_keys
from kapitsad.kernels.sampling.topk import top_k

NUCLEUS_CANDIDATES = 1024
"""Without top_k, the nucleus is looked for among this many tokens first."""


@dataclass(frozen=True)
class PickedRows:
    logits: mx.array
    """[rows, vocabulary]"""
    tokens: mx.array
    parents: Sequence[int]
    position: int
    """Of row 0."""
    history: Sequence[int]
    """Every token before row 0, if there are penalties."""
    picker: Picker


class PendingPicks:
    """Lazy picks. `tokens` may feed the next pass before the host has seen them."""

    def __init__(self, rows: PickedRows, nucleus_candidates: int = NUCLEUS_CANDIDATES) -> None:
        self._rows = rows
        picker = rows.picker
        scores = _adjusted(rows)
        self._outputs = {"best": scores.max(axis=-1).astype(mx.float32)}  # MLX's maximum passes a NaN on
        if picker.sampling.temperature == 0:
            self.tokens = mx.argmax(scores, axis=-1)
        else:
            self.tokens = self._sample(scores, nucleus_candidates)
        self._outputs["tokens"] = self.tokens
        if picker.num_top or picker.sampling.logprobs is not None:
            self._add_logprobs()

    def arrays(self) -> list[mx.array]:
        return list(self._outputs.values())

    def read(self) -> Picks:
        """Waits for the device."""
        host = {name: np.array(array) for name, array in self._outputs.items()}
        is_finite = bool(np.isfinite(host.pop("best")).all())
        if not host.pop("covered", np.True_).all() and is_finite:
            return PendingPicks(self._rows, self._rows.logits.shape[-1]).read()
        return Picks(tokens=host.pop("tokens").astype(np.int32), is_finite=is_finite, **host)

    def _sample(self, scores: mx.array, nucleus_candidates: int) -> mx.array:
        rows, picker = self._rows, self._rows.picker
        scores, tokens = self._truncated(scores, nucleus_candidates)
        if picker.draws:
            p = mx.softmax(scores, axis=-1)
            self._outputs["draw_p"] = (p[:-1] * (tokens[:-1] == rows.tokens[1:, None])).sum(axis=-1)
            q = mx.take_along_axis(_dense(picker.draws, rows.logits.shape), tokens, axis=-1)
            residual = mx.maximum(p - q, 0)
            # Where q covers p, only rounding can reject the draw; p itself is then the right fallback.
            scores = mx.where(residual.max(axis=-1, keepdims=True) > 0, mx.log(residual), scores)
        positions = [rows.position + len(path) for path in paths_of(rows.parents)]
        noisy = _add_noise(scores, mx.array(position_keys(picker.noise_seed, positions)), tokens)
        return mx.take_along_axis(tokens, mx.argmax(noisy, axis=-1, keepdims=True), axis=-1)[:, 0]

    def _truncated(self, scores: mx.array, nucleus_candidates: int) -> tuple[mx.array, mx.array]:
        """Tempered scores, with a maximum of 0 and -inf for what is cut, and their tokens. Both [rows, candidates]."""
        sampling = self._rows.picker.sampling
        scores = scores.astype(mx.float32)
        scores = everything = (scores - scores.max(axis=-1, keepdims=True)) / max(sampling.temperature, 1e-30)
        tokens = mx.broadcast_to(mx.arange(scores.shape[-1], dtype=mx.uint32), scores.shape)
        if sampling.top_k or sampling.top_p < 1:
            scores, tokens = top_k(scores, sampling.top_k or nucleus_candidates)
        if sampling.top_p < 1:
            p = mx.exp(scores - mx.logsumexp(scores if sampling.top_k else everything, axis=-1, keepdims=True))
            scores = mx.where(mx.cumsum(p, axis=-1, inclusive=False) < max(sampling.top_p, 1e-30), scores, -mx.inf)
            if not sampling.top_k and nucleus_candidates < everything.shape[-1]:
                self._outputs["covered"] = p.sum(axis=-1) >= sampling.top_p
        if sampling.min_p > 0:
            scores = mx.where(scores >= float(np.log(sampling.min_p)), scores, -mx.inf)
        return scores, tokens

    def _add_logprobs(self) -> None:
        rows, wanted = self._rows, self._rows.picker.sampling.logprobs
        logits = rows.logits.astype(mx.float32)
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        num_top = max(rows.picker.num_top, wanted or 1)
        self._outputs["top_logprobs"], self._outputs["top_tokens"] = top_k(logprobs, num_top)
        if wanted is not None:
            self._outputs["pick_logprobs"] = logprobs[mx.arange(len(rows.parents)), self.tokens]
            parents = mx.array([0 if parent == NO_PARENT else parent for parent in rows.parents])
            self._outputs["row_logprobs"] = logprobs[parents, rows.tokens]


@mx.compile
def _add_noise(scores: mx.array, keys: mx.array, tokens: mx.array) -> mx.array:
    noisy: mx.array = scores + gumbel(mx, keys, tokens)
    return noisy


def _adjusted(rows: PickedRows) -> mx.array:
    scores, sampling, masks = rows.logits, rows.picker.sampling, rows.picker.masks
    if sampling.has_penalties:
        scores = _penalised(rows, sampling)
    if sampling.logit_bias:
        tokens, biases = mx.array(list(sampling.logit_bias)), mx.array(list(sampling.logit_bias.values()), mx.float32)
        scores = scores + mx.zeros(scores.shape[-1]).at[tokens].add(biases)
    if masks is not None:
        bits = mx.array(masks.view(np.uint32))[:, :, None] >> mx.arange(32, dtype=mx.uint32) & 1
        scores = mx.where(bits.flatten(1)[:, : scores.shape[-1]], scores, -mx.inf)
    return scores


def _penalised(rows: PickedRows, sampling: Sampling) -> mx.array:
    scores = rows.logits.astype(mx.float32)
    pairs = np.array([(path[-1], row) for path in paths_of(rows.parents) for row in path], np.int32)

    def counts_from(start: int) -> mx.array:
        """[rows, vocabulary]: how often each token stands at or after `start`, on each row's own path."""
        history = mx.array(np.array(rows.history[start:], np.int32))
        shared = mx.zeros(scores.shape[-1]).at[history].add(1)
        # Row 0 is the prompt's last token when the first token of the reply is picked.
        weights = mx.array(((pairs[:, 1] > 0) | (rows.position >= start)).astype(np.float32))
        own_tokens = rows.tokens[mx.array(pairs[:, 1])]
        return shared + mx.zeros(scores.shape).at[mx.array(pairs[:, 0]), own_tokens].add(weights)

    if (factor := sampling.repetition_penalty) != 1:
        scores = mx.where(counts_from(0) > 0, mx.where(scores > 0, scores / factor, scores * factor), scores)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = counts_from(rows.picker.num_prompt_tokens)
        scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    return scores


def _dense(draws: Sequence[Mapping[int, float]], shape: Sequence[int]) -> mx.array:
    rows, tokens, probs = zip(*((row, *entry) for row, q in enumerate(draws) for entry in q.items()), strict=True)
    return mx.zeros(shape).at[mx.array(rows), mx.array(tokens)].add(mx.array(probs, mx.float32))
