"""Gated DeltaNet and Mamba-2 over trees, in built-in operations.

Both keep a state S for each head, and a row does S ← g S + Δ kᵀ, then y = S q. DeltaNet's Δ is β (v − g S k), and
Mamba's is dt v. A pass leaves S alone and keeps each row's (k, Δ, log g), from which any path can be committed.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.activations import precise_swiglu, swiglu
from mlx_lm.models.gated_delta import gated_delta_kernel, normalize_qk

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.layers.batch import Batch
from kapitsad.kernels.layers.tree import Span, Tree
from kapitsad.kernels.state import Arrays

STEP_PADDING = 8
"""log g is repeated this often, so that every step starts on a boundary that vector loads accept."""
QK_EPSILON = 1e-6
PREFILL_CHUNK = Tree(range(-1, 127))
_METAL_DELTA_HEADS = {(128, 128, *counts) for counts in ((16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32))}


class RecurrentCache:
    def __init__(self, state: mx.array, window: mx.array) -> None:
        self.state = state
        """[value heads, value size, key size], float32."""
        self.window = window
        """[past rows + the last segment's rows, channels]: the convolution's inputs."""
        self.steps: mx.array | None = None
        """[the last segment's rows, value heads, key size + value size + STEP_PADDING]: k, Δ and log g, float32."""
        self._num_past = window.shape[0]

    def flush(self, path: Sequence[int]) -> None:
        if self.steps is None:
            return
        self.window = self.window[mx.array(past_rows(self._num_past, path))]
        if path:
            _, value_size, key_size = self.state.shape
            steps = self.steps[mx.array(list(path))].transpose(1, 0, 2)
            keys, deltas, log_g = mx.split(steps, [key_size, key_size + value_size], axis=-1)
            self.state = _advance(self.state, keys, deltas, log_g[..., 0])
        self.steps = None

    def history(self, start: int, stop: int) -> Arrays:
        return {}

    def share(self, source: "RecurrentCache", num_tokens: int) -> None:
        """It has no history to share."""

    def checkpoint(self) -> Arrays:
        return {"state": self.state, "window": self.window[: self._num_past]}

    def restore(self, arrays: Arrays) -> None:
        if arrays:
            self.state, self.window = arrays["state"], arrays["window"]

    def arrays(self) -> list[mx.array]:
        return [self.state, self.window] if self.steps is None else [self.state, self.window, self.steps]


def past_rows(num_past: int, path: Sequence[int]) -> list[int]:
    """The rows of a window that a convolution looks back on after this path."""
    return [*range(num_past), *(num_past + row for row in path)][len(path) :]


def tap_rows(num_past: int, tree: Tree) -> list[list[int]]:
    """For each row, the rows of the window that its convolution reads, oldest first."""
    taps: list[list[int]] = []
    for row, parent in enumerate(tree.parents):
        taps.append([*(taps[parent][1:] if row else range(num_past)), num_past + row])
    return taps


@dataclass(frozen=True)
class Columns:
    """Where each part starts in a projected row. The convolution's channels are q, k and v, in either order."""

    channels: int
    q: int
    k: int
    v: int
    gate: int
    dt: int
    beta: int | None = None
    """Only DeltaNet has one."""


@dataclass(eq=False)
class Recurrence:
    """Turns projected rows into gated outputs: normalised for each head in DeltaNet, not yet normalised in Mamba."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    columns: Columns
    conv_weight: mx.array
    """[taps, channels]"""
    conv_bias: mx.array
    a_log: mx.array
    dt_bias: mx.array
    output_weight: mx.array
    """DeltaNet's norm, [value size], or Mamba's skip connection, [value heads]."""
    norm_epsilon: float = 0.0
    dt_limits: tuple[float, float] = (0.0, float("inf"))

    def new_cache(self) -> RecurrentCache:
        num_taps, num_channels = self.conv_weight.shape
        state = mx.zeros((self.num_value_heads, self.value_size, self.key_size))
        return RecurrentCache(state, mx.zeros((num_taps - 1, num_channels), self.conv_weight.dtype))

    def run(self, projected: mx.array, spans: Sequence[Span], batch: Batch, slot: int) -> list[mx.array]:
        """The outputs of these spans, given the whole pass's rows."""
        return [self._run_span(batch.cut(projected, span), span, batch, slot) for span in spans]

    def _run_span(self, projected: mx.array, span: Span, batch: Batch, slot: int) -> mx.array:
        cache: RecurrentCache = batch.cache(span, slot)
        cache.flush(span.path)
        at, num_rows, num_heads = self.columns, span.tree.num_rows, self.num_value_heads
        mixed = self._convolve(projected[:, at.channels : at.channels + self.conv_bias.size], cache, span, batch)
        q = _heads(mixed, at.q - at.channels, self.num_key_heads, self.key_size)
        k = _heads(mixed, at.k - at.channels, self.num_key_heads, self.key_size)
        v = _heads(mixed, at.v - at.channels, num_heads, self.value_size)
        gate = _heads(projected, at.gate, num_heads, self.value_size)
        dt, log_g = _decay(projected[:, at.dt : at.dt + num_heads], self.dt_bias, self.a_log, self.dt_limits)

        if at.beta is None:
            scan = _scan_chain if span.is_prefill else functools.partial(_scan_tree, tree=span.tree)
            y = scan(cache, batch, q, k, v * dt[..., None], log_g).astype(v.dtype)
            output: mx.array = swiglu(gate, y + v * self.output_weight[:, None].astype(v.dtype))
        else:
            q, k = normalize_qk(q, k, inv_scale=self.key_size**-0.5, eps=QK_EPSILON)
            beta = mx.sigmoid(projected[:, at.beta : at.beta + num_heads].astype(mx.float32))
            if span.is_prefill:
                inputs = (q[None], k[None], v[None], mx.exp(log_g)[None], beta[None], cache.state[None])
                y, cache.state = (array.squeeze(0) for array in self._delta_scan()(*inputs))
            else:
                y = _scan_tree(cache, batch, q, k, v, log_g, span.tree, beta)
            output = precise_swiglu(v, gate, mx.fast.rms_norm(y.astype(v.dtype), self.output_weight, self.norm_epsilon))
        return output.reshape(num_rows, -1)

    def _delta_scan(self) -> Callable[..., Sequence[mx.array]]:
        """On Metal, MLX's own takes dozens of operations a token for other heads than these, such as a shard's."""
        heads = self.key_size, self.value_size, self.num_key_heads, self.num_value_heads
        is_uncovered = is_on_gpu() and mx.metal.is_available() and heads not in _METAL_DELTA_HEADS
        return gated_delta_kernel if is_uncovered and self.key_size % 32 == 0 else mx.fast.gated_delta_update

    def _convolve(self, inputs: mx.array, cache: RecurrentCache, span: Span, batch: Batch) -> mx.array:
        num_past, num_rows = cache.window.shape[0], inputs.shape[0]
        window = mx.concatenate([cache.window, inputs])
        # Gathering copies, where a slice would keep the whole chunk alive.
        cache.window = window[batch.shared(mx.arange, num_rows, num_rows + num_past)] if span.is_prefill else window
        if span.tree.is_chain:
            taps = [window[tap : tap + num_rows] for tap in range(num_past + 1)]
        else:
            taps = [window[rows] for rows in batch.shared(_tap_indices, num_past, span.tree)]
        mixed: mx.array = _activate(taps, list(self.conv_weight), self.conv_bias)
        return mixed


def _heads(rows: mx.array, start: int, num_heads: int, size: int) -> mx.array:
    return rows[:, start : start + num_heads * size].reshape(-1, num_heads, size)


def _tap_indices(num_past: int, tree: Tree) -> list[mx.array]:
    return [mx.array(rows) for rows in zip(*tap_rows(num_past, tree), strict=True)]


@functools.partial(mx.compile, shapeless=True)
def _activate(taps: list[mx.array], weights: list[mx.array], bias: mx.array) -> mx.array:
    total = sum((tap.astype(mx.float32) * weight for tap, weight in zip(taps, weights, strict=True)), bias)
    return (total * mx.sigmoid(total)).astype(bias.dtype)


@functools.partial(mx.compile, shapeless=True)
def _decay(raw: mx.array, bias: mx.array, a_log: mx.array, limits: tuple[float, float]) -> tuple[mx.array, mx.array]:
    """dt and log g. The latter is never taken from g, which underflows."""
    dt = mx.clip(nn.softplus(raw.astype(mx.float32) + bias), *limits)
    return dt, -mx.exp(a_log.astype(mx.float32)) * dt


def _scan_tree(
    cache: RecurrentCache,
    batch: Batch,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    log_g: mx.array,
    tree: Tree,
    beta: mx.array | None = None,
) -> mx.array:
    """Every row's y at once, with no state per row. Arguments and result are [rows, heads, ...]."""
    num_heads = v.shape[1]
    q, k, v = (mx.repeat(x.transpose(1, 0, 2), num_heads // x.shape[1], axis=0).astype(mx.float32) for x in (q, k, v))
    ancestry = batch.shared(_ancestry, tree)
    on_path = ancestry * log_g.T[:, None]  # [heads, rows, rows]
    from_state = mx.exp(on_path.sum(axis=-1, keepdims=True))
    # Summing only the rows between two loses nothing, where a difference of long sums would cancel.
    between = ancestry * mx.exp(on_path @ (1 - ancestry).T)
    state, keys = cache.state.transpose(0, 2, 1), k.transpose(0, 2, 1)
    deltas = v
    if beta is not None:
        beta = beta.T[..., None]
        deltas = beta * (v - from_state * (k @ state))
        if tree.num_rows > 1:
            deltas = _invert(beta * between * (k @ keys), batch.shared(_block_pairs, tree.num_rows)) @ deltas
    padded_log_g = mx.repeat(log_g.T[..., None], STEP_PADDING, axis=-1)
    cache.steps = mx.concatenate([k, deltas, padded_log_g], axis=-1).transpose(1, 0, 2)
    return (from_state * (q @ state) + (between * (q @ keys)) @ deltas).transpose(1, 0, 2)


def _scan_chain(
    cache: RecurrentCache, batch: Batch, q: mx.array, k: mx.array, v: mx.array, log_g: mx.array
) -> mx.array:
    """Mamba's prefill: chunks, each a tree without branches that is committed at once."""
    outputs = []
    for start in range(0, q.shape[0], PREFILL_CHUNK.num_rows):
        chunk = [x[start : start + PREFILL_CHUNK.num_rows] for x in (q, k, v, log_g)]
        tree = batch.shared(Tree, PREFILL_CHUNK.parents[: chunk[0].shape[0]])
        outputs.append(_scan_tree(cache, batch, chunk[0], chunk[1], chunk[2], chunk[3], tree))
        keys = mx.repeat(chunk[1].transpose(1, 0, 2), v.shape[1] // k.shape[1], axis=0)
        cache.state = _advance(cache.state, keys, chunk[2].transpose(1, 0, 2), chunk[3].T)
    cache.steps = None
    return mx.concatenate(outputs)


def _advance(state: mx.array, keys: mx.array, deltas: mx.array, log_g: mx.array) -> mx.array:
    """The state after consecutive steps, given as [heads, steps, ...]."""
    remaining = mx.exp(mx.cumsum(log_g, axis=1, reverse=True, inclusive=False))[..., None]
    return mx.exp(log_g.sum(axis=1))[:, None, None] * state + (remaining * deltas).transpose(0, 2, 1) @ keys


def _invert(lower: mx.array, block_pairs: list[mx.array]) -> mx.array:
    """(I + L)⁻¹ for the part of L below the diagonal, by blocks of doubling size.

    The shorter series (I − L)(I + L²)(I + L⁴)... cancels catastrophically on the nearly equal keys of repeated tokens.
    """
    inverse = mx.eye(lower.shape[-1]) - lower * block_pairs[0]
    for pairs in block_pairs[1:]:
        inverse = inverse - inverse @ (lower * pairs) @ inverse
    return inverse


def _ancestry(tree: Tree) -> mx.array:
    return mx.array(tree.ancestry.astype(np.float32))


def _block_pairs(num_rows: int) -> list[mx.array]:
    """For each block size, the pairs of rows that first fall into one block at twice that size."""
    rows = np.arange(num_rows)
    differing = rows[:, None] ^ rows
    return [mx.array((differing >> bit == 1).astype(np.float32)) for bit in range((num_rows - 1).bit_length())]
