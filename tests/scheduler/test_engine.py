"""The cycle loop, on a bigram model."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

from kapitsad.kernels.plan import Capabilities, Free
from kapitsad.scheduler.budget import budget_file
from kapitsad.scheduler.engine import EngineFailed
from kapitsad.scheduler.request import Finished, Overloaded, Unavailable
from kapitsad.scheduler.seq import STREAM_EVENTS
from tests.fakes import BigramDrafter, BigramTarget, in_turn, read, request, running, together, until

COUNTING = 0.9 * np.roll(np.eye(32), 1, axis=1) + 0.1 / 32
"""After t comes t + 1."""
FOREVER = 10**6


def counting(drafter=False, capabilities=None, **config):
    load_drafter = (lambda: BigramDrafter(COUNTING)) if drafter else lambda: None
    return running(lambda: BigramTarget(COUNTING, capabilities), load_drafter, **config)


def count_from(first, length):
    return [(first + n) % 32 for n in range(length)]


def passes(engine):
    return [plan for plan in engine.runner.plans if plan.segments]


async def test_a_lone_stream_verifies_trees_and_a_batch_chains():
    async with counting(drafter=True) as engine:
        engine.runner.cost_ms = lambda rows: 10
        await in_turn(engine, [request([0], 300, temperature=2)])
        await together(engine, [request([0], 100, temperature=2), request([9], 100, temperature=2)])
    is_chain = {1: [], 2: []}
    for plan in passes(engine):
        is_chain[len(plan.segments)] += [list(s.parents) == list(range(-1, len(s.tokens) - 1)) for s in plan.segments]
    assert not all(is_chain[1])
    assert all(is_chain[2])
    assert {(len(c.member_rows), c.mode) for c in engine.log.cycles} >= {(1, "tree"), (2, "chain")}


@pytest.mark.parametrize("limit", [1, 2, 7, 33])
async def test_drafts_never_run_past_the_limit_or_a_stop_token(limit):
    async with counting(drafter=True) as engine:
        assert await read(engine.submit(request([0], limit))) == count_from(1, limit)
        reply = engine.submit(request([0], 100, stop_tokens=[limit % 32]))
        events = [event async for event in reply]
    assert [token for event in events[:-1] for token in event.tokens] == count_from(1, (limit - 1) % 32)
    assert events[-1] == Finished("stop")
    assert reply.stats.completion_tokens == reply.stats.cycle_tokens + 1 == (limit - 1) % 32 + 1


async def test_a_reply_is_cut_to_the_room_left_and_a_prompt_with_none_is_refused():
    async with counting(max_context_tokens=10) as engine:
        assert len(await read(engine.submit(request([0] * 7, FOREVER)))) == 3
        with pytest.raises(ValueError, match="1 to 9 tokens"):
            engine.submit(request([0] * 10))


async def test_a_target_that_cannot_rewind_only_ever_gets_one_row():
    async with counting(True, Capabilities(trees=False, stacking=False, rewind=False)) as engine:
        assert await read(engine.submit(request([0], 80))) == count_from(1, 80)
    assert {(len(plan.segments[0].tokens), plan.run_ahead) for plan in passes(engine)} == {(1, False)}


async def test_plain_steps_run_ahead_and_drafting_resumes_when_there_is_something_to_copy():
    async with counting() as engine:
        engine.runner.cost_ms = lambda rows: 10 + rows
        reply = engine.submit(request([0], 200))
        assert await read(reply) == count_from(1, 200)
    assert sum(plan.run_ahead for plan in passes(engine)) > 20
    assert reply.stats.cycles < 100


async def test_a_long_prompt_is_read_in_chunks_beside_running_streams_and_a_short_one_overtakes_it():
    async with counting(speculation="off") as engine:
        engine.runner.cost_ms = lambda rows: 10 + 4 * rows
        stream = engine.submit(request([0], 200))
        long = engine.submit(request([3] * 4000, 1))
        await until(lambda: long.num_computed > 200)
        short, start = engine.submit(request([5] * 20, 1)), long.num_computed
        await read(short)
        assert long.num_computed - start < 400
        await asyncio.gather(read(long), read(stream))
    reading = [plan for plan in passes(engine) if any(s.seq_id == long.id for s in plan.segments)]
    assert len(reading) > 30
    assert all(any(s.seq_id == stream.id for s in plan.segments) for plan in reading)


async def test_a_short_request_is_not_held_up_by_sharing_a_prefix_with_a_long_one():
    async with counting() as engine:
        engine.runner.cost_ms = lambda rows: 10 + 4 * rows
        first = engine.submit(request([3] * 4000, 1))
        engine.submit(request([4] * 5000, 1))
        await read(engine.submit(request([4] * 100 + [5] * 20, 1)))
        assert first.num_computed < 400


async def test_short_prompts_that_keep_coming_do_not_starve_a_long_one():
    async with counting(max_queue=1000, prefix_cache=False) as engine:
        engine.runner.cost_ms = lambda rows: 1000
        long = engine.submit(request([3] * 400, 1))
        await together(engine, [request([5] * 30, 1)] * 200)
    assert long.outcome == "length"
    shares = [len(s.tokens) for plan in passes(engine) for s in plan.segments if s.seq_id == long.id]
    assert all(any(s.seq_id == long.id for s in plan.segments) for plan in passes(engine)[: len(shares)])


@pytest.mark.parametrize("prompt_tokens", [1, 100_000])
async def test_a_closed_reply_is_freed_within_a_cycle(prompt_tokens):
    async with counting(prefix_cache=False) as engine:
        reply = engine.submit(request([0] * prompt_tokens, FOREVER))
        await until(lambda: len(passes(engine)) > 2)
        reply.close()
        plans_at_close = len(engine.runner.plans)
        await until(lambda: not engine.runner.held_ids)
    assert any(Free(reply.id) in plan.commands for plan in engine.runner.plans[plans_at_close:][:2])
    assert engine.log.ended == [("r", "cancelled")]


async def test_a_full_queue_refuses_at_once_and_a_closed_waiter_makes_room():
    async with counting(max_queue=2) as engine:
        first, _ = engine.submit(request([0])), engine.submit(request([0]))
        with pytest.raises(Overloaded):
            engine.submit(request([0]))
        first.close()
        assert await read(engine.submit(request([0], 3))) == [1, 2, 3]


async def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing():
    async with counting(speculation="off", max_batch=1) as engine:
        stalled = engine.submit(request([0], STREAM_EVENTS + 50))
        assert await read(engine.submit(request([4], 5))) == count_from(5, 5)
        assert stalled.stats.completion_tokens == STREAM_EVENTS
        assert await read(stalled) == count_from(1, STREAM_EVENTS + 50)


async def test_it_is_dropped_after_the_stall_timeout():
    async with counting(speculation="off", stall_timeout_s=0.01, prefix_cache=False) as engine:
        stalled = engine.submit(request([0], FOREVER))
        await until(lambda: engine.log.ended and not engine.runner.held_ids)
        with pytest.raises(RuntimeError, match="read nothing"):
            await read(stalled)


class EvenThenOdd:
    """A grammar whose masks depend on the length of the path."""

    def __init__(self, fails_at=None):
        self.length, self.fails_at = 0, fails_at

    def advance(self, tokens):
        self.length += len(tokens)
        if self.fails_at and self.length >= self.fails_at:
            raise ValueError("too complex")

    def forced_tokens(self):
        return ()

    def allows(self, path):
        return all((self.length + depth + token) % 2 == 0 for depth, token in enumerate(path))

    def masks(self, paths):
        assert all(map(self.allows, paths))
        words = [[0xAAAAAAAA if (self.length + len(path)) % 2 else 0x55555555] for path in paths]
        return np.array(words, np.uint32).view(np.int32)


async def test_a_grammar_masks_every_row_and_speculation_stays_on():
    replies = {}
    for mode in ("off", "tree"):
        async with counting(drafter=True, speculation=mode) as engine:
            reply = engine.submit(request([0], 120, constraint=EvenThenOdd(), temperature=2, seed=1))
            replies[mode] = await read(reply)
    assert replies["tree"] == replies["off"]
    assert [token % 2 for token in replies["tree"]] == [0, 1] * 60
    assert reply.stats.cycles < 80


async def test_a_fault_in_one_request_ends_only_that_request():
    async with counting(drafter=True) as engine:
        broken = engine.submit(request([0], 99, constraint=EvenThenOdd(fails_at=5)))
        impossible = engine.submit(request([0], 99, logit_bias={3: float("nan")}))
        assert await read(engine.submit(request([0], 99))) == count_from(1, 99)
        with pytest.raises(RuntimeError, match="too complex"):
            await read(broken)
        with pytest.raises(RuntimeError, match="not finite"):
            await read(impossible)


def failing(when):
    calls = itertools.count()

    def before_verify(plan):
        if when(next(calls)):
            raise MemoryError("out of buffers")

    return before_verify


@pytest.mark.parametrize("call", [0, 3])
async def test_a_failed_pass_fails_its_members_and_the_engine_recovers(call):
    async with counting(max_batch=1, prefix_cache=False) as engine:
        engine.runner.before_verify = failing(lambda number: number == call)
        member, waiter = engine.submit(request([0], 20)), engine.submit(request([7], 20))
        with pytest.raises(RuntimeError, match="out of buffers"):
            await read(member)
        assert await read(waiter) == count_from(8, 20)
        await until(lambda: not engine.runner.held_ids)
        assert engine.status == "ready"


@pytest.mark.parametrize("fault", ["dead", "hung"])
async def test_a_dead_or_hung_device_fails_the_engine_and_every_request(fault):
    released = threading.Event()
    async with counting(max_batch=1, hang_timeout_s=0.2 if fault == "hung" else 60) as engine:
        engine.runner.before_verify = failing(lambda _: fault == "dead" or released.wait(30))
        replies = [engine.submit(request([0])) for _ in range(2)]
        with pytest.raises(EngineFailed, match="out of buffers" if fault == "dead" else "did not answer"):
            await engine.task
        released.set()
        assert engine.status == "failed"
        assert [reply.outcome for reply in replies] == ["error", "error"]
        with pytest.raises(Unavailable):
            engine.submit(request([0]))


async def test_a_drain_finishes_what_it_can_by_its_deadline_and_saves_the_budget(tmp_path):
    async with counting(budget_file=tmp_path / "budget.json") as engine:
        short, endless = engine.submit(request([0], 200)), engine.submit(request([0], FOREVER))
        engine.drain(600)
        with pytest.raises(Unavailable):
            engine.submit(request([0]))
        assert await read(short) == count_from(1, 200)
        engine.drain(0)
        with pytest.raises(RuntimeError, match="shutting down"):
            await read(endless)
        await engine.task
    assert budget_file.read(tmp_path / "budget.json").calibration.records
    async with counting(budget_file=tmp_path / "budget.json") as restarted:
        assert restarted.gauges().cost_ms[2]
