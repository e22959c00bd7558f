"""The cycle loop: arrange the pool, draft, verify, publish."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import structlog
from anyio import to_thread

from kapitsad.kernels import plan as p
from kapitsad.scheduler.budget import budget_file
from kapitsad.scheduler.config import DEFAULT_ROWS, EngineConfig
from kapitsad.scheduler.device import Device
from kapitsad.scheduler.memory.disk_store import DiskStore
from kapitsad.scheduler.memory.disk_tier import DiskTier
from kapitsad.scheduler.memory.ledger import Ledger
from kapitsad.scheduler.memory.pool import Pool
from kapitsad.scheduler.prefill import Prefiller, segment_of
from kapitsad.scheduler.report import Gauges, Observer
from kapitsad.scheduler.request import Finished, Overloaded, Reply, Request, Status, Unavailable
from kapitsad.scheduler.seq import Seq
from kapitsad.scheduler.speculation.speculator import Speculator, Step

SAVE_GRACE_S = 10.0
"""After a drain, for writing the disk cache."""
_TICK_S = 0.25
_BUDGET_SAVE_INTERVAL_S = 30.0
_T = TypeVar("_T")
_log = structlog.get_logger()

Chunks = Sequence[tuple[Seq, int]]


class EngineFailed(Exception):
    """The device is dead or hung. Only a new process can serve again."""


class _CallFailed(Exception):
    """A device call raised. Those that it touched have been failed, and the device still works."""


class Engine:
    def __init__(self, device: Device, config: EngineConfig, observer: Observer, seed: int | None = None) -> None:
        """Raises TooLittleMemory. `seed` fixes the randomness of requests that bring none, for tests."""
        info = device.info
        self._device, self._config, self._observer = device, config, observer
        self._ledger = Ledger(info, config.memory_limit_bytes)
        self.status: Status = "ready"
        self.vocab_size = info.vocab_size
        self.max_context_tokens = min(self._ledger.max_context_tokens, config.max_context_tokens or 2**63)

        self._rng, self._wake = random.Random(seed), asyncio.Event()
        rows = DEFAULT_ROWS if config.speculation == "off" else config.rows
        self._budget = budget_file.read_or_start(config.budget_file, rows)
        self._speculator = Speculator(config, info, self._budget, self._rng)
        self._prefiller = Prefiller(config.prefill_slice_ms)
        reuses = config.prefix_cache and info.capabilities.forks
        self._pool = Pool(self._ledger, config.max_batch, reuses)
        self._disk = None
        if reuses and config.disk_cache_folder:
            store = DiskStore(config.disk_cache_folder, config.disk_cache_bytes)
            self._disk = DiskTier(store, self._pool, device, self._wake.set)
        self._drain_by_s = float("inf")
        self._is_budget_stale = False

    def submit(self, request: Request) -> Reply:
        if self.status != "ready":
            raise Unavailable("the server is shutting down" if self.status == "draining" else "the engine has failed")
        if len(self._pool.waiting) >= self._config.max_queue:
            raise Overloaded(f"{len(self._pool.waiting)} requests are already waiting")
        room_tokens = self.max_context_tokens - len(request.prompt)
        if not len(request.prompt) or room_tokens < 1:
            raise ValueError(f"a prompt must have 1 to {self.max_context_tokens - 1} tokens, not {len(request.prompt)}")
        seed = self._rng.getrandbits(64) if request.sampling.seed is None else request.sampling.seed
        seq = Seq(next(self._device.seq_ids), request, min(request.max_tokens, room_tokens), seed, self._on_change)
        self._pool.waiting.append(seq)
        self._wake.set()
        return seq

    def drain(self, deadline_s: float) -> None:
        """Refuse new requests, and give the open ones this many seconds."""
        if self.status == "ready":
            self.status = "draining"
        self._drain_by_s = min(self._drain_by_s, time.monotonic() + deadline_s)
        self._wake.set()

    def gauges(self) -> Gauges:
        ledger, pool = self._ledger, self._pool
        memory_bytes = {"weights": ledger.weights_bytes, "scratch": ledger.scratch_bytes}
        return Gauges(
            status=self.status,
            waiting=len(pool.waiting),
            running=len(pool.running),
            max_queue=self._config.max_queue,
            memory_limit_bytes=ledger.limit_bytes,
            memory_bytes=memory_bytes | {"sequences": pool.sequences_bytes(), "cache": pool.cache_bytes()},
            disk_cache_bytes=self._disk.size_bytes if self._disk else 0,
            cost_ms={members: table.measured_ms() for members, table in list(self._budget.costs.items())},
            calibration=dict(self._budget.calibration.curves),
        )

    async def run(self) -> None:
        """Returns after a drain. Raises EngineFailed."""
        chores = None
        try:
            if self._disk:
                await self._disk.open()
            chores = asyncio.create_task(self._do_chores())
            while self._is_serving():
                with suppress(_CallFailed):
                    await self._cycle()
                if chores.done():
                    chores.result()  # raises what stopped them
            await self._save_budget()
            with suppress(TimeoutError):
                async with asyncio.timeout(SAVE_GRACE_S):
                    await chores
        except Exception as error:
            raise EngineFailed(str(error) or repr(error)) from error
        finally:
            if chores:
                chores.cancel()
            if self._is_serving():
                self.status = "failed"
            self._fail_all("the engine has failed")

    def _is_serving(self) -> bool:
        return self.status == "ready" or bool(self._pool.running or self._pool.waiting)

    async def _cycle(self) -> None:
        self._wake.clear()
        active = self._pool.arrange()
        if not active:
            if commands := self._pool.take_commands():
                await self._call(self._device.verify(p.Plan(commands)), commands)
            if self._is_serving():
                await self._wake.wait()
            return
        members = [seq for seq in active if seq.is_decoding]
        context_tokens = max(seq.num_tokens for seq in active)
        readers = [seq for seq in active if not seq.is_decoding]
        chunks = self._prefiller.chunks(readers, self._ledger.max_prefill_rows(context_tokens))

        drafts = None
        if requests := self._speculator.draft_requests(members):
            commands, rate = self._pool.take_commands(), self._budget.tokens_per_ms(len(members))
            drafts = await self._call(self._device.draft(p.DraftPlan(commands, requests, rate or 0)), commands, members)

        arguments = members, drafts, chunks, self._ledger.max_decode_rows(context_tokens)
        if any(seq.grammar for seq in active):
            planning = to_thread.run_sync(self._segments, *arguments, abandon_on_cancel=True)
            step, segments = await self._within_hang_timeout(planning, "a grammar")
        else:
            step, segments = self._segments(*arguments)
        commands = self._pool.take_commands()
        plan = p.Plan(commands, segments, step.allocation.width if step else 0, self._ledger.freed_bytes)
        self._publish(step, chunks, await self._call(self._device.verify(plan), commands, [*members, *dict(chunks)]))

    def _segments(
        self, members: Sequence[Seq], drafts: p.DraftResult | None, chunks: Chunks, max_rows: int
    ) -> tuple[Step | None, list[p.Segment]]:
        step = self._speculator.plan(members, drafts, max_rows, bool(chunks)) if members else None
        return step, [*(step.segments if step else ()), *itertools.starmap(segment_of, chunks)]

    def _publish(self, step: Step | None, chunks: Chunks, result: p.Result) -> None:
        num_members, prefill_rows = len(result.picks) - len(chunks), sum(rows for _, rows in chunks)
        if step:
            picks = result.picks[:num_members]
            self._observer.cycle(self._speculator.settle(step, picks, result.elapsed_ms, prefill_rows))
            self._is_budget_stale = True
        for (seq, rows), last_picks in zip(chunks, result.picks[num_members:], strict=True):
            seq.num_computed += rows
            if last_picks:
                seq.emit((), [0], last_picks, None)
            elif not seq.num_unread:
                seq.finish(Finished("length"))
        if chunks:
            step_ms = min(self._budget.costs[1].measured_ms().values(), default=0.0)
            self._prefiller.observe(prefill_rows, result.elapsed_ms, step_ms)

    async def _call(self, call: Awaitable[_T], commands: Sequence[p.Command], seqs: Iterable[Seq] = ()) -> _T:
        try:
            return await self._within_hang_timeout(call)
        except EngineFailed:
            raise
        except Exception as error:
            _log.exception("device call failed")
            touched = [*(command.seq_id for command in commands), *(seq.id for seq in seqs)]
            self._pool.discard(touched, f"the model's pass failed: {error}")
        # One request may be at fault, so only a failure of the simplest pass condemns the device.
        probe_id = next(self._device.seq_ids)
        self._pool.queue(p.Open(probe_id))
        segment = p.Segment(probe_id, [0], [p.NO_PARENT], picker=p.Picker(p.Sampling(), 0, 1), is_prefill=True)
        await self._within_hang_timeout(self._device.verify(p.Plan(self._pool.take_commands(), [segment])))
        self._pool.queue(p.Free(probe_id))
        raise _CallFailed

    async def _within_hang_timeout(self, call: Awaitable[_T], who: str = "the device") -> _T:
        try:
            async with asyncio.timeout(self._config.hang_timeout_s):
                return await call
        except TimeoutError:
            raise EngineFailed(f"{who} did not answer within {self._config.hang_timeout_s:g} s") from None

    async def _do_chores(self) -> None:
        """Deadlines and saving, beside the cycles. After a drain it saves everything, and returns."""
        budget_saved_at_s, saving = time.monotonic(), None
        while self._is_serving():
            await asyncio.sleep(_TICK_S)
            now_s, timeout_s = time.monotonic(), self._config.stall_timeout_s
            for seq in [*self._pool.running, *self._pool.waiting]:
                if seq.stalled_at_s is not None and now_s - seq.stalled_at_s > timeout_s:
                    seq.fail(f"the client read nothing for {timeout_s:g} s")
            if now_s >= self._drain_by_s:
                self._fail_all("the server is shutting down")
            if not self._pool.running and now_s - budget_saved_at_s > _BUDGET_SAVE_INTERVAL_S:
                budget_saved_at_s = now_s
                await self._save_budget()
            if self._disk and (saving is None or saving.done()):
                saving = asyncio.create_task(self._disk.save(self._config.disk_idle_s))
        if self._disk:
            await (saving or asyncio.sleep(0))
            await self._disk.save(0)

    async def _save_budget(self) -> None:
        if self._config.budget_file and self._is_budget_stale:
            self._is_budget_stale = False
            await to_thread.run_sync(budget_file.write, self._config.budget_file, budget_file.encode(self._budget))

    def _fail_all(self, message: str) -> None:
        for seq in [*self._pool.running, *self._pool.waiting]:
            seq.fail(message)

    def _on_change(self, seq: Seq) -> None:
        """It ended, or its client caught up."""
        self._wake.set()
        if seq.outcome:
            self._pool.withdraw(seq)
            self._observer.request_ended(seq.request.id, seq.outcome, seq.stats)
