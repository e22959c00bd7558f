"""Unseeded sampling through the whole engine keeps the target's distribution, whatever the drafter believes."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from kapitsad.scheduler.budget.payoff import Payoff
from kapitsad.scheduler.speculation import acceptance, speculator
from tests.fakes import BigramDrafter, BigramTarget, read, request, running, together

TARGET = np.array([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.6, 0.1], [0.25, 0.25, 0.25, 0.25], [0.05, 0.6, 0.05, 0.3]])
# Sure after some tokens and vague after others, so that an allocator that saw the draws would favour some of them.
DRAFTER = np.array([[0.2, 0.5, 0.2, 0.1], [0.02, 0.02, 0.94, 0.02], [0.4, 0.2, 0.2, 0.2], [0.3, 0.3, 0.2, 0.2]])
CHI_SQUARE_LIMIT = 33
"""Exceeded once in a thousand, at 12 degrees of freedom."""


async def chi_square(expected, *, drafter=True, sampling=None, **config):
    load_drafter = (lambda: BigramDrafter(DRAFTER)) if drafter else lambda: None
    async with running(lambda: BigramTarget(TARGET), load_drafter, max_batch=4, **config) as engine:
        engine.runner.cost_ms = lambda rows: 10 + 0.3 * rows
        requests = [request([0], 100 + 50 * (n % 4), **(sampling or {"temperature": 1})) for n in range(16)]
        replies = await together(engine, requests)
    counts = np.zeros((4, 4))
    for reply in replies:
        np.add.at(counts, ([0, *reply[:-1]], reply), 1)
    wanted = counts.sum(axis=1, keepdims=True) * expected
    assert not counts[wanted == 0].any()
    return ((counts - wanted) ** 2 / np.maximum(wanted, 1e-9)).sum(), engine.log.cycles


def verified(cycles, kind, source):
    return [r.accepted for c in cycles for r in c.records if r.key.acceptance == kind and source in r.key.source]


async def test_the_ratio_test_keeps_the_distribution_with_the_allocator_in_the_loop():
    statistic, cycles = await chi_square(TARGET)
    assert statistic < CHI_SQUARE_LIMIT
    outcomes = verified(cycles, "ratio", "drafter")
    assert len(outcomes) > 1000
    assert 0.3 < np.mean(outcomes) < 0.9
    assert len({tuple(cycle.member_rows) for cycle in cycles}) > 20
    settled = cycles[32:]
    assert sum(c.expected_tokens for c in settled) == pytest.approx(sum(c.emitted_tokens for c in settled), rel=0.1)


async def test_it_holds_after_temperature_and_truncation():
    kept = np.where(np.array([[1, 1, 1, 0], [1, 1, 1, 0], [1, 1, 1, 0], [1, 1, 0, 1]]), TARGET**0.5, 0)
    statistic, _ = await chi_square(kept / kept.sum(axis=1, keepdims=True), sampling={"temperature": 2, "top_k": 3})
    assert statistic < CHI_SQUARE_LIMIT


async def test_it_holds_for_lookup_chains():
    statistic, cycles = await chi_square(TARGET, drafter=False)
    assert statistic < CHI_SQUARE_LIMIT
    assert len(verified(cycles, "ratio", "lookup")) > 500


async def test_it_holds_for_trees_that_share_the_samplers_noise():
    statistic, cycles = await chi_square(TARGET, batch="trees")
    assert statistic < CHI_SQUARE_LIMIT
    assert len(verified(cycles, "matched", "drafter")) > 1000


def wrong_q(proposal):
    """Tested against another q than the one drawn from."""
    return replace(proposal, draws=[dict.fromkeys(q, 1 / len(q)) for q in proposal.draws])


def peeking(proposal):
    """Rows are kept only while the draws look likely."""
    likely = [q[token] > 0.35 for token, q in zip(proposal.tokens[1:], proposal.draws, strict=True)]
    kept = [*likely, False].index(False)
    return replace(
        proposal, tokens=proposal.tokens[: kept + 1], draws=proposal.draws[:kept], nodes=proposal.nodes[: kept + 1]
    )


@pytest.mark.parametrize("fault", [wrong_q, peeking])
async def test_the_same_check_fails_when_a_rule_is_broken(fault, monkeypatch):
    drawn = acceptance.drawn
    monkeypatch.setattr(Payoff, "should_look", True)  # a broken rule may not pay, and would then be seldom used
    monkeypatch.setattr(acceptance, "drawn", lambda *arguments: fault(drawn(*arguments)))
    assert (await chi_square(TARGET))[0] > 2 * CHI_SQUARE_LIMIT


async def test_a_position_whose_noise_has_shaped_a_tree_is_never_sampled_afresh(monkeypatch):
    shaped, margins, applied = {}, [], speculator.Noise.applied

    def watched(noise, children, depth):
        shaped[noise._seed] = max(shaped.get(noise._seed, 0), noise._position + depth)
        return applied(noise, children, depth)

    def note_draws(plan):
        for segment in plan.segments:
            if segment.picker and segment.picker.draws:
                seq = next(seq for seq in engine._pool.running if seq.id == segment.seq_id)
                margins.append(seq.num_tokens - shaped.get(seq.noise_seed, -(10**6)))

    monkeypatch.setattr(speculator.Noise, "applied", watched)
    async with running(lambda: BigramTarget(TARGET), lambda: BigramDrafter(DRAFTER), forced_rows=16) as engine:
        engine.runner.before_verify, engine.runner.cost_ms = note_draws, lambda rows: 200
        lone = asyncio.create_task(read(reply := engine.submit(request([0], 10**6, temperature=1))))
        for _ in range(8):
            await read(engine.submit(request([0], 120, temperature=1)))
            await asyncio.sleep(0.01)
        reply.close()
        await asyncio.gather(lone, return_exceptions=True)
    assert 0 < min(margins) < 20
