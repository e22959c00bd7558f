"""`kapitsad bench`: the same prompts through each speculation mode and each peer, over HTTP, interleaved.

The modes share one copy of the weights. Each has its own engine, a budget that starts empty and no prefix cache, so
that nothing is remembered between repeats and nothing stored is touched.
"""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NoReturn

from kapitsad.bench import report
from kapitsad.bench.client import Sample, Server
from kapitsad.bench.crowd import ask_together
from kapitsad.bench.prompts import NUM_PROMPTS, PROMPTS
from kapitsad.bench.report import Round
from kapitsad.bench.servers import loaded_on_thread, run_and_exit, served
from kapitsad.config import values
from kapitsad.config.settings import Settings, add_flags
from kapitsad.models.machine import start_mlx
from kapitsad.models.roster import default_settings
from kapitsad.scheduler.config import Speculation
from kapitsad.scheduler.device import Device
from kapitsad.scheduler.report import CycleReport, Observer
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
    run_and_exit(args, _bench, log_level="warning")


async def _bench(settings: Settings, args: argparse.Namespace) -> None:
    modes = [mode for mode in MODES if mode in args.modes]
    options = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    options |= {"seed": 1} if args.temperature else {}
    peers = [Server(f"peer {number}", url, args.peer_model) for number, url in enumerate(args.peer, start=1)]
    await _warm_up(peers, ["prose"], args.clients, options)
    batches = {mode: _LargestBatch() for mode in modes}
    async with _serving_modes(settings, batches) as (ours, about):
        differences = await _compare_logits(ours, options)
        await _warm_up(ours[:1], PROMPTS, args.clients, options)  # the modes share their kernels
        await _warm_up(ours[1:], ["prose"], args.clients, options)
        rounds = await _time_rounds([*ours, *peers], options, args)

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


async def _time_rounds(servers: Sequence[Server], options: Mapping[str, Any], args: argparse.Namespace) -> list[Round]:
    rounds = []
    for repeat in range(args.repeats):
        for clients in sorted(set(args.clients)):
            for kind, prompts in PROMPTS.items():
                print(f"repeat {repeat + 1}: {kind}, {clients} at once", file=sys.stderr)
                batches = [prompts[:clients]] if clients > 1 else [[prompt] for prompt in prompts[: args.prompts]]
                samples: dict[Server, list[Sample]] = {server: [] for server in servers}
                for turn, batch in enumerate(batches, start=repeat):
                    for server in servers[:: -1 if turn % 2 else 1]:  # so that drift favours nobody
                        samples[server] += await ask_together(server, batch, options)
                rounds += [Round(server.name, kind, clients, samples[server]) for server in servers]
    return rounds


async def _warm_up(
    servers: Sequence[Server], kinds: Iterable[str], counts: Sequence[int], options: Mapping[str, Any]
) -> None:
    """New sizes of batch or of prompt may compile kernels, which the first server to meet them would be charged for."""
    for server, kind, clients in itertools.product(servers, kinds, sorted(set(counts))):
        await ask_together(server, PROMPTS[kind][:clients], {**options, "max_tokens": _WARM_UP_TOKENS})


async def _compare_logits(ours: Sequence[Server], options: Mapping[str, Any]) -> dict[str, tuple[float, list[float]]]:
    """For each mode after the first: its largest difference from that one, and the margins where replies parted.

    These replies are not timed, since log-probabilities cost time.
    """
    options = {**options, "logprobs": True, "top_logprobs": _CHECKED_ALTERNATIVES}
    gaps: dict[str, list[tuple[float, float | None]]] = {server.name: [] for server in ours[1:]}
    for prompts in reversed(PROMPTS.values()):
        plain, *others = [(await ask_together(server, prompts[:1], options))[0] for server in ours]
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
    """A server for each mode, and what the model says of itself. The last mode decides whether a drafter loads."""
    from kapitsad.models import loading

    def load() -> loading.Loaded:
        own = default_settings(settings, start_mlx().kind != "cpu")
        own = dataclasses.replace(own, max_batch=NUM_PROMPTS, max_queue=NUM_PROMPTS)  # no client waits its turn
        return loading.load(dataclasses.replace(own, speculation=list(observers)[-1], prefix_cache=False))

    async with loaded_on_thread(load) as (thread, loaded), AsyncExitStack() as stack:
        device, servers = Device(thread, loaded.runner), []
        for mode, observer in observers.items():
            config = dataclasses.replace(loaded.config, speculation=mode, budget_file=None)
            servers.append(await stack.enter_async_context(served(mode, device, loaded.model, config, observer)))
        yield servers, loaded.about
