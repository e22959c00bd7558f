"""Gated DeltaNet and Mamba-2 for all the segments of a pass, as two steps: the convolution, then each head's scan.

The arithmetic and the caches' layout are those of layers/recurrence.py. A tree leaves the state alone, and a row adds
its ancestors' steps to what it reads from it. A prompt's rows advance the state one by one.
"""

import functools
import math
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kapitsad.kernels.cpu.jit import Floats, compile_function, helper, reader, shifted
from kapitsad.kernels.cpu.memory import address, host
from kapitsad.kernels.cpu.pool import Step
from kapitsad.kernels.cpu.product import inverse_rms
from kapitsad.kernels.cpu.segments import read_pass, read_segment
from kapitsad.kernels.cpu.vectors import load, sigmoid, splat, store, total
from kapitsad.kernels.layers.recurrence import QK_EPSILON, STEP_PADDING, Recurrence, RecurrentCache, past_rows
from kapitsad.kernels.layers.tree import Span
from kapitsad.kernels.state import Arrays

_WIDTH = 8
_MAX_HEAD_SIZE = 4096


class RecurrentPlaces(NamedTuple):
    """One sequence's arrays for one layer."""

    state: Floats
    past: Floats
    """The convolution's inputs just before the segment."""
    window: Floats
    old_steps: Floats
    num_old_steps: int
    """How many of the path's steps the state still lacks."""
    steps: Floats


class _Layer(NamedTuple):
    layer: int
    num_key_heads: int
    num_heads: int
    key_size: int
    value_size: int
    num_taps: int
    num_channels: int
    channels: int
    q: int
    k: int
    v: int
    gate: int
    dt: int
    beta: int
    """Negative in Mamba."""
    conv_weight: Floats
    conv_bias: Floats
    a_log: Floats
    dt_bias: Floats
    output_weight: Floats
    norm_epsilon: float
    min_dt: float
    max_dt: float
    current_pass: int
    projected: Floats
    width: int
    output: Floats


def supports(mixer: object) -> bool:
    if not isinstance(mixer, Recurrence):
        return False
    return all(size % _WIDTH == 0 and size <= _MAX_HEAD_SIZE for size in (mixer.key_size, mixer.value_size))


class CpuRecurrentCache(RecurrentCache):
    """The kernel advances the state in place, so a state that anything else has seen is copied first."""

    _own_state: mx.array | None = None

    def checkpoint(self) -> Arrays:
        self._own_state = None
        return super().checkpoint()

    def begin(self, span: Span) -> tuple[RecurrentPlaces, list[Any]]:
        """Take the arrays that this pass will fill. Also returns those that must be kept until it has run."""
        if self.state is not self._own_state:
            self.state = self._own_state = mx.array(host(self.state))
        path, num_rows = (() if self.steps is None else span.path), span.tree.num_rows
        past = host(self.window)[past_rows(self._num_past, path)]
        old_steps = past if self.steps is None else host(self.steps)
        window = np.zeros((self._num_past + (0 if span.is_prefill else num_rows), past.shape[1]), np.float32)
        kept = past[num_rows:] if span.is_prefill else past
        window[: len(kept)] = kept
        num_heads, value_size, key_size = self.state.shape
        steps = np.zeros(
            (num_rows * (not span.is_prefill), num_heads, key_size + value_size + STEP_PADDING), np.float32
        )
        self.window, self.steps = mx.array(window), None if span.is_prefill else mx.array(steps)
        before = map(address, (host(self.state), past, host(self.window), old_steps))
        after = 0 if self.steps is None else address(host(self.steps))
        return RecurrentPlaces._make((*before, len(path), after)), [past, old_steps]


class CpuRecurrence:
    def __init__(self, mixer: Recurrence, layer: int) -> None:
        """`layer` counts the recurrent layers on this kernel."""
        self.mixer, at = mixer, mixer.columns
        weights = mixer.conv_weight, mixer.conv_bias, mixer.a_log, mixer.dt_bias, mixer.output_weight
        self._weights = [host(own.astype(mx.float32)) for own in weights]
        sizes = mixer.num_key_heads, mixer.num_value_heads, mixer.key_size, mixer.value_size, *mixer.conv_weight.shape
        columns = at.channels, at.q, at.k, at.v, at.gate, at.dt, -1 if at.beta is None else at.beta
        self._constants = layer, *sizes, *columns, *map(address, self._weights), mixer.norm_epsilon, *mixer.dt_limits

    def new_cache(self) -> CpuRecurrentCache:
        empty = self.mixer.new_cache()
        return CpuRecurrentCache(empty.state, empty.window)

    def steps(self, current_pass: int, projected: int, width: int, output: int, num_segments: int) -> list[Step]:
        """They overwrite the convolution's channels of `projected`."""
        arguments = _Layer._make((*self._constants, current_pass, projected, width, output))
        convolver, scanner = compiled()
        num_items = num_segments * self.mixer.num_value_heads
        return [Step(convolver, num_items, arguments), Step(scanner, num_items, arguments)]


_read_layer, _read_places = reader(_Layer), reader(RecurrentPlaces)


def _convolve(arguments: int, item: int, scratch: Floats) -> None:
    """An item is a share of one segment's channels. Rows go last first, since each overwrites its own input."""
    a = _read_layer(arguments, 0)
    segment, share = read_segment(read_pass(a.current_pass, 0).segments, item // a.num_heads), item % a.num_heads
    places, num_past, num_blocks = _read_places(segment.recurrent, a.layer), a.num_taps - 1, a.num_channels // _WIDTH
    inputs = shifted(a.projected, segment.first_row * a.width + a.channels)
    for row in range(segment.num_rows - 1, -1, -1):
        window_row = num_past + row - segment.num_rows * segment.is_prefill
        for block in range(num_blocks * share // a.num_heads, num_blocks * (share + 1) // a.num_heads):
            at, source = block * _WIDTH, row
            if window_row >= 0:
                store(places.window, window_row * a.num_channels + at, load(inputs, row * a.width + at, _WIDTH))
            mixed = load(a.conv_bias, at, _WIDTH)
            for tap in range(num_past, -1, -1):
                if source >= 0:
                    seen, source = load(inputs, source * a.width + at, _WIDTH), segment.parents[source]
                else:
                    seen, source = load(places.past, (num_past + source) * a.num_channels + at, _WIDTH), source - 1
                mixed += seen * load(a.conv_weight, tap * a.num_channels + at, _WIDTH)
            store(inputs, row * a.width + at, mixed * sigmoid(mixed))


@helper
def _dot(a: Floats, b: Floats, size: int) -> float:
    sums = splat(0, _WIDTH)
    for at in range(0, size, _WIDTH):
        sums += load(a, at, _WIDTH) * load(b, at, _WIDTH)
    return total(sums)  # type: ignore[no-any-return]


@helper
def _blend(target: Floats, kept: float, source: Floats, factor: float, size: int) -> None:
    for at in range(0, size, _WIDTH):
        store(target, at, load(target, at, _WIDTH) * kept + load(source, at, _WIDTH) * factor)


@helper
def _advance(a: Any, state: Floats, step: Floats) -> None:
    decay = math.exp(step[a.key_size + a.value_size])
    for i in range(a.value_size):
        _blend(shifted(state, i * a.key_size), decay, step, step[a.key_size + i], a.key_size)


@helper
def _begin_step(a: Any, row: Floats, head: int, q: Floats, step: Floats) -> float:
    """Write the row's q, and the k and log g of its step. Returns dt."""
    size, key_head = a.key_size, head // (a.num_heads // a.num_key_heads)
    raw_q, raw_k = shifted(row, a.q + key_head * size), shifted(row, a.k + key_head * size)
    q_factor = k_factor = 1.0
    if a.beta >= 0:
        q_factor = 1 / math.sqrt((_dot(raw_q, raw_q, size) + QK_EPSILON) * size)
        k_factor = 1 / math.sqrt(_dot(raw_k, raw_k, size) + QK_EPSILON)
    for at in range(0, size, _WIDTH):
        store(q, at, load(raw_q, at, _WIDTH) * q_factor)
        store(step, at, load(raw_k, at, _WIDTH) * k_factor)
    raw_dt = row[a.dt + head] + a.dt_bias[head]
    dt: float = min(max(max(raw_dt, 0.0) + math.log1p(math.exp(-abs(raw_dt))), a.min_dt), a.max_dt)
    store(step, size + a.value_size, splat(-math.exp(a.a_log[head]) * dt, STEP_PADDING))
    return dt


@helper
def _gate(a: Any, row: Floats, head: int, y: Floats) -> None:
    size = a.value_size
    factor = inverse_rms(y, size, a.norm_epsilon)
    for at in range(0, size, _WIDTH):
        own, gate = load(y, at, _WIDTH), load(row, a.gate + head * size + at, _WIDTH)
        if a.beta >= 0:
            own = own * factor * load(a.output_weight, at, _WIDTH)
        else:
            own += load(row, a.v + head * size + at, _WIDTH) * a.output_weight[head]
        store(y, at, own * gate * sigmoid(gate))


def _scan(arguments: int, item: int, scratch: Floats) -> None:
    a = _read_layer(arguments, 0)
    segment, head = read_segment(read_pass(a.current_pass, 0).segments, item // a.num_heads), item % a.num_heads
    places, keys, values = _read_places(segment.recurrent, a.layer), a.key_size, a.value_size
    state, step_size = shifted(places.state, head * values * keys), keys + values + STEP_PADDING
    for depth in range(places.num_old_steps):
        _advance(a, state, shifted(places.old_steps, (segment.path[depth] * a.num_heads + head) * step_size))
    q, recalled, lone_step = scratch, shifted(scratch, keys), shifted(scratch, keys + values)
    for own_row in range(segment.num_rows):
        row = shifted(a.projected, (segment.first_row + own_row) * a.width)
        y = shifted(a.output, ((segment.first_row + own_row) * a.num_heads + head) * values)
        step = lone_step if segment.is_prefill else shifted(places.steps, (own_row * a.num_heads + head) * step_size)
        dt = _begin_step(a, row, head, q, step)
        for at in range(0, values, _WIDTH):
            store(y, at, splat(0, _WIDTH))
            store(recalled, at, splat(0, _WIDTH))
        # These become g S q and g S k, where S is the state after the row's parent.
        log_decay, ancestor = step[keys + values], -1 if segment.is_prefill else segment.parents[own_row]
        while ancestor >= 0:
            other, decay = shifted(places.steps, (ancestor * a.num_heads + head) * step_size), math.exp(log_decay)
            _blend(y, 1.0, shifted(other, keys), decay * _dot(other, q, keys), values)
            _blend(recalled, 1.0, shifted(other, keys), decay * _dot(other, step, keys), values)
            log_decay, ancestor = log_decay + other[keys + values], segment.parents[ancestor]
        decay, overlap = math.exp(log_decay), _dot(step, q, keys)
        beta = 1 / (1 + math.exp(-row[a.beta + head])) if a.beta >= 0 else 0.0
        for i in range(values):
            line, v = shifted(state, i * keys), row[a.v + head * values + i]
            delta = beta * (v - recalled[i] - decay * _dot(line, step, keys)) if a.beta >= 0 else dt * v
            step[keys + i] = delta
            y[i] += decay * _dot(line, q, keys) + overlap * delta
        if segment.is_prefill:
            _advance(a, state, step)
        _gate(a, row, head, y)


@functools.cache
def compiled() -> tuple[Any, Any]:
    return compile_function(_convolve), compile_function(_scan)
