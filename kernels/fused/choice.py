"""The start-up check. A fused kernel is used at the widths where it compiles, agrees with the reference and wins."""

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
from mlx import nn

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.fused import attention, product, recurrence
from kapitsad.kernels.fused.checks import UNFINISHED, Check, read_checks, write_checks
from kapitsad.kernels.fused.mixer import MAX_SEGMENTS
from kapitsad.kernels.layers.attention import Attention
from kapitsad.kernels.layers.batch import Batch, Cache
from kapitsad.kernels.layers.linear import Quantized, RowFunction
from kapitsad.kernels.layers.recurrence import Recurrence
from kapitsad.kernels.layers.tree import Span, Tree
from kapitsad.kernels.targets.blocks import Block, Mixer, Parts

CONTEXTS = (300, 8000)
MIXER_ROWS = (range(1, 2), range(2, 9), range(9, 33))
PRODUCT_ROWS = (range(1, 2), range(2, 3), range(3, 5), range(5, 9), range(9, 17), range(17, 33), range(33, 65))
"""Each range is judged at its last width."""
_NUM_TIMED_LAYERS = 6
_NUM_TIMINGS = 3

Work = Callable[[], list[mx.array]]


class Disagreement(Exception):
    pass


def can_fuse() -> bool:
    return is_on_gpu()


def choose_kernels(parts: Parts, state_folder: Path | None) -> None:
    """Put the winners into `parts`."""
    if not can_fuse():
        return
    earlier = read_checks(state_folder) if state_folder else {}
    candidates = [
        ("tree attention", _choose_attention, [b for b in parts.blocks if attention.supports(b.mixer)]),
        ("tree recurrence", _choose_recurrence, [b for b in parts.blocks if recurrence.supports(b.mixer)]),
        (
            "few-row product",
            _choose_product,
            [b for b in parts.blocks if all(map(product.supports, (b.enter, b.leave)))],
        ),
    ]
    checks: dict[str, Check] = {}
    for name, choose, blocks in candidates:
        if not blocks:
            checks[name] = Check(False, "it fits no layer of this model")
        elif earlier.get(name) == UNFINISHED:
            checks[name] = Check(False, "the last start ended during its check; the next start tries it again")
        else:
            if state_folder:
                write_checks(state_folder, earlier | checks | {name: UNFINISHED})
            try:
                checks[name] = choose(parts, blocks)
            except Disagreement as error:
                checks[name] = Check(False, str(error))
            except Exception as error:  # whatever an untried device makes of it, the reference still serves
                checks[name] = Check(False, f"it did not run: {' '.join(str(error).split())[:400]}")
        logging.getLogger(__name__).info(
            "%s is %s: %s", name, "on" if checks[name].is_used else "off", checks[name].reason
        )
    if state_folder:
        write_checks(state_folder, checks)


def _choose_attention(parts: Parts, blocks: Sequence[Block]) -> Check:
    return _choose_mixer(blocks, attention.FusedAttention, CONTEXTS)


def _choose_recurrence(parts: Parts, blocks: Sequence[Block]) -> Check:
    return _choose_mixer(blocks, recurrence.FusedRecurrence, CONTEXTS[:1])  # its work does not depend on the context


def _choose_mixer(blocks: Sequence[Block], fuse: Callable[..., Mixer], contexts: Sequence[int]) -> Check:
    first = blocks[0]
    assert first.enter is not None
    row = first.enter(first.norm.weight[None])  # never evaluated: it only gives a projected row's size and type
    reference = _tamed(first.mixer)
    fused = fuse(reference, frozenset().union(*MIXER_ROWS))

    def both(context: int, widths: Sequence[int], num_layers: int) -> list[Work]:
        inputs = [_noise((sum(widths) + 1, row.size), row.dtype, seed) for seed in range(2)]
        works = []
        for mixer in (reference, fused):
            caches = [[_filled(reference, context, row.dtype) for _ in range(num_layers)] for _ in widths]
            works.append(_passes(mixer, inputs, caches, context, widths))
        return works

    for count in range(2, MAX_SEGMENTS + 1):
        _compare(*both(contexts[0], (5, 1, 12, 2)[:count], 1))
    speedups = {}
    for rows in MIXER_ROWS:
        trials = [both(context, [rows[-1]], _NUM_TIMED_LAYERS) for context in contexts]
        for trial in trials:
            _compare(*trial)
        speedups[rows] = math.prod(_speedup(*trial) for trial in trials) ** (1 / len(trials))
    if chosen := _winners(speedups):
        for block in blocks:
            block.mixer = fuse(block.mixer, chosen)
    return _check(speedups)


def _tamed(mixer: Mixer | None) -> Attention | Recurrence:
    """The same dimensions with mild weights. Trained ones, on random rows, can magnify rounding into a disagreement."""

    def near_one(like: mx.array, seed: int) -> mx.array:
        return 1 + 0.2 * _noise(like.shape, like.dtype, seed)

    if isinstance(mixer, Recurrence):
        conv_weight = 0.5 * _noise(mixer.conv_weight.shape, mixer.conv_weight.dtype, 3)
        a_log, dt_bias = -near_one(mixer.a_log, 4), -near_one(mixer.dt_bias, 5)
        output_weight = near_one(mixer.output_weight, 6)
        return replace(mixer, conv_weight=conv_weight, a_log=a_log, dt_bias=dt_bias, output_weight=output_weight)
    assert isinstance(mixer, Attention)
    if mixer.q_norm is None:
        return mixer
    norms = [nn.RMSNorm(mixer.head_size, mixer.q_norm.eps) for _ in range(2)]
    for seed, norm in enumerate(norms):
        norm.weight = near_one(mixer.q_norm.weight, seed)
    return replace(mixer, q_norm=norms[0], k_norm=norms[1])


def _passes(
    mixer: Mixer, inputs: list[mx.array], caches: list[list[Cache]], context: int, widths: Sequence[int]
) -> Work:
    """Each call is the next pass of some sequences, through several copies of one layer. It commits a branch."""
    num_rows, num_layers = len(inputs[0]), len(caches[0])
    mx.eval(inputs, [cache.arrays() for own in caches for cache in own])
    trees = [Tree([-1, *(max(row - 2, 0) for row in range(1, width))]) for width in widths]
    paths = [tuple(range(0, min(width, 5), 2)) for width in widths]
    num_passes = 0

    def work() -> list[mx.array]:
        nonlocal num_passes
        spans = [
            Span(tree, sum(widths[:i]), context + num_passes * len(path), path if num_passes else (), False)
            for i, (tree, path) in enumerate(zip(trees, paths, strict=True))
        ]
        batch = Batch(spans, caches, num_rows)
        outputs = [mixer(inputs[num_passes % 2], batch, slot) for slot in range(num_layers)]
        num_passes += 1
        mx.async_eval(outputs, [cache.arrays() for own in caches for cache in own])
        return outputs

    return work


def _filled(own: Attention | Recurrence, context: int, dtype: mx.Dtype) -> Cache:
    cache = own.new_cache()
    if isinstance(own, Attention):
        cache.restore({"kv": _noise((2, own.num_kv_heads, context, own.head_size), dtype, 2)})
    else:
        cache.restore({name: _noise(a.shape, a.dtype, 2) for name, a in cache.checkpoint().items()})
    return cache


def _choose_product(parts: Parts, blocks: Sequence[Block]) -> Check:
    # Many different weights, so that they come from memory and not from a cache.
    sample, everywhere = blocks[: 2 * _NUM_TIMED_LAYERS], frozenset().union(*PRODUCT_ROWS)
    variants = [[_row_work(block, rows) for block in sample] for rows in (frozenset(), everywhere)]

    def apart(steps: Sequence[RowFunction], x: mx.array) -> Work:
        return lambda: [step(x) for step in steps[:2]]

    def chained(steps: Sequence[RowFunction], x: mx.array) -> Work:
        """As in a pass: compiled, and each product waiting for the one before."""
        compiled = mx.compile(lambda x: [functools.reduce(lambda y, step: step(y), steps, x)])
        return lambda: compiled(x)

    speedups = {}
    for rows in PRODUCT_ROWS:
        x = 0.1 * _noise((rows[-1], parts.norm.weight.size), parts.norm.weight.dtype, 0)
        _compare(apart(variants[0], x), apart(variants[1], x))
        speedups[rows] = _speedup(chained(variants[0], x), chained(variants[1], x))
    if chosen := _winners(speedups):
        for block in parts.blocks:
            block.enter = block.enter and product.fused(block.enter, chosen)
            block.leave = product.fused(block.leave, chosen)
        parts.head, parts.fused_rows = product.fused(parts.head, chosen), chosen
    return _check(speedups)


def _row_work(block: Block, chosen_rows: frozenset[int]) -> RowFunction:
    """A block's two products, with a slice in place of any mixer."""
    assert block.enter is not None
    assert isinstance(block.leave, Quantized)
    enter, leave = product.fused(block.enter, chosen_rows), product.fused(block.leave, chosen_rows)
    size = block.leave.weight.shape[1] * 8
    return lambda x: leave.add(enter(block.norm(x))[:, :size] if block.mixer else enter.swiglu(block.norm(x)), x)


def _noise(shape: Sequence[int], dtype: mx.Dtype, seed: int) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


def _compare(reference: Work, fused: Work) -> None:
    for _ in range(2):  # the second pass commits the first
        for expected, actual in zip(reference(), fused(), strict=True):
            tolerance = 0.01 if expected.dtype == mx.float32 else 0.04  # float32 products may be rounded to 10 bits
            expected = expected.astype(mx.float32)
            errors = mx.square(actual - expected).sum(axis=-1) / (mx.square(expected).sum(axis=-1) + 1e-20)
            if not (error := math.sqrt(float(errors.max()))) <= tolerance:
                raise Disagreement(f"a row differs from the reference's by {error:.1%}")


def _speedup(reference: Work, fused: Work) -> float:
    best_s = [math.inf, math.inf]
    for _ in range(_NUM_TIMINGS):
        for index, work in enumerate((reference, fused)):
            started_s = time.perf_counter()
            mx.eval(work())
            best_s[index] = min(best_s[index], time.perf_counter() - started_s)
    return best_s[0] / best_s[1]


def _winners(speedups: dict[range, float]) -> frozenset[int]:
    return frozenset(width for rows, speedup in speedups.items() if speedup > 1 for width in rows)


def _check(speedups: dict[range, float]) -> Check:
    figures = ", ".join(f"{speedup:.1f}× at {rows[-1]}" for rows, speedup in speedups.items())
    return Check(bool(_winners(speedups)), f"it agrees, and is used where faster; its speed by rows is {figures}")
