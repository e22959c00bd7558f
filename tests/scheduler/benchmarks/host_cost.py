"""What the scheduler costs the host in a cycle, with a device that takes no time. It needs neither MLX nor a model.

python -m tests.scheduler.benchmarks.host_cost
"""

import asyncio
import gc
import logging
import statistics
import time

import numpy as np
import structlog

from kapitsad.kernels import plan as p
from kapitsad.scheduler.config import EngineConfig
from kapitsad.scheduler.device import Device
from kapitsad.scheduler.engine import Engine
from kapitsad.scheduler.request import Request
from kapitsad.telemetry.metrics import Metrics
from kapitsad.telemetry.monitor import Monitor

VOCAB_SIZE, SLOTS, CANDIDATES, CYCLES = 50_000, 16, 16, 300
RNG = np.random.default_rng(0)


def words(*shape):
    """Tokens as unevenly frequent as a language's, so that lookup finds many short matches."""
    return (RNG.zipf(1.2, shape) % VOCAB_SIZE).astype(np.int32)


def block_lattice():
    """As DFlash 2 gives it: a node for each slot and each candidate of the slot before."""
    tokens = np.stack([RNG.choice(2000, CANDIDATES, replace=False) for _ in range(SLOTS)]).astype(np.int32)
    q = RNG.dirichlet(6 * 0.3 ** np.arange(CANDIDATES) + 0.05, SLOTS * CANDIDATES)
    links = 1 + np.arange(SLOTS)[:, None] * CANDIDATES + np.arange(CANDIDATES)
    links[-1] = p.LEAF
    by_node = [np.repeat(tokens, CANDIDATES, 0), np.log(q + 1e-12, dtype=np.float32), np.repeat(links, CANDIDATES, 0)]
    return p.Lattice(*(array[CANDIDATES - 1 :] for array in by_node))


class InstantRunner:
    """Accepts about three rows a member, and notes the thread's own time between a pass's picks and the next launch."""

    info = p.RunnerInfo(VOCAB_SIZE, 1 << 20, p.Capabilities(), p.Footprint(), "dflash2")

    def __init__(self, members):
        self._members, self._lattices, self._words = members, [block_lattice() for _ in range(64)], words(4096, 32)
        self._calls, self._picked_s, self._launched_s = 0, 0.0, 0.0
        self.waited_ms, self.beside_ms = [], []

    def draft(self, plan):
        return p.DraftResult([self._lattices[(self._calls + r.seq_id) % 64] for r in plan.requests], 1.0)

    def launch(self, plan, after=None):
        self._launched_s = time.thread_time()
        if len(plan.segments) == self._members and not plan.segments[0].is_prefill:
            self.waited_ms.append((self._launched_s - self._picked_s) * 1e3)
        return plan

    def collect(self, plan, masks=None):
        if len(plan.segments) == self._members and not plan.segments[0].is_prefill:
            self.beside_ms.append((time.thread_time() - self._launched_s) * 1e3)
        picks = [segment.picker and self._picks(segment) for segment in plan.segments]
        time.sleep(0.002)  # the event loop's turn
        self._picked_s = time.thread_time()
        return p.Result(picks, 3.0)

    def _picks(self, segment):
        self._calls += 1
        rows = 1 if segment.is_prefill else len(segment.tokens)
        tokens = self._words[self._calls % 4096, :rows].copy()
        for row in range(1, min(rows, 3)):
            tokens[segment.parents[row]] = segment.tokens[row]
        return p.Picks(tokens, (np.arange(rows - 1) < 2).astype(np.float32))


async def measure(members, context_tokens, temperature, **config):
    runner = InstantRunner(members)
    device = await Device.start(lambda: runner)
    engine = Engine(device, EngineConfig(prefix_cache=False, **config), Monitor(Metrics(), None))
    serving = asyncio.create_task(engine.run())

    async def client():
        reply = engine.submit(Request("", words(context_tokens), 10**5, p.Sampling(temperature)))
        async for _ in reply:
            if len(runner.beside_ms) >= CYCLES:
                reply.close()

    await asyncio.gather(*(client() for _ in range(members)))
    engine.drain(0)
    await serving
    device.close()
    return statistics.median(runner.waited_ms), statistics.mean(runner.beside_ms)


async def main():
    gc.freeze()
    print("Milliseconds from picks to the next launch, + while the pass runs; at 2,000 tokens, then at 100,000")
    for name, members, temperature, config in [
        ("plain", 1, 0.6, {"speculation": "off"}),
        ("plain", 16, 0.6, {"speculation": "off"}),
        ("greedy tree of 8", 1, 0, {"forced_rows": 8}),
        ("sampled tree of 8", 1, 0.6, {"forced_rows": 8}),
        ("sampled tree of 32", 1, 0.6, {"forced_rows": 32}),
        ("greedy chains of 8", 16, 0, {"forced_rows": 8}),
        ("ratio chains of 8", 16, 0.6, {"forced_rows": 8}),
    ]:
        figures = [await measure(members, tokens, temperature, **config) for tokens in (2000, 100_000)]
        print(f"{name:20} ×{members:<3}", *(f"{waited:6.2f} +{beside:5.2f}" for waited, beside in figures), flush=True)


if __name__ == "__main__":
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    asyncio.run(main())
