"""The cycle loop, on a bigram model."""

import itertools
import threading

import pytest

from kapitsad.kernels.plan import Capabilities, Free
from kapitsad.scheduler.budget import budget_file
from kapitsad.scheduler.engine import EngineFailed
from kapitsad.scheduler.request import Finished, Overloaded, Unavailable
from kapitsad.scheduler.stream import STREAM_EVENTS
from tests.fakes import in_turn, read, request, submit_seq, together, until
from tests.scheduler.counting import FOREVER, EvenThenOdd, count_from, counting, passes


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
    assert {len(plan.segments[0].tokens) for plan in passes(engine)} == {1}
    assert not engine.runner.plans_ahead


@pytest.mark.parametrize("prompt_tokens", [1, 100_000])
async def test_a_closed_reply_is_freed_within_a_cycle(prompt_tokens):
    async with counting(prefix_cache=False) as engine:
        seq = submit_seq(engine, request([0] * prompt_tokens, FOREVER))
        await until(lambda: len(passes(engine)) > 2)
        seq.stream.close()
        plans_at_close = len(engine.runner.plans)
        await until(lambda: not engine.runner.held_ids)
    assert any(Free(seq.id) in plan.commands for plan in engine.runner.plans[plans_at_close:][:2])
    assert engine.log.ended == [("r", "cancelled")]


async def test_a_full_queue_refuses_at_once_and_a_closed_waiter_makes_room():
    async with counting(max_queue=1, max_batch=1) as engine:
        first, _ = engine.submit(request([0])), engine.submit(request([0]))
        with pytest.raises(Overloaded):
            engine.submit(request([0]))
        first.close()
        assert await read(engine.submit(request([0], 3))) == [1, 2, 3]


async def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing():
    async with counting(speculation="off", max_batch=1) as engine:
        stalled = engine.submit(request([0], STREAM_EVENTS + 50))
        await until(lambda: stalled.stalled_at_s)
        assert await read(engine.submit(request([4], 5))) == count_from(5, 5)
        assert stalled.stats.completion_tokens == STREAM_EVENTS
        assert await read(stalled) == count_from(1, STREAM_EVENTS + 50)


async def test_it_is_dropped_after_the_stall_timeout():
    async with counting(speculation="off", stall_timeout_s=0.01, prefix_cache=False) as engine:
        stalled = engine.submit(request([0], FOREVER))
        await until(lambda: engine.log.ended and not engine.runner.held_ids)
        with pytest.raises(RuntimeError, match="read nothing"):
            await read(stalled)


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
