import gc
import weakref

import mlx.core as mx
import numpy as np
import pytest

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.fused import attention, product, recurrence
from kapitsad.kernels.layers.linear import Quantized
from kapitsad.kernels.targets import load
from kapitsad.kernels.targets.base import Rows
from tests.checkpoints import save_tiny
from tests.kernels.targets.oracle import Oracle, chain, check_random_passes, path_to, random_tree, run

ON_GPU = is_on_gpu()
EVERY_WIDTH = frozenset(range(1, 33))
SMALL = {"num_hidden_layers": 2, "hybrid_override_pattern": "M*-"}


def fused_pair(folder, family, dtype="float32", widths=EVERY_WIDTH, **overrides):
    """A target whose every mixer is fused, whatever the timings would say."""
    target = load.load_target(save_tiny(folder, family, **SMALL | overrides), load.TargetOptions(dtype, "reference"))
    for index, mixer in enumerate(target._mixers):
        if attention.supports(mixer):
            target._mixers[index] = attention.FusedAttention(mixer, widths)
        elif recurrence.supports(mixer):
            target._mixers[index] = recurrence.FusedRecurrence(mixer, widths)
    return target, Oracle(folder)


@pytest.mark.parametrize("family", ["qwen3_5", *(["nemotron_h", "qwen3"] if ON_GPU else [])])
def test_every_row_of_random_passes_matches_mlx_lm_on_its_path(tmp_path, family):
    check_random_passes(*fused_pair(tmp_path, family), seed=3, num_passes=16 if ON_GPU else 6)


@pytest.mark.parametrize("widths", [{1, 5}, {2, 8}])
def test_a_sequence_moves_freely_between_widths_that_are_fused_and_widths_that_are_not(tmp_path, widths):
    check_random_passes(*fused_pair(tmp_path, "qwen3_5", widths=frozenset(widths)), seed=4, num_passes=30, max_rows=40)


def test_a_dropped_sequence_frees_its_caches_without_the_garbage_collector(tmp_path):
    target, _ = fused_pair(tmp_path, "qwen3_5")
    state = target.new_state()
    caches = [weakref.ref(cache) for cache in state.caches]
    gc.disable()
    try:
        run(target, state, [1, 2, 3], is_prefill=True)
        run(target, state, [4, 5, 6], [-1, 0, 0])
        del state
        assert [cache() for cache in caches] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_5", {}),
        ("nemotron_h", {}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "num_hidden_layers": 1}),
    ],
)
def test_long_chains_of_one_token_match_after_recent_rows_move_to_the_buffer(tmp_path, family, overrides):
    target, oracle = fused_pair(tmp_path, family, **overrides)
    state, history = target.new_state(), [1, 2, 3]
    run(target, state, history, is_prefill=True)
    for parents in [chain(32), chain(32), [-1, 0, *range(29), 29], chain(32), [-1]]:
        tokens, path = [7] * len(parents), path_to(parents, len(parents) - 1)
        np.testing.assert_allclose(
            run(target, state, tokens, parents), oracle.logits(history, tokens, parents), atol=3e-4
        )
        state.commit(path)
        history = history + [7] * len(path)


@pytest.mark.skipif(not ON_GPU, reason="too slow to emulate")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_published_head_sizes_match_for_many_streams_after_a_long_history(tmp_path, dtype):
    sizes = {"head_dim": 256, "num_attention_heads": 12}
    sizes["linear_value_head_dim"] = 128 if dtype == "bfloat16" else 32  # what fits in shared memory
    sizes["linear_key_head_dim"] = 128 if dtype == "bfloat16" else 96
    target, oracle = fused_pair(tmp_path, "qwen3_5", dtype, **sizes)
    rng = np.random.default_rng(0)
    histories = [rng.integers(320, size=length).tolist() for length in (700, 1, 64, 65, 130)]
    segments = [Rows(target.new_state(), random_tree(rng, rows), rows) for rows in (8, 32, 1, 5, 17)]
    for segment, history in zip(segments, histories, strict=True):
        run(target, segment.state, history, is_prefill=True)
    tokens = [rng.integers(320, size=len(segment.parents)).tolist() for segment in segments]
    logits = target.forward(mx.array(np.concatenate([*tokens, [0]])), segments).logits
    expected = [
        oracle.logits(*case, segment.parents) for *case, segment in zip(histories, tokens, segments, strict=True)
    ]
    errors = np.abs(np.array(logits.astype(mx.float32)) - np.concatenate(expected))
    assert errors.max() < 3e-4 if dtype == "float32" else errors.mean(axis=-1).max() < 0.05


@pytest.mark.parametrize("num_rows", [1, 7, 37, *([12, 32, 64] if ON_GPU else [])])
@pytest.mark.parametrize(("dtype", "group_size"), [(mx.bfloat16, 64), *([(mx.float16, 32)] if ON_GPU else [])])
def test_the_few_row_product_equals_a_float64_one(num_rows, dtype, group_size):
    rng, size = np.random.default_rng(num_rows), 1152 if num_rows < 8 else 256
    parts = mx.quantize(mx.array(rng.normal(size=(44, size)) / size**0.5, dtype), group_size, 4)
    fused = product.FusedProduct(Quantized(group_size, 4, "affine", *parts), frozenset([num_rows]))
    x, residual = mx.array(rng.normal(size=(num_rows, size)), dtype), mx.array(rng.normal(size=(num_rows, 44)), dtype)

    def exact(array):
        return np.array(array.astype(mx.float32), np.float64)

    y = exact(x) @ exact(mx.dequantize(parts[0], *(part.astype(mx.float32) for part in parts[1:]), group_size, 4)).T
    gate, value = np.split(y, 2, axis=-1)
    for actual, expected in [
        (fused(x), y),
        (fused.add(x, residual), y + exact(residual)),
        (fused.swiglu(x), gate / (1 + np.exp(-gate)) * value),
    ]:
        np.testing.assert_allclose(exact(actual), expected, atol=0.02, rtol=0.01)
