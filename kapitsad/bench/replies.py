"""`kapitsad bench`: the same prompts through each speculation mode and each peer, over HTTP, interleaved.

The modes share one copy of the weights. Each has its own engine, a budget that starts empty and no prefix cache, so
that nothing is remembered between repeats and nothing stored is touched.
"""

import argparse
import asyncio
import dataclasses
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import Any, NoReturn

from anyio import to_thread

from kapitsad.bench import report
from kapitsad.bench.client import Sample, Server
from kapitsad.bench.crowd import Crowd
from kapitsad.bench.prompts import NUM_PROMPTS, PROMPTS
from kapitsad.bench.report import Round
from kapitsad.bench.servers import served, started_device
from kapitsad.config import values
from kapitsad.config.settings import Settings, add_flags, load_settings
from kapitsad.kernels.plan import PlanRunner
from kapitsad.models.machine import claim_process
from kapitsad.scheduler.config import Speculation
from kapitsad.scheduler.report import CycleReport, Observer
from kapitsad.telemetry import logs
from kapitsad.telemetry.table import print_table

MODES: tuple[Speculation, ...] = ("off", "chain", "tree")
_CHECKED_ALTERNATIVES = 20
_WARM_UP_TOKENS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ["model", "drafter", "quantize_drafter", "dtype", "kernels", "threads", "kv_bits"])
    add_flags(parser, ["batch", "rows"])
    parser.add_argument("--peer", action="append", default=[], metavar="URL", help="an OpenAI-compatible server")
    parser.add_argument("--peer-model", metavar="NAME", help="the model to ask peers for (default: none is named)")
    about = "default: all; tree is what `serve` does by default"
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help=about)
    counts, about = range(1, NUM_PROMPTS + 1), f"requests at once, up to {NUM_PROMPTS} (default: 1 4)"
    parser.add_argument("--clients", type=int, nargs="+", choices=counts, default=[1, 4], metavar="N", help=about)
    about = f"of each kind, for one client, up to {NUM_PROMPTS} (default: 4)"
    parser.add_argument("--prompts", type=int, choices=counts, default=4, metavar="N", help=about)
    parser.add_argument("--max-tokens", type=values.integer(2), default=128, metavar="N", help="default: 128")
    parser.add_argument("--repeats", type=values.integer(1), default=2, metavar="N", help="default: 2")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="above 0, samples with a seed")


def run(args: argparse.Namespace) -> NoReturn:
    modes = [mode for mode in MODES if mode in args.modes]
    settings = dataclasses.replace(load_settings(args), speculation=modes[-1], prefix_cache=False, log_level="warning")
    settings = dataclasses.replace(settings, max_batch=NUM_PROMPTS, max_queue=NUM_PROMPTS)  # no client waits its turn
    logs.configure(dataclasses.replace(settings, log_file=None))
    claim_process(settings.wire)
    with closing(Crowd()) as crowd:
        asyncio.run(_bench(settings, modes, crowd, args))
    sys.stdout.flush()
    os._exit(0)  # MLX's destructors must not run on a thread other than its own


async def _bench(settings: Settings, modes: Sequence[Speculation], crowd: Crowd, args: argparse.Namespace) -> None:
    options = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    options |= {"seed": 1} if args.temperature else {}
    peers = [Server(f"peer {number}", url, args.peer_model) for number, url in enumerate(args.peer, start=1)]
    await _warm_up(crowd, peers, args.clients, options)
    batches = {mode: _LargestBatch() for mode in modes}
    async with _serving_modes(settings, batches) as (ours, about):
        differences = await _compare_logits(crowd, ours, options)
        await _warm_up(crowd, ours, args.clients, options)
        rounds = await _time_rounds(crowd, [*ours, *peers], options, args)

    print("Measured: " + ", ".join(f"{key} {value}" for key, value in about.items() if key != "speculation"))
    print("".join(f"{peer.name}: {peer.url}\n" for peer in peers))
    print_table(report.table(rounds, (peers or ours)[0].name))
    print()
    for mode in modes:
        ratio = report.expectation_ratio(sample for one in rounds if one.server == mode for sample in one.samples)
        line = f"{mode}: expected / written tokens {ratio:.3f}; at most {batches[mode].members} decoded together"
        if mode in differences:
            largest, margins = differences[mode]
            line += f"; largest logit difference from {modes[0]} {largest:.1e}"
            if margins:
                line += "; replies parted at tokens whose log-probabilities differ by "
                line += ", ".join(f"{margin:.1e}" for margin in margins)
        print(line)


async def _time_rounds(
    crowd: Crowd, servers: Sequence[Server], options: Mapping[str, Any], args: argparse.Namespace
) -> list[Round]:
    rounds = []
    for repeat in range(args.repeats):
        for clients in sorted(set(args.clients)):
            for kind, prompts in PROMPTS.items():
                print(f"repeat {repeat + 1}: {kind}, {clients} at once", file=sys.stderr)
                batches = [prompts[:clients]] if clients > 1 else [[prompt] for prompt in prompts[: args.prompts]]
                samples: dict[Server, list[Sample]] = {server: [] for server in servers}
                for turn, batch in enumerate(batches, start=repeat):
                    for server in servers[:: -1 if turn % 2 else 1]:  # so that drift favours nobody
                        samples[server] += await _ask_all(crowd, server, batch, options)
                rounds += [Round(server.name, kind, clients, samples[server]) for server in servers]
    return rounds


async def _ask_all(crowd: Crowd, server: Server, prompts: Sequence[str], options: Mapping[str, Any]) -> list[Sample]:
    return await to_thread.run_sync(crowd.ask, server, prompts, options, abandon_on_cancel=True)


async def _warm_up(crowd: Crowd, servers: Sequence[Server], counts: Sequence[int], options: Mapping[str, Any]) -> None:
    """A batch of a new size may compile kernels, which the first server to meet it would otherwise be charged for."""
    for server in servers:
        for clients in sorted(set(counts)):
            await _ask_all(crowd, server, PROMPTS["prose"][:clients], {**options, "max_tokens": _WARM_UP_TOKENS})


async def _compare_logits(
    crowd: Crowd, ours: Sequence[Server], options: Mapping[str, Any]
) -> dict[str, tuple[float, list[float]]]:
    """Each later mode against the first. Untimed, since log-probabilities cost time."""
    options = {**options, "logprobs": True, "top_logprobs": _CHECKED_ALTERNATIVES}
    gaps: dict[str, list[tuple[float, float | None]]] = {server.name: [] for server in ours[1:]}
    for prompts in reversed(PROMPTS.values()):
        plain, *others = [(await _ask_all(crowd, server, prompts[:1], options))[0] for server in ours]
        for name, other in zip(gaps, others, strict=True):
            gaps[name].append(report.logit_difference(plain, other))
    return {name: (max(g for g, _ in found), [m for _, m in found if m is not None]) for name, found in gaps.items()}


class _LargestBatch(Observer):
    """Shows whether the clients really were served at once, which too little memory could prevent."""

    members = 0

    def cycle(self, report: CycleReport) -> None:
        self.members = max(self.members, len(report.member_rows))


@asynccontextmanager
async def _serving_modes(
    settings: Settings, observers: Mapping[Speculation, Observer]
) -> AsyncIterator[tuple[list[Server], Mapping[str, str]]]:
    from kapitsad.models import loading

    loads: list[loading.Loaded] = []

    def load() -> PlanRunner:
        loads.append(loading.load(settings))
        return loads[0].runner

    async with started_device(load) as device, AsyncExitStack() as stack:
        loaded, servers = loads[0], []
        for mode, observer in observers.items():
            config = dataclasses.replace(loaded.config, speculation=mode, budget_file=None)
            servers.append(await stack.enter_async_context(served(mode, device, loaded.model, config, observer)))
        yield servers, loaded.about
