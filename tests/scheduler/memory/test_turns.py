"""Everyone gets a turn, whoever holds the places or the memory."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from kapitsad.kernels.plan import Footprint
from kapitsad.kernels.targets.load import TargetOptions, load_target
from kapitsad.scheduler.request import Overloaded
from tests.checkpoints import save_tiny
from tests.fakes import BigramTarget, in_turn, read, request, running, together, until
from tests.scheduler.counting import FOREVER, count_from, counting, passes


@asynccontextmanager
async def endless(engine, count):
    streams = [engine.submit(request([n], FOREVER)) for n in range(count)]
    readers = [asyncio.create_task(read(stream)) for stream in streams]
    try:
        yield streams
    finally:
        for stream in streams:
            stream.close()
        await asyncio.gather(*readers, return_exceptions=True)


@pytest.mark.parametrize(("count", "most_ms"), [(4, 1600), (8, 3200)])
async def test_a_short_request_is_answered_while_endless_ones_hold_every_place(count, most_ms):
    async with counting(max_batch=4, speculation="off") as engine, endless(engine, count) as streams:
        assert await read(engine.submit(request([9], 2))) == [10, 11]
        cycles = next(n for n, plan in enumerate(passes(engine)) if any(s.seq_id == count for s in plan.segments))
        assert 10 * cycles < most_ms
        await until(lambda: min(stream.stats.completion_tokens for stream in streams) > 500)
        written = [stream.stats.completion_tokens for stream in streams]
        assert (engine.gauges().running, engine.gauges().waiting) == (4, count - 4)
    assert max(written) < 2 * min(written)
    assert max(len(plan.segments) for plan in passes(engine)) == 4
    assert not any(stream.stats.preemptions for stream in streams)


async def test_or_all_of_the_memory(monkeypatch):
    monkeypatch.setattr(BigramTarget, "footprint", Footprint(sequence_bytes=2**30, token_bytes=1))
    async with counting(memory_limit_bytes=5 * 2**29, speculation="off") as engine, endless(engine, 2) as streams:
        assert await read(engine.submit(request([9], 2))) == [10, 11]
        await until(lambda: min(stream.stats.completion_tokens for stream in streams) > 1000)
    assert 1 <= sum(stream.stats.preemptions for stream in streams) <= 2


async def test_taking_turns_changes_no_reply(tmp_path):
    folder = save_tiny(tmp_path, "qwen3_5")
    requests = [request([n, 5, 6] * 7, 30, temperature=1, seed=n) for n in range(3)]
    async with running(lambda: load_target(folder, TargetOptions(dtype="float32")), max_batch=2) as engine:
        engine.runner.cost_ms = lambda rows: 300
        shared = await together(engine, requests)
        batches = {frozenset(s.seq_id for s in plan.segments) for plan in passes(engine)[:20]}
        assert shared == await in_turn(engine, requests)
    assert batches >= {frozenset(pair) for pair in [(0, 1), (1, 2), (0, 2)]}


async def test_requests_for_which_there_are_places_do_not_count_against_the_queue():
    async with counting(max_queue=8) as engine:
        assert await together(engine, [request([0], 3)] * 24) == [count_from(1, 3)] * 24


async def test_a_request_with_more_choices_than_the_queue_holds_is_served_whole_or_refused_whole():
    choices = [replace(request([0], 3), is_further_choice=n > 0) for n in range(9)]
    async with counting(max_queue=2, max_batch=2) as engine:
        streams = [engine.submit(one) for one in choices]
        with pytest.raises(Overloaded):
            engine.submit(choices[0])
        assert await asyncio.gather(*map(read, streams)) == [count_from(1, 3)] * 9
