"""Each kernel against float64, at odd shapes."""

import os
import platform
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx import nn

from kapitsad.kernels.cpu import jit
from kapitsad.kernels.cpu.draw import CpuFinder
from kapitsad.kernels.cpu.layers import CpuProduct
from kapitsad.kernels.cpu.memory import Arena, address
from kapitsad.kernels.cpu.mixers import CpuMixers
from kapitsad.kernels.cpu.panels import Panels
from kapitsad.kernels.cpu.product import Source, product_steps
from kapitsad.kernels.cpu.shortlist import shortlist
from kapitsad.kernels.layers.attention import Attention
from kapitsad.kernels.layers.batch import Batch
from kapitsad.kernels.layers.linear import Dense, Norm, Quantized
from kapitsad.kernels.layers.recurrence import Columns, Recurrence
from kapitsad.kernels.layers.tree import Tree
from kapitsad.kernels.plan import Picker, Sampling
from kapitsad.kernels.sampling.noise import host_gumbel, position_keys
from kapitsad.kernels.sampling.picks import PendingPicks
from kapitsad.kernels.sampling.rows import PickedRows
from kapitsad.kernels.targets.state import DecoderState
from tests.kernels.targets.oracle import chain, path_to, random_tree

examples = settings(max_examples=15, deadline=None, database=None)
seeds = st.integers(0, 2**32)
FORMATS = {"float32": 0, "bfloat16": 0, "float16": 0, "bfloat16-4": 4, "float16-8": 8, "float32-4": 4}


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


def silu(x):
    return x / (1 + np.exp(-x))


def rms_normed(x, weight, eps):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + eps) * weight


def random_layer(rng, name, *shape):
    """A layer whose last size counts blocks or groups, and its matrix in float64."""
    dtype, bits = getattr(mx, name.partition("-")[0]), FORMATS[name]
    group = int(rng.choice([32, 64, 128])) if bits else 8
    matrix = mx.array(normal(rng, *shape[:-1], shape[-1] * group)).astype(dtype)
    bias = mx.array(normal(rng, *shape[:-1])).astype(dtype) if rng.random() < 0.5 else None
    if not bits:
        return Dense(matrix, bias), wide(matrix)
    words, scales, biases = mx.quantize(matrix, group, bits)
    codes = (np.array(words)[..., None] >> np.arange(0, 32, bits) & 2**bits - 1).reshape(matrix.shape)
    exact = codes * wide(scales).repeat(group, -1) + wide(biases).repeat(group, -1)
    return Quantized(group, bits, "affine", words, scales, biases, bias), exact


@pytest.mark.parametrize("name", FORMATS)
@examples
@given(seed=seeds, rows=st.integers(1, 40), outputs=st.integers(1, 130), blocks=st.integers(1, 7))
def test_a_product_and_what_precedes_and_follows_it(pool, name, seed, rows, outputs, blocks):
    rng = np.random.default_rng(seed)
    layer, matrix = random_layer(rng, name, outputs, blocks)
    panels, size = Panels(layer, Arena()), matrix.shape[1]
    x, pairs, weight = normal(rng, rows, size), 3 * normal(rng, rows, 2 * size), normal(rng, size)
    cases = [
        (Source(address(x)), x, False),
        (Source(address(x), False, address(weight), 0.01), rms_normed(x.astype(float), weight, 0.01), False),
        (Source(address(pairs), is_gated=True), silu(pairs[:, :size].astype(float)) * pairs[:, size:], True),
    ]
    for source, inputs, adds in cases:
        y, tiles = normal(rng, rows + 1, outputs), np.full(rows * size, np.nan, np.float32)
        expected = y.astype(float)
        expected[:rows] = adds * y[:rows] + inputs @ matrix.T + (0 if layer.bias is None else wide(layer.bias))
        pool.run(product_steps(panels, source, rows, address(tiles), address(y), adds))
        np.testing.assert_allclose(y, expected, atol=1e-5 * np.abs(inputs).sum(axis=1).max() + 1e-6, rtol=0)

    assert all(mx.array_equal(array, getattr(layer, part)) for part, array in panels.stored().items())
    ids = rng.integers(outputs, size=(2, 3))
    np.testing.assert_allclose(np.array(panels.rows(mx.array(ids))), matrix[ids], atol=1e-6)


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16-4"])
def test_a_rows_product_is_the_same_to_the_bit_in_any_company(pool, name):
    rng = np.random.default_rng(0)
    layer, matrix = random_layer(rng, name, 70, 5)
    product, x = CpuProduct(Panels(layer, Arena()), pool), mx.array(normal(rng, 30, matrix.shape[1]))
    for rows in range(30):
        assert mx.array_equal(product(x[:rows]), product(x)[:rows])


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16-4"])
@examples
@given(seed=seeds, rows=st.integers(1, 30), outputs=st.integers(1, 70), experts=st.integers(1, 5))
def test_each_row_goes_through_its_own_experts(pool, name, seed, rows, outputs, experts):
    rng = np.random.default_rng(seed)
    layer, matrices = random_layer(rng, name, experts, outputs, 2)
    x, chosen = normal(rng, rows, 1, 1, matrices.shape[2]), rng.integers(experts, size=(rows, 3))
    expected = x @ matrices[chosen].swapaxes(-1, -2) + (0 if layer.bias is None else wide(layer.bias)[chosen, None])
    actual = CpuProduct(Panels(layer, Arena()), pool).routed(mx.array(x), mx.array(chosen))
    np.testing.assert_allclose(np.array(actual), expected, atol=1e-3)


def check_mixer(pool, rng, mixer, width, last_output):
    """`last_output` gives the mixer's output for the last row of a whole sequence."""
    mixers = CpuMixers([mixer], [0], pool)
    states, histories = [DecoderState(mixers, 0, {}) for _ in range(2)], [np.zeros((0, width))] * 2
    for _ in range(4):
        spans = []
        for state in states:
            is_prefill = bool(rng.random() < 0.3)
            parents = chain(rng.integers(1, 90)) if is_prefill else random_tree(rng, int(rng.choice([1, 2, 7, 32])))
            spans.append(state.begin(Tree(parents), spans[-1].rows.stop if spans else 0, is_prefill))
        x = normal(rng, spans[-1].rows.stop, width)
        batch = Batch(spans, [state.caches for state in states], len(x))
        mixers.begin(batch)
        actual = np.array(mixers.mix(mx.array(x), batch, 0))
        for member, span in enumerate(spans):
            last = span.tree.num_rows - 1
            for row in (0, last, int(rng.integers(last + 1))):
                path = path_to(span.tree.parents, row)
                expected = last_output(np.concatenate([histories[member], x[span.rows][path]]))
                np.testing.assert_allclose(actual[span.rows][row], expected, atol=3e-4, rtol=1e-4)
            histories[member] = np.concatenate([histories[member], x[span.rows][... if span.is_prefill else path]])
            states[member].commit([] if span.is_prefill else path)
            if rng.random() < 0.3:
                states[member].flush()


@examples
@given(
    seed=seeds,
    heads=st.tuples(st.integers(1, 3), st.integers(1, 7), st.sampled_from([8, 24, 64, 80])),
    window=st.none() | st.integers(1, 50),
    options=st.tuples(*[st.booleans()] * 3),
    turned_share=st.sampled_from([0, 0.25, 1]),
)
def test_tree_attention(pool, seed, heads, window, options, turned_share):
    rng, (kv_heads, group, size), (is_gated, is_normed, is_interleaved) = np.random.default_rng(seed), heads, options
    turned, num_parts = int(size * turned_share), kv_heads * group * (1 + is_gated)
    rope = nn.RoPE(turned, is_interleaved, base=500) if turned else None
    norms = [Norm(mx.array(normal(rng, size)), 0.01) if is_normed else None for _ in range(2)]

    def placed(x, norm):
        x = rms_normed(x, wide(norm.weight), norm.eps) if norm else x.copy()
        pairs = np.arange(turned // 2)
        first, second = (2 * pairs, 2 * pairs + 1) if is_interleaved else (pairs, pairs + turned // 2)
        turns = np.exp(1j * np.arange(len(x))[:, None, None] * 500.0 ** (-2 * pairs / max(turned, 1)))
        z = (x[..., first] + 1j * x[..., second]) * turns
        x[..., first], x[..., second] = z.real, z.imag
        return x

    def last_output(rows):
        q, k, v = np.split(rows.reshape(len(rows), -1, size), [num_parts, num_parts + kv_heads], axis=1)
        k, v = (own[-(window or len(rows)) :].repeat(group, axis=1) for own in (placed(k, norms[1]), v))
        weights = np.exp(np.einsum("hd,thd->th", placed(q[:, :: 1 + is_gated], norms[0])[-1], k) / size**0.5)
        output = np.einsum("th,thd->hd", weights / weights.sum(axis=0), v)
        return (output / (1 + np.exp(-q[-1, 1::2])) if is_gated else output).ravel()

    mixer = Attention(kv_heads * group, kv_heads, size, rope, *norms, is_gated, window)
    check_mixer(pool, rng, mixer, (num_parts + 2 * kv_heads) * size, last_output)


@pytest.mark.parametrize("is_delta", [True, False])
@settings(examples, max_examples=6)
@given(seed=seeds, counts=st.tuples(st.integers(1, 2), st.integers(1, 3)), taps=st.integers(2, 4))
def test_tree_recurrence(pool, is_delta, seed, counts, taps):
    rng, (key_heads, group) = np.random.default_rng(seed), counts
    heads, (keys, values) = key_heads * group, rng.choice([8, 24, 40], 2).tolist()
    q, k, v, gate, dt, beta, width = np.cumsum(
        [3, *[key_heads * keys] * 2, *[heads * values] * 2, heads, heads]
    ).tolist()
    conv, conv_bias = normal(rng, taps, gate - q) / 2, normal(rng, gate - q) / 2
    a_log, dt_bias, weight = normal(rng, heads) - 2, normal(rng, heads), normal(rng, values if is_delta else heads)

    def last_output(rows):
        padded = np.concatenate([np.zeros((taps - 1, gate - q)), rows[:, q:gate]])
        mixed = silu(sum(padded[tap : tap + len(rows)] * conv[tap] for tap in range(taps)) + conv_bias)
        state = np.zeros((heads, values, keys))
        for row, own in zip(rows, mixed, strict=True):
            query, key = own[: v - q].reshape(2, key_heads, keys).repeat(group, axis=1)
            value, step = own[v - q :].reshape(heads, values), np.log1p(np.exp(row[dt:beta] + dt_bias)).clip(0.1, 2)
            state *= np.exp(-np.exp(a_log) * step)[:, None, None]
            delta = step[:, None] * value
            if is_delta:
                query, key = (x / np.sqrt((x**2).sum(axis=1, keepdims=True) + 1e-6) for x in (query, key))
                delta = (value - np.einsum("hvk,hk->hv", state, key)) / (1 + np.exp(-row[beta:, None]))
            state += delta[..., None] * key[:, None]
        y = np.einsum("hvk,hk->hv", state, query)
        y = rms_normed(y / keys**0.5, weight, 0.001) if is_delta else y + value * weight[:, None]
        return y.ravel() * silu(rows[-1, gate:dt])

    columns = Columns(q, q, k, v, gate, dt, beta if is_delta else None)
    arrays = map(mx.array, (conv, conv_bias, a_log, dt_bias, weight))
    mixer = Recurrence(key_heads, heads, keys, values, columns, *arrays, 0.001, (0.1, 2.0))
    check_mixer(pool, rng, mixer, width, last_output)


@settings(examples, max_examples=40)
@given(seed=seeds, size=st.integers(1, 5000), k=st.integers(1, 1100), masked_share=st.sampled_from([0, 0.99]))
def test_a_shortlist_is_in_order_with_ties_to_the_lower_token(pool, seed, size, k, masked_share):
    rng = np.random.default_rng(seed)
    scores = np.round(40 * normal(rng, 3, size)) / 4
    scores[:, :-1][rng.random((3, size - 1)) < masked_share] = -np.inf
    best = shortlist(pool, mx.array(scores), k)
    tokens = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(np.array(best.tokens), tokens)
    np.testing.assert_array_equal(np.array(best.scores), np.take_along_axis(scores, tokens, axis=1))
    np.testing.assert_allclose(np.array(best.log_total)[:, 0], np.log(np.exp(scores, dtype=float).sum(1)), atol=1e-5)


@settings(examples, max_examples=40)
@given(seed=seeds, size=st.integers(1, 5000), spread=st.sampled_from([0, 1, 30]), masked_share=st.floats(0, 1))
def test_a_draw_is_the_best_score_under_the_hosts_noise(pool, seed, size, spread, masked_share):
    rng = np.random.default_rng(seed)
    scores = spread * normal(rng, 4, size)
    scores[:, :-1][rng.random((4, size - 1)) < masked_share] = -np.inf
    drawn = CpuFinder(pool).draw(mx.array(scores), mx.array(position_keys(seed, range(4)))).tolist()
    for position, token in enumerate(drawn):
        noisy = scores[position].astype(float) + host_gumbel(seed, position, range(size))
        assert noisy[token] > noisy.max() - 1e-5


def test_members_with_different_settings_get_the_references_picks(pool):
    logits, draws = mx.array(3 * normal(np.random.default_rng(0), 9, 2000)), [{4: 0.5, 7: 0.5}] * 2
    pickers = [
        Picker(Sampling(temperature=0.7), 1, 0),
        Picker(Sampling(temperature=1.0, top_p=0.9), 2, 0),
        Picker(Sampling(temperature=1.5, min_p=0.01), 3, 0, draws=draws),
    ]
    members = [PickedRows(Tree(chain(3)), 5, (), picker) for picker in pickers]
    expected, actual = (PendingPicks(logits, mx.arange(9), members, *own).read() for own in ((), (CpuFinder(pool),)))
    assert [picks.tokens.tolist() for picks in actual] == [picks.tokens.tolist() for picks in expected]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_shows_in_its_rows_total(pool, value):
    scores = np.zeros((4, 99), np.float32)
    scores[range(3), [0, 40, 98]] = value
    best = shortlist(pool, mx.array(scores), 2)
    assert np.isfinite(np.array(best.log_total)[:, 0]).tolist() == [False, False, False, True]
    assert np.array(best.tokens).max() < 99


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 processors")
@pytest.mark.parametrize(
    ("cpu", "features", "lanes", "tests"),
    [
        ("haswell", "+avx2,+fma,+f16c", 8, "attention or (precedes and bfloat16)"),
        pytest.param("haswell", "+avx2,+fma,+f16c", 8, "not narrower", marks=pytest.mark.optional),
        pytest.param("ivybridge", "+fma,+f16c", 4, "not narrower", marks=pytest.mark.optional),  # NEON's width
    ],
)
def test_narrower_vectors(cpu, features, lanes, tests):
    if lanes >= jit.LANES:
        pytest.skip("this processor's own vectors are no wider")
    script = f"""
import sys, pytest
from kapitsad.kernels.cpu import jit
assert jit.LANES == {lanes}
sys.exit(pytest.main([{__file__!r}, "-q", "-p", "no:cacheprovider", "-k", {tests!r}]))
"""
    variables = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
