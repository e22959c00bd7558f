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
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from anyio import to_thread

from kapitsad.bench import report
from kapitsad.bench.client import Sample, Server, ask
from kapitsad.bench.prompts import PROMPTS
from kapitsad.bench.report import Round
from kapitsad.config import values
from kapitsad.config.settings import Settings, add_flags, load_settings
from kapitsad.errors import Refused
from kapitsad.scheduler.config import Speculation
from kapitsad.telemetry import logs
from kapitsad.telemetry.table import print_table

MODES: tuple[Speculation, ...] = ("off", "chain", "tree")
_CHECKED_ALTERNATIVES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ["model", "drafter", "quantize_drafter", "dtype", "kernels", "kv_bits", "batch", "rows"])
    parser.add_argument("--peer", action="append", default=[], metavar="URL", help="an OpenAI-compatible server")
    parser.add_argument("--peer-model", metavar="NAME", help="the model to ask peers for (default: none is named)")
    parser.add_argument("--clients", type=int, nargs="+", choices=range(1, 5), default=[1, 4], help="default: 1 4")
    parser.add_argument("--prompts", type=int, choices=range(1, 5), default=4, help="of each kind, for one client")
    parser.add_argument("--max-tokens", type=values.integer(2), default=128, metavar="N", help="default: 128")
    parser.add_argument("--repeats", type=values.integer(1), default=2, metavar="N", help="default: 2")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="above 0, samples with a seed")


def run(args: argparse.Namespace) -> NoReturn:
    settings = dataclasses.replace(load_settings(args), speculation="tree", prefix_cache=False, log_level="warning")
    logs.configure(dataclasses.replace(settings, log_file=None))
    asyncio.run(_bench(settings, args))
    sys.stdout.flush()
    os._exit(0)  # MLX's destructors must not run on a thread other than its own


async def _bench(settings: Settings, args: argparse.Namespace) -> None:
    options = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    options |= {"seed": 1} if args.temperature else {}
    peers = [Server(f"peer {number}", url, args.peer_model) for number, url in enumerate(args.peer, start=1)]
    for peer in peers:
        await _ask_all(peer, PROMPTS["prose"][:1], options | {"max_tokens": 8})
    async with _serving_modes(settings) as (ours, about):
        differences = await _compare_logits(ours, options)
        servers, rounds = [*ours, *peers], list[Round]()
        for repeat in range(args.repeats):
            for clients in sorted(set(args.clients)):
                for kind, prompts in PROMPTS.items():
                    print(f"repeat {repeat + 1}: {kind}, {clients} at once", file=sys.stderr)
                    batches = [prompts[:clients]] if clients > 1 else [[prompt] for prompt in prompts[: args.prompts]]
                    samples: dict[Server, list[Sample]] = {server: [] for server in servers}
                    for turn, batch in enumerate(batches, start=repeat):
                        for server in servers[:: -1 if turn % 2 else 1]:  # so that drift favours nobody
                            samples[server] += await _ask_all(server, batch, options)
                    rounds += [Round(server.name, kind, clients, samples[server]) for server in servers]

    print("Measured: " + ", ".join(f"{key} {value}" for key, value in about.items() if key != "speculation"))
    print("".join(f"{peer.name}: {peer.url}\n" for peer in peers))
    print_table(report.table(rounds, peers[0].name if peers else "off"))
    print()
    for mode, (largest, margins) in differences.items():
        ratio = report.expectation_ratio(sample for one in rounds if one.server == mode for sample in one.samples)
        parted = (
            f"; replies parted at tokens whose log-probabilities differ by {', '.join(f'{m:.1e}' for m in margins)}"
            if margins
            else ""
        )
        print(f"{mode}: expected / written tokens {ratio:.3f}; largest logit difference from off {largest:.1e}{parted}")


async def _ask_all(server: Server, prompts: Sequence[str], options: Mapping[str, Any]) -> list[Sample]:
    return await asyncio.gather(*(to_thread.run_sync(ask, server, prompt, options) for prompt in prompts))


async def _compare_logits(ours: Sequence[Server], options: Mapping[str, Any]) -> dict[str, tuple[float, list[float]]]:
    """Untimed, since log-probabilities cost time. It is also the warm-up."""
    options = {**options, "logprobs": True, "top_logprobs": _CHECKED_ALTERNATIVES}
    gaps: dict[str, list[tuple[float, float | None]]] = {server.name: [] for server in ours[1:]}
    for prompts in reversed(PROMPTS.values()):
        plain, *others = [(await _ask_all(server, prompts[:1], options))[0] for server in ours]
        for name, other in zip(gaps, others, strict=True):
            gaps[name].append(report.logit_difference(plain, other))
    return {name: (max(g for g, _ in found), [m for _, m in found if m is not None]) for name, found in gaps.items()}


@asynccontextmanager
async def _serving_modes(settings: Settings) -> AsyncIterator[tuple[list[Server], Mapping[str, str]]]:
    from kapitsad.api.app import create_app
    from kapitsad.api.config import ApiConfig
    from kapitsad.api.http.server import http_server
    from kapitsad.models import loading
    from kapitsad.process import port
    from kapitsad.scheduler.device import Device
    from kapitsad.scheduler.engine import Engine
    from kapitsad.scheduler.report import Observer

    loads: list[loading.Loaded] = []

    def load() -> Any:
        loads.append(loading.load(settings))
        return loads[0].runner

    try:
        device = await Device.start(load)
    except Exception as error:
        raise Refused(str(error) or repr(error)) from error
    loaded, servers, running, tasks = loads[0], [], [], []
    for mode in MODES:
        engine = Engine(device, dataclasses.replace(loaded.config, speculation=mode, budget_file=None), Observer())
        http, listener = http_server(create_app(engine, loaded.model, ApiConfig())), port.listen("127.0.0.1", 0)
        servers.append(Server(mode, f"http://127.0.0.1:{listener.getsockname()[1]}"))
        running.append((engine, http))
        tasks += [asyncio.create_task(engine.run()), asyncio.create_task(http.serve([listener]))]
    try:
        yield servers, loaded.about
    finally:
        for engine, http in running:
            engine.drain(0)
            http.should_exit = True
        await asyncio.gather(*tasks)
        device.close()
