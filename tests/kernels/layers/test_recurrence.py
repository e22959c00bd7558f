import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.gated_delta import gated_delta_kernel

from kapitsad.kernels.layers import recurrence
from kapitsad.kernels.layers.batch import Batch
from kapitsad.kernels.layers.recurrence import RecurrentCache, _scan_tree
from kapitsad.kernels.layers.tree import Tree
from tests.kernels.targets.oracle import chain, path_to, random_tree


@pytest.mark.parametrize("is_delta", [True, False])
@pytest.mark.parametrize("lowest_log_g", [-1e-3, -2, -200])
@pytest.mark.parametrize("has_equal_keys", [False, True])
def test_the_closed_form_equals_the_row_by_row_recurrence_in_float64(is_delta, lowest_log_g, has_equal_keys):
    rng = np.random.default_rng(0)
    parents = chain(32) if has_equal_keys else random_tree(rng, 64)
    count = len(parents)
    q, k, v = rng.normal(size=(3, count, 1, 16))
    k = k[0] + 0.01 * k if has_equal_keys else k
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    log_g = lowest_log_g * rng.random((count, 1)) ** 6
    log_g[3] = lowest_log_g
    beta, states = rng.uniform(0.9, 1, (count, 1)), {-1: rng.normal(size=(16, 16))}
    for row, parent in enumerate(parents):
        decayed = np.exp(log_g[row]) * states[parent]
        delta = beta[row] * (v[row, 0] - decayed @ k[row, 0]) if is_delta else v[row, 0]
        states[row] = decayed + np.outer(delta, k[row, 0])

    cache = RecurrentCache(mx.array(states[-1][None]), mx.zeros((3, 1)))
    cache.window = mx.zeros((3 + count, 1))
    inputs = [mx.array(x) for x in (q, k, v, log_g)]
    y = _scan_tree(cache, Batch([], [], count), *inputs, Tree(parents), mx.array(beta) if is_delta else None)
    np.testing.assert_allclose(np.array(y)[:, 0], [states[row] @ q[row, 0] for row in range(count)], atol=2e-5)
    cache.flush(path_to(parents, count - 1))
    np.testing.assert_allclose(np.array(cache.state)[0], states[count - 1], atol=2e-5)


@pytest.mark.parametrize(("heads", "is_covered"), [((16, 32), True), ((16, 48), True), ((8, 24), False)])
def test_on_metal_a_prompt_takes_mlx_lms_kernel_where_mlx_has_none_for_its_heads(monkeypatch, heads, is_covered):
    monkeypatch.setattr(recurrence, "is_on_gpu", lambda: True)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    scan = recurrence.Recurrence(*heads, 128, 128, *[None] * 6)._delta_scan()
    assert scan is (mx.fast.gated_delta_update if is_covered else gated_delta_kernel)
