"""Speculation against `off`, through the whole engine, on modelled machines whose host takes time too."""

import itertools

import pytest

from kapitsad.scheduler.speculation.builder import Tree
from kapitsad.scheduler.speculation.sources import OwnSources
from tests.fakes import together
from tests.scheduler.reciting import prose, reciting

MACHINES = {
    # A small model on a GPU. A lone plain step takes 2.5 ms when it runs ahead, and 3.5 when it does not.
    "gpu": {"cost_ms": lambda rows: 3.5 + 0.01 * rows, "launch_ms": 2.5, "overlap_ms": 2.5, "top_ms": 0.3},
    "mac": {"cost_ms": lambda rows: 22 + 8 * min(rows, 9) ** 0.8 + rows / 2, "launch_ms": 2, "overlap_ms": 1.5},
}
HOST_MS = {
    (Tree, "_grow"): 0.02,
    (OwnSources, "copiers"): 0.05,
    (OwnSources, "is_promising"): 0.008,
}


@pytest.fixture
def run(monkeypatch):
    """Returns the modelled time of each round of replies. A reply is given as a prompt and what is written after it."""
    runners = []
    for (owner, name), cost_ms in HOST_MS.items():

        def charged(*arguments, method=getattr(owner, name), cost_ms=cost_ms):  # noqa: B008
            runners[-1].now_ms += cost_ms
            return method(*arguments)

        monkeypatch.setattr(owner, name, charged)

    async def run(machine, rounds, draft_ms=1.7, before_pass=None, **config):
        async with reciting(**config) as engine:
            runners.append(runner := engine.runner)
            vars(runner).update(MACHINES[machine], draft_ms=draft_ms)
            if before_pass:
                runner.before_verify = lambda plan: before_pass(runner, len(plan.segments))
            ends_ms = [0.0]
            for texts in rounds:
                assert await together(engine, itertools.starmap(runner.request, texts)) == [text[1] for text in texts]
                ends_ms.append(runner.now_ms)
        run.cycles = engine.log.cycles
        return [end - start for start, end in itertools.pairwise(ends_ms)]

    return run


def essays(clients, rounds=4):
    return [[(prose((r, c, 0), 40), prose((r, c, 1), 400)) for c in range(clients)] for r in range(rounds)]


@pytest.mark.parametrize("clients", [1, 4, 16])
@pytest.mark.parametrize("machine", MACHINES)
async def test_on_prose_it_keeps_97_percent_of_the_speed_of_off(run, machine, clients):
    rounds = essays(clients, rounds=2)
    off_ms = await run(machine, rounds, speculation="off")
    assert sum(off_ms) / sum(await run(machine, rounds)) > 0.97
    # A drafter that is sure of itself and wrong is believed until the calibration has been fitted, which is once.
    assert sum(off_ms[1:]) / sum((await run(machine, rounds, drafter_hits=0.1))[1:]) > 0.97


@pytest.mark.parametrize(("clients", "most_cycles"), [(1, 15), (4, 30), (16, 60)])
async def test_drafting_resumes_soon_after_a_copy_begins(run, clients, most_cycles):
    files = [prose(client, 300) for client in range(clients)]
    await run("gpu", [[(file, prose((r, n, 2), 400) + file) for n, file in enumerate(files)] for r in range(2)])
    to_go = itertools.accumulate(cycle.emitted_tokens for cycle in reversed(run.cycles))
    copying = [cycle for cycle, tokens in zip(reversed(run.cycles), to_go, strict=True) if tokens <= 300 * clients]
    assert sum(cycle.mode == "plain" for cycle in copying) < most_cycles


@pytest.mark.parametrize("clients", [1, 4])
@pytest.mark.parametrize("machine", MACHINES)
async def test_a_good_drafter_is_never_rested(run, machine, clients):
    await run(machine, essays(clients), drafter_hits=0.8)
    assert sum(cycle.timing.draft_ms > 0 for cycle in run.cycles) > 0.95 * len(run.cycles)


@pytest.mark.parametrize("clients", [4, 16])
async def test_a_stream_with_nothing_to_copy_is_not_slowed_by_others_that_copy(run, clients):
    """A round lasts as long as its slowest reply, which is the essay."""
    rounds = essays(1)
    for number, texts in enumerate(rounds):
        for client in range(1, clients):
            file = prose((number, client, 3), 400)
            texts.append((file, [token if at % 6 else 7 + at for at, token in enumerate(file)]))
    assert sum(await run("gpu", rounds, speculation="off")) / sum(await run("gpu", rounds)) > 0.97


async def test_a_few_who_copy_do_not_slow_a_batch_whose_steps_cost_the_same_without_them(run):
    """A GPU pads a batch to one of a few sizes, so a step takes longer for 16 than for one, but as long for 12."""

    def pad(runner, num_members):
        host_ms = 2.5 if num_members <= 8 else 5.0
        runner.launch_ms = runner.overlap_ms = host_ms
        runner.cost_ms = lambda rows: host_ms + 1 + 0.01 * rows

    rounds = essays(1, rounds=1) + essays(12, rounds=3)
    for number, texts in enumerate(rounds[1:]):
        texts += [(file, file) for file in (prose((number, client, 3), 400) for client in range(4))]
    off_ms = await run("gpu", rounds, before_pass=pad, speculation="off")
    assert sum(off_ms) / sum(await run("gpu", rounds, before_pass=pad)) > 0.97
