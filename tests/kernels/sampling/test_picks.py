"""The device's sampler against a float64 one that takes one row at a time."""

from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from kapitsad.kernels.layers.tree import Tree
from kapitsad.kernels.plan import NO_PARENT, Picker, Sampling, paths_of
from kapitsad.kernels.sampling.noise import gumbel, host_gumbel, position_keys
from kapitsad.kernels.sampling.picks import PendingPicks
from kapitsad.kernels.sampling.rows import PickedRows

VOCAB = 3000


def distribution(logits, prompt, reply, sampling, allowed=None):
    z = logits.astype(np.float64)
    for token in {*prompt, *reply}:
        z[token] = z[token] / sampling.repetition_penalty if z[token] > 0 else z[token] * sampling.repetition_penalty
    for token in set(reply):
        z[token] -= sampling.presence_penalty + sampling.frequency_penalty * reply.count(token)
    for token, bias in sampling.logit_bias.items():
        z[token] += bias
    if allowed is not None:
        z[~allowed] = -np.inf
    if sampling.temperature == 0:
        return np.arange(len(z)) == z.argmax()
    p = np.exp((z - z.max()) / sampling.temperature)
    order = np.argsort(-p)
    p[order[sampling.top_k or len(p) :]] = 0
    p /= p.sum()
    if sampling.top_p < 1:
        p[order[np.searchsorted(np.cumsum(p[order]), sampling.top_p) + 1 :]] = 0
    p[p < sampling.min_p * p.max()] = 0
    return p / p.sum()


def sample(p, seed, position):
    with np.errstate(divide="ignore"):
        return int(np.argmax(np.log(p.astype(np.float64)) + host_gumbel(seed, position, np.arange(len(p)))))


def pick(logits, tokens, parents, history, picker):
    return pick_together([(logits, tokens, parents, history, picker)])[0]


def pick_together(cases):
    logits, tokens = (np.concatenate([case[part] for case in cases]) for part in range(2))
    members = [PickedRows(Tree(parents), len(history), history, picker) for *_, parents, history, picker in cases]
    return PendingPicks(mx.array(logits), mx.array(tokens, mx.uint32), members).read()


def random_rows(rng, rows=12):
    """The likeliest tokens are also the ones on the paths, so that penalties decide the picks."""
    logits = rng.normal(size=(rows, VOCAB)).astype(np.float32)
    logits[:, :8] = 7 + 0.5 * logits[:, :8]
    parents = [NO_PARENT, *(int(rng.integers(row)) for row in range(1, rows))]
    return logits, rng.integers(8, size=rows).tolist(), parents


SETTINGS = [
    Sampling(),
    Sampling(repetition_penalty=1.3),
    Sampling(presence_penalty=0.8, frequency_penalty=0.4),
    Sampling(presence_penalty=-0.5, logit_bias={100: 7.5, 3: -100}),
    Sampling(temperature=1.0),
    Sampling(temperature=1e-9, top_p=0.0),
    Sampling(temperature=1.3, top_k=20),
    Sampling(temperature=0.8, top_p=0.7),
    Sampling(temperature=2.0, top_p=0.95),  # a nucleus wider than the first candidates
    Sampling(temperature=1.5, min_p=0.2),
    Sampling(1.2, 0.9, 40, 0.01, None, 0.5, 0.2, 1.1, {5: 1.0}),
    Sampling(temperature=1.0, top_k=10**6),
]


@pytest.mark.parametrize("sampling", SETTINGS)
@pytest.mark.parametrize("is_masked", [False, True])
def test_every_row_is_sampled_as_its_own_path_would_be(sampling, is_masked):
    rng = np.random.default_rng(0)
    for seed in range(4):
        logits, tokens, parents = random_rows(rng)
        prompt, earlier = [0, 1, 1], [2, 2, 3][: seed % 4]
        allowed = rng.random((len(tokens), 3008)) < (0.6 if is_masked else 2)
        masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32) if is_masked else None
        picks = pick(logits, tokens, parents, prompt + earlier, Picker(sampling, seed, len(prompt), masks=masks))
        assert picks.is_finite
        for row, path in enumerate(paths_of(parents)):
            reply = earlier + [tokens[r] for r in path]
            p = distribution(logits[row], prompt, reply, sampling, allowed[row, :VOCAB])
            assert picks.tokens[row] == sample(p, seed, len(prompt) + len(reply))


@pytest.mark.parametrize("seed", range(12))
def test_members_with_any_settings_pick_together_as_they_do_alone(seed):
    rng, cases = np.random.default_rng(seed), []
    for member in range(rng.integers(2, 7)):
        logits, tokens, parents = random_rows(rng, rng.integers(1, 6))
        sampling = replace(SETTINGS[rng.integers(len(SETTINGS))], logprobs=rng.choice([None, 0, 3]))
        masks = rng.integers(2**31, size=(len(tokens), 94), dtype=np.int32) if rng.random() < 0.3 else None
        draws = []
        if sampling.temperature and rng.random() < 0.5:
            parents, draws = range(-1, len(tokens) - 1), [{token: 0.6, 9: 0.4} for token in tokens[1:]]
        picker = Picker(sampling, member, 2, num_top=int(rng.choice([0, 8])), masks=masks, draws=draws)
        cases.append((logits, tokens, parents, rng.integers(8, size=member + 1).tolist(), picker))
    for case, together in zip(cases, pick_together(cases), strict=True):
        for name, alone in vars(pick(*case)).items():
            assert (alone is None) == (getattr(together, name) is None)
            if alone is not None:
                np.testing.assert_allclose(getattr(together, name), alone, atol=1e-5, err_msg=name)


def test_the_last_prompt_token_is_not_counted_as_part_of_the_reply():
    logits = np.array([[1.0, 0.9]], np.float32)
    assert pick(logits, [0], [NO_PARENT], [1], Picker(Sampling(presence_penalty=2), 0, 2)).tokens == [0]
    assert pick(logits, [0], [NO_PARENT], [1], Picker(Sampling(presence_penalty=2), 0, 1)).tokens == [1]


@pytest.mark.parametrize("sampling", [s for s in SETTINGS if s.temperature > 0.1])
def test_a_draw_gets_its_target_probability_and_a_residual_sample(sampling):
    logits, tokens, _ = random_rows(np.random.default_rng(1), rows=6)
    draws = [{token: 0.7, (token + 1) % 8: 0.3} for token in tokens[1:]]
    picks = pick(logits, tokens, range(-1, 5), [4], Picker(sampling, 9, 1, draws=draws))
    for row, q in enumerate([*draws, {}]):
        p = distribution(logits[row], [4], tokens[: row + 1], sampling)
        if q:
            assert picks.draw_p[row] == pytest.approx(p[tokens[row + 1]], rel=2e-3)
        for token, share in q.items():
            p[token] = max(p[token] - share, 0)
        assert picks.tokens[row] == sample(p, 9, row + 2)


def test_logprobs_are_the_unmodified_models():
    logits, tokens, parents = random_rows(np.random.default_rng(2))
    picks = pick(logits, tokens, parents, [1], Picker(Sampling(0.5, logit_bias={9: 4}, logprobs=3), 0, 1))
    expected = logits - np.log(np.exp(logits.astype(np.float64)).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(picks.pick_logprobs, expected[np.arange(12), picks.tokens], atol=1e-5)
    np.testing.assert_allclose(picks.row_logprobs[1:], expected[parents[1:], tokens[1:]], atol=1e-5)
    np.testing.assert_array_equal(picks.top_tokens, np.argsort(-expected)[:, :3])


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_nan_or_an_empty_mask_is_reported(temperature):
    logits = np.zeros((1, 64), np.float32)
    nothing = np.zeros((1, 2), np.int32)
    assert not pick(logits, [0], [NO_PARENT], [], Picker(Sampling(temperature), 0, 1, masks=nothing)).is_finite
    logits[0, 17] = np.nan
    assert not pick(logits, [0], [NO_PARENT], [], Picker(Sampling(temperature), 0, 1)).is_finite


def test_host_and_device_compute_the_same_noise():
    keys, tokens = position_keys(-(2**70), range(5)), np.arange(250_000, dtype=np.uint32)
    compiled = mx.compile(lambda keys, tokens: gumbel(mx, keys, tokens))
    np.testing.assert_allclose(
        np.array(compiled(mx.array(keys), mx.array(tokens))), gumbel(np, keys, tokens), atol=1e-4
    )


def test_rare_tokens_noise_survives_a_logarithm_that_is_inexact_near_one():
    """Metal's fast one is off by up to 2⁻²¹ there."""
    keys, tokens = position_keys(1, range(8)), np.arange(250_000, dtype=np.uint32)
    exact = SimpleNamespace(**vars(np) | {"float32": np.float64, "where": lambda is_small, series, log: log})
    sloppy = SimpleNamespace(**vars(np) | {"log1p": lambda x: np.minimum(np.log(1 + x) + 2**-21, -1e-30)})
    expected = gumbel(exact, keys, tokens)
    assert expected.max() > 13
    np.testing.assert_allclose(gumbel(sloppy, keys, tokens)[expected > 0], expected[expected > 0], atol=1e-4)


def test_noise_is_gumbel_and_unrelated_across_tokens_positions_and_seeds():
    tokens = np.arange(400, dtype=np.uint32)
    noise = np.stack([gumbel(np, position_keys(seed, range(300)), tokens) for seed in range(4)]).astype(np.float64)
    uniform = np.exp(-np.exp(-noise))
    assert np.abs(np.sort(uniform.ravel()) - np.linspace(0, 1, uniform.size)).max() < 1.95 / uniform.size**0.5
    for axis in range(3):
        assert abs(np.corrcoef(uniform.ravel(), np.roll(uniform, 1, axis).ravel())[0, 1]) < 4 / uniform.size**0.5
