import itertools
import math

import numpy as np
import pytest

from kapitsad.kernels.plan import paths_of
from kapitsad.kernels.sampling.noise import host_gumbel
from kapitsad.scheduler.budget.calibration import Calibration
from kapitsad.scheduler.report import CurveKey
from kapitsad.scheduler.speculation.builder import Rules, Tree
from kapitsad.scheduler.speculation.noise import Noise
from kapitsad.scheduler.speculation.sources import Drafted, Echo, Forced, Lookup
from tests.fakes import BigramDrafter


def build(sources, rows=32, depth=31, calibration=None, **options):
    tree = Tree(Rules(calibration or Calibration(), "greedy", rows, depth, **options), 0, sources)
    nodes = tree.nodes[: 1 + len(list(tree.path_probs()))]
    return nodes, [tuple(nodes[row].token for row in path[1:]) for path in paths_of([n.parent for n in nodes])]


def aimed(source, history):
    source.aim(np.array(history, np.int32))
    return source


def lookup(*history):
    return aimed(Lookup(num_prompt_tokens=0), history)


@pytest.mark.parametrize("seed", range(5))
def test_the_first_n_rows_are_the_n_likeliest_paths(seed):
    table = np.random.default_rng(seed).dirichlet(np.ones(4), size=4)
    nodes, paths = build([Drafted(BigramDrafter(table).lattice(0))], depth=4)
    every_path = [path for depth in range(5) for path in itertools.product(range(4), repeat=depth)]
    probs = {path: math.prod(table[pair] for pair in itertools.pairwise((0, *path))) for path in every_path}
    assert [probs[path] for path in paths] == pytest.approx(sorted(probs.values(), reverse=True)[:32], rel=1e-4)
    assert [node.path_prob for node in nodes] == pytest.approx([probs[path] for path in paths], rel=1e-3)


@pytest.mark.parametrize("slope", [1.3, -0.5])
def test_siblings_from_several_sources_come_in_the_order_of_their_calibrated_chances(slope):
    calibration, q = Calibration(), [0.05, 0.4, 0.25, 0.3]
    calibration.curves[CurveKey("drafter", "greedy", 1)] = -2.5, slope
    calibration.curves[CurveKey("grammar", "greedy", 1)] = -5.9, 1.0
    sources = [Drafted(BigramDrafter([q] * 4).lattice(0)), Forced([9])]
    nodes, _ = build(sources, depth=1, calibration=calibration)
    odds = {token: math.exp(-2.5) * (own / (1 - own)) ** slope for token, own in enumerate(q)}
    odds[9] = math.exp(-5.9) * 19
    assert [node.token for node in nodes[1:]] == [
        t for t in sorted(odds, key=odds.get, reverse=True) if odds[t] > 0.005
    ]


def test_a_chain_follows_each_best_child():
    table = [[0.1, 0.5, 0.4], [0.3, 0.3, 0.4], [0.9, 0.05, 0.05]]
    _, paths = build([Drafted(BigramDrafter(table).lattice(0))], rows=4, branching=False)
    assert paths == [(), (1,), (1, 2), (1, 2, 0)]


def test_lookup_prefers_the_longest_match_and_branches_to_the_others():
    _, paths = build([lookup(1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 61, 1, 2, 3, 4)])
    assert paths[1:3] == [(50,), (50, 51)]
    assert (60,) in paths


def test_lookup_finds_a_long_match_among_many_short_ones():
    history = [1, 2, 3, 4, 5, 77, *itertools.chain.from_iterable((n, 5) for n in range(100, 400)), 1, 2, 3, 4, 5]
    assert list(lookup(*history).children(())) == [77]


def test_a_match_in_the_prompt_outweighs_an_equal_one_in_the_reply():
    children = aimed(Lookup(num_prompt_tokens=4), [1, 2, 50, 9, 1, 2, 60, 8, 1, 2]).children(())
    assert children[50] > children[60]


def test_weak_siblings_take_nothing_from_a_sure_one():
    echo = Echo()
    echo.remember(1, 2, [30, 31], [-0.7, -0.7])
    history = np.array([*range(3, 23), 1, 2, 50] * 2, np.int32)[:-1]
    nodes, _ = build([lookup(*history), aimed(echo, history)], depth=1)
    assert nodes[1].path_prob > 0.98
    assert sum(node.path_prob for node in nodes[1:]) <= 1 + 1e-9


def test_a_repeating_pattern_is_continued_past_the_end_of_the_history():
    assert build([lookup(*[1, 2, 3] * 10)])[1][-1] == (1, 2, 3) * 10 + (1,)


@pytest.mark.parametrize("history", [[7], [1, 2, 3]])
def test_lookup_offers_nothing_without_a_match(history):
    assert build([lookup(*history)])[1] == [()]


def test_equal_siblings_share_a_row_and_lookup_runs_on_past_the_drafter():
    table = np.full((4, 4), 0.01) + 0.96 * np.roll(np.eye(4), 1, axis=1)
    history = [0, 1, 2, 3, 40, 41, 42, *range(50, 60)] * 2 + [0]
    nodes, paths = build([Drafted(BigramDrafter(table).lattice(0)), lookup(*history)])
    assert len(set(paths)) == len(paths)
    assert nodes[paths.index((1, 2, 3))].key.source == "drafter+lookup"
    assert nodes[paths.index((1, 2, 3, 40, 41))].key.source == "lookup"


def test_stop_tokens_and_what_a_grammar_forbids_are_not_drafted():
    source = Drafted(BigramDrafter(np.full((4, 4), 0.25)).lattice(0))
    _, paths = build([source], depth=2, excluded=frozenset([0]), allows=lambda path: path[-1] != 1)
    assert set(paths) == {(), (2,), (3,), (2, 2), (2, 3), (3, 2), (3, 3)}


def test_forced_tokens_become_a_chain():
    assert build([Forced([5, 6, 7])])[1] == [(), (5,), (5, 6), (5, 6, 7)]


def test_echo_prefers_what_followed_the_same_two_tokens():
    echo = Echo()
    echo.remember(1, 2, [30], [-0.1])
    echo.remember(9, 2, [40], [-0.1])
    assert list(aimed(echo, [1, 2]).children(())) == [30]
    assert list(aimed(echo, [5, 2]).children(())) == [40]


def test_under_the_samplers_noise_a_perfect_drafter_guesses_every_sample():
    table = np.random.default_rng(0).dirichlet(np.ones(8), size=8)
    for seed in range(20):
        sampled = [0]
        for position in range(100, 103):
            sampled.append(int(np.argmax(np.log(table[sampled[-1]]) / 0.7 + host_gumbel(seed, position, range(8)))))
        source = Drafted(BigramDrafter(table).lattice(0), temperature=0.7)
        _, paths = build([source], rows=4, branching=False, noise=Noise(seed, 100))
        assert paths[-1] == tuple(sampled[1:])


def test_the_builders_noise_is_the_samplers():
    tokens, noise = [0, 1, 77, 151_000, 2**20], Noise(seed=-5, position=1000)
    for depth in (0, 20, 3):
        weights = np.exp(host_gumbel(-5, 1000 + depth, tokens))
        applied = noise.applied(dict.fromkeys(tokens, 0.1), depth)
        assert list(applied.values()) == pytest.approx(0.5 * weights / weights.sum(), rel=1e-4)


@pytest.mark.parametrize("log_q", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("places", [[0], [2], [0, 1, 2]])
def test_a_broken_drafters_scores_give_no_broken_node(log_q, places):
    lattice = BigramDrafter(np.full((3, 3), 0.3)).lattice(0)
    lattice.log_q[:, places] = log_q
    nodes, _ = build([Drafted(lattice, temperature=0.5)], depth=2, noise=Noise(0, 0))
    assert all(0 < node.path_prob <= 1 for node in nodes)
