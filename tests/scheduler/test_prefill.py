"""How prompts share the device with streams and with each other, on a modelled clock."""

import asyncio

import pytest

from kapitsad.kernels.plan import Footprint
from tests.fakes import read, request, submit_seq, together, until
from tests.scheduler.counting import counting, passes
from tests.scheduler.reciting import reciting

MACHINES = {
    "gpu": lambda rows: 3 + rows / 15,
    "dense on a mac": lambda rows: 30 + 2.5 * rows,
    # More rows share each expert's weights, so 512 rows are read 1.6 times as fast as 128.
    "experts on a mac": lambda rows: 12 * rows**0.65,
}
LONG = [3] * 16_000


def slices(engine):
    """The rows of each pass that read prompts."""
    return [sum(len(s.tokens) for s in plan.segments) for plan in passes(engine) if plan.segments[0].is_prefill]


async def read_long_ms(engine):
    started_ms = engine.runner.now_ms
    await read(engine.submit(engine.runner.request(LONG, [1])))
    return engine.runner.now_ms - started_ms


@pytest.mark.parametrize("machine", MACHINES)
async def test_alone_a_prompt_is_read_at_nearly_full_speed_in_slices_of_under_a_second(machine):
    async with reciting() as engine:
        cost_ms = engine.runner.cost_ms = MACHINES[machine]
        best_row_ms = min(cost_ms(2**n) / 2**n for n in range(12) if cost_ms(2**n) < 800)
        assert await read_long_ms(engine) < 1.1 * best_row_ms * len(LONG)
    assert 1.25 * cost_ms(max(slices(engine))) < 1000


@pytest.mark.parametrize("machine", MACHINES)
async def test_a_stream_and_a_long_prompt_each_keep_40_percent_of_their_speed(machine):
    async with reciting(speculation="off") as engine:
        runner, times_ms = engine.runner, []
        cost_ms = runner.cost_ms = MACHINES[machine]
        alone_ms, first = await read_long_ms(engine), len(passes(engine))
        runner.before_verify = lambda plan: plan.segments and times_ms.append(runner.now_ms)
        stream = engine.submit(runner.request([5], range(50_000)))
        reading = asyncio.create_task(read(stream))
        await read_long_ms(engine)
        stream.close()
        await asyncio.gather(reading, return_exceptions=True)
    is_slice = [plan.segments[0].is_prefill for plan in passes(engine)[first:]]
    last = len(is_slice) - 1 - is_slice[::-1].index(True)
    beside_ms = [*times_ms, runner.now_ms][last + 1] - times_ms[0]
    assert alone_ms / beside_ms > 0.4
    assert is_slice[:last].count(False) * cost_ms(1) / beside_ms > 0.4


@pytest.mark.parametrize("machine", MACHINES)
async def test_a_slice_that_the_user_sets_is_an_upper_bound(machine):
    async with reciting(prefill_slice_ms=90) as engine:
        cost_ms = engine.runner.cost_ms = MACHINES[machine]
        await read_long_ms(engine)
    assert 40 < cost_ms(max(slices(engine)[4:])) <= 90


async def test_slices_are_sized_by_what_has_been_read_and_by_whose_they_are():
    # Attention's scores take 256 bytes for each row and token, so the scratch holds 2,048 rows only at the start.
    footprint = Footprint(row_token_bytes=256)
    async with reciting(footprint, memory_limit_bytes=2**33, max_context_tokens=60_000) as engine:
        engine.runner.cost_ms = lambda rows: 1
        scratch_bytes = engine.gauges().memory_bytes["scratch"]
        long = submit_seq(engine, engine.runner.request([3] * 50_000, [1]))
        await until(lambda: long.num_computed > 30_000)
        late = submit_seq(engine, engine.runner.request([4] * 3000, [1]))
        await asyncio.gather(read(long.stream), read(late.stream))
    lengths, widest = {}, {}
    for plan in passes(engine):
        for segment in plan.segments:
            lengths[segment.seq_id] = lengths.get(segment.seq_id, 0) + len(segment.tokens)
            widest[segment.seq_id] = max(widest.get(segment.seq_id, 0), len(segment.tokens))
        assert sum(256 * len(s.tokens) * lengths[s.seq_id] for s in plan.segments) <= scratch_bytes / 2
    assert widest[long.id] >= 512 <= widest[late.id]
    assert slices(engine)[-2] == 64


async def test_a_short_prompt_overtakes_a_long_one_and_does_not_wait_for_the_streams_turn():
    async with counting(speculation="off") as engine:
        engine.runner.cost_ms = lambda rows: 10 + 4 * rows
        stream = asyncio.create_task(read(engine.submit(request([0], 1000))))
        long = submit_seq(engine, request([3] * 4000, 1))
        await until(lambda: long.num_computed > 200)
        short, start = submit_seq(engine, request([5] * 20, 1)), len(passes(engine))
        await asyncio.gather(read(short.stream), read(long.stream), stream)
    assert any(s.seq_id == short.id for plan in passes(engine)[start : start + 3] for s in plan.segments)


async def test_a_short_request_is_not_held_up_by_sharing_a_prefix_with_a_long_one():
    async with counting() as engine:
        engine.runner.cost_ms = lambda rows: 10 + 4 * rows
        first = submit_seq(engine, request([3] * 4000, 1))
        engine.submit(request([4] * 5000, 1))
        await read(engine.submit(request([4] * 100 + [5] * 20, 1)))
        assert first.num_computed < 400


async def test_short_prompts_that_keep_coming_starve_neither_a_long_one_nor_a_stream():
    async with counting(max_queue=1000, prefix_cache=False, speculation="off") as engine:
        engine.runner.cost_ms = lambda rows: 10 + 10 * rows
        stream, long = engine.submit(request([0], 200)), submit_seq(engine, request([3] * 400, 1))
        await together(engine, [request([5] * 30, 1)] * 200)
        assert (stream.outcome, long.stream.outcome) == ("length", "length")
    reading = [plan for plan in passes(engine) if plan.segments[0].is_prefill]
    has_long = [any(s.seq_id == long.id for s in plan.segments) for plan in reading[1:]]
    assert all(has_long[: sum(has_long)])
