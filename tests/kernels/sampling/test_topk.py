import mlx.core as mx
import numpy as np
import pytest

from kapitsad.kernels.sampling.topk import top_k


@pytest.mark.parametrize("size", [5, 64, 1000, 49152, 151669])
@pytest.mark.parametrize("k", [1, 16, 300])
def test_it_agrees_with_a_full_stable_sort_even_on_ties(size, k):
    x = np.random.default_rng(size).normal(size=(3, size)).round(1).astype(np.float32)
    values, indices = top_k(mx.array(x), k)
    np.testing.assert_array_equal(np.array(values), -np.sort(-x)[:, :k])
    np.testing.assert_array_equal(np.array(indices), np.argsort(-x, kind="stable")[:, :k])


def test_padding_is_never_returned_for_a_mostly_masked_row():
    x = np.full((1, 4099), -np.inf, np.float32)
    x[0, -1] = 1
    indices = np.array(top_k(mx.array(x), 16)[1])[0]
    assert indices[0] == 4098
    assert indices.max() < 4099
