import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from kapitsad.kernels.layers.linear import UNPACKED_ROWS, merge


@pytest.mark.parametrize("num_rows", [1, UNPACKED_ROWS])
@pytest.mark.parametrize("padded", [False, True])
def test_merged_projections_give_their_outputs_side_by_side(num_rows, padded):
    modules = [nn.Linear(128, size).to_quantized(group_size=32) for size in (24, 8)]
    x = mx.random.normal((num_rows, 128))
    expected = np.concatenate([module(x) for module in modules], axis=-1)
    merged = merge(*modules, padded=padded)(x)
    np.testing.assert_allclose(np.array(merged[:, :32] if padded else merged), expected, atol=1e-4)
