"""The best-first builder. Parents precede children, and the first n rows are the best n-row tree for every n.

The device waits for this. So a tree grows only as its rows are asked for, and a child is scored only once its better
siblings have left the frontier.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from kapitsad.kernels.plan import NO_PARENT, Ints
from kapitsad.kernels.sampling.noise import gumbel, position_keys
from kapitsad.scheduler.budget.calibration import MAX_DEPTH, Calibration
from kapitsad.scheduler.report import Acceptance, CurveKey
from kapitsad.scheduler.speculation.sources import Drafted, Path, Source

MIN_PATH_PROB = 0.005
"""A less likely node would not repay even the host's time."""

Child = tuple[float, int, CurveKey, float]
"""Its chance given its parent, its token, its curve and its q."""
_curve_key = cache(CurveKey)
_ANCHOR_KEY = CurveKey("anchor", "greedy", 0)


class Node(NamedTuple):
    token: int
    parent: int
    path_prob: float
    key: CurveKey
    q: float


def anchor_node(token: int) -> Node:
    return Node(token, NO_PARENT, 1.0, _ANCHOR_KEY, 1.0)


@dataclass(slots=True)
class Rules:
    """How one sequence's tree is built in one cycle."""

    calibration: Calibration
    acceptance: Acceptance
    max_rows: int
    max_depth: int
    branching: bool = True
    temperature: float = 0.0
    noise: tuple[int, int] | None = None
    """The sampler's seed and the position after the anchor, if candidates are to be ranked under its noise."""
    excluded: frozenset[int] = frozenset()
    """Stop tokens: the pick after a row gives one for nothing, and nothing follows it."""
    allows: Callable[[Path], bool] | None = None
    min_path_prob: float = MIN_PATH_PROB


class Tree:
    def __init__(self, rules: Rules, anchor: int, sources: Sequence[Source]) -> None:
        self.rules, self.sources = rules, sources
        self.nodes = [anchor_node(anchor)]
        """Those built so far."""
        self._paths: list[Path] = [()]
        self._unoffered: list[Iterator[Child]] = []  # by row
        self._frontier: list[tuple[float, int, int, CurveKey, float]] = []
        self._noise = _Noise(*rules.noise, sources) if rules.noise else None

    def path_probs(self) -> Iterator[float]:
        """Of the rows after the anchor, best first. Each is built when it is first asked for."""
        row = 1
        while row < len(self.nodes) or self._grow():
            yield self.nodes[row].path_prob
            row += 1

    def best_left_out(self, parent: int, rows: int) -> Node | None:
        """The likeliest child of `parent` that was scored, but is not among the first `rows` nodes."""
        for node in islice(self.nodes, rows, None):
            if node.parent == parent:
                return node
        for negated_prob, own_parent, token, key, q in self._frontier:
            if own_parent == parent:
                return Node(token, parent, -negated_prob, key, q)
        return None

    def _grow(self) -> bool:
        rules, paths, frontier = self.rules, self._paths, self._frontier
        if len(paths) >= rules.max_rows:
            return False
        if len(self._unoffered) < len(paths):
            self._unoffered.append(self._children(paths[-1]) if len(paths[-1]) < rules.max_depth else iter(()))
            self._offer_next_child(len(paths) - 1)
        while frontier:
            negated_prob, parent, token, key, q = heapq.heappop(frontier)
            path = (*paths[parent], token)
            is_allowed = rules.allows is None or rules.allows(path)
            if rules.branching or not is_allowed:
                self._offer_next_child(parent)
            if is_allowed:
                self.nodes.append(Node(token, parent, -negated_prob, key, q))
                paths.append(path)
                return True
        return False

    def _offer_next_child(self, row: int) -> None:
        if child := next(self._unoffered[row], None):
            p, token, key, q = child
            if (path_prob := self.nodes[row].path_prob * p) >= self.rules.min_path_prob:
                heapq.heappush(self._frontier, (-path_prob, row, token, key, q))

    def _children(self, path: Path) -> Iterator[Child]:
        """Best first."""
        rules, depth = self.rules, min(len(path) + 1, MAX_DEPTH)
        if rules.acceptance == "ratio":
            return self._stand_in(path, depth)
        curves = [
            self._scored(_curve_key(name, rules.acceptance, depth), children)
            for name, children in self._merged(path).items()
            if children
        ]
        return _within_certainty(curves[0] if len(curves) == 1 else heapq.merge(*curves, reverse=True))

    def _stand_in(self, path: Path, depth: int) -> Iterator[Child]:
        """The likeliest child stands for the draw, and its curve gives the chance that the draw is accepted."""
        rules, (source,) = self.rules, self.sources
        children = source.children(path)
        allowed = without(children, rules.excluded)
        if allowed:
            token = max(allowed, key=allowed.__getitem__)
            q = children[token]
            if source.is_distribution:
                weights = tempered_weights(children, rules.temperature)
                q = min(sum(children.values()), 1.0) * weights[list(children).index(token)] / sum(weights)
            key = _curve_key(source.name, "ratio", depth)
            yield rules.calibration.probability(key, q), token, key, q

    def _merged(self, path: Path) -> dict[str, Mapping[int, float]]:
        """Equal siblings merge into one, under a name of its own: sources that agree are worth more than either."""
        by_name: dict[str, Mapping[int, float]] = {}
        for source in self.sources:
            if not (own := source.children(path)):
                continue
            if source.is_distribution and self.rules.temperature:
                own = self._as_sampled(own, len(path))
            for names, earlier in list(by_name.items()):
                if shared := earlier.keys() & own.keys():
                    by_name[f"{names}+{source.name}"] = {t: 1 - (1 - own[t]) * (1 - earlier[t]) for t in shared}
                    by_name[names], own = without(earlier, shared), without(own, shared)
            by_name[source.name] = own
        return by_name

    def _scored(self, key: CurveKey, children: Mapping[int, float]) -> Iterator[Child]:
        """Best first: a curve is monotonic."""
        calibration, excluded = self.rules.calibration, self.rules.excluded
        for token in sorted(children, key=children.__getitem__, reverse=calibration.rises(key)):
            if token not in excluded:
                yield calibration.probability(key, children[token]), token, key, children[token]

    def _as_sampled(self, children: Mapping[int, float], depth: int) -> Mapping[int, float]:
        weights = tempered_weights(children, self.rules.temperature)
        if self._noise:
            factors = self._noise.factors(depth, children)
            weights = [weight * factors[token] for token, weight in zip(children, weights, strict=True)]
        scale = min(sum(children.values()), 1.0) / sum(weights)
        return {token: scale * weight for token, weight in zip(children, weights, strict=True)}


class _Noise:
    """The exponential of the sampler's noise, by depth and token.

    A NumPy call costs as much as several nodes, so a drafter's candidates at all the usual depths share the first.
    """

    def __init__(self, seed: int, position: int, sources: Sequence[Source]) -> None:
        self._seed, self._position = seed, position
        self._by_depth: dict[int, dict[int, float]] = {}
        for source in sources:
            if isinstance(source, Drafted) and len(candidates := source.candidates_by_depth(MAX_DEPTH)):
                self._compute(0, candidates)

    def factors(self, depth: int, children: Mapping[int, float]) -> Mapping[int, float]:
        if not children.keys() <= self._by_depth.setdefault(depth, {}).keys():
            self._compute(depth, np.array([list(children)], np.int32))
        return self._by_depth[depth]

    def _compute(self, first_depth: int, tokens: Ints) -> None:
        start = self._position + first_depth
        keys = position_keys(self._seed, range(start, start + len(tokens)))
        factors = np.exp(gumbel(np, keys, tokens.astype(np.uint32)))
        for depth, line in enumerate(zip(tokens.tolist(), factors.tolist(), strict=True), first_depth):
            self._by_depth.setdefault(depth, {}).update(zip(*line, strict=True))


def _within_certainty(scored: Iterable[Child]) -> Iterator[Child]:
    """At most one sibling can be accepted. Cutting the weakest, not scaling all, spares a sure child its rivals."""
    left = 1.0
    for p, token, key, q in scored:
        yield min(p, max(left, 0.0)), token, key, q
        left -= p


def tempered_weights(children: Mapping[int, float], temperature: float) -> list[float]:
    """In proportion to softmax(log q / T) over these children. The largest is 1."""
    best, power = max(children.values()), 1 / max(temperature, 1e-30)
    return [(q / best) ** power for q in children.values()] if best else [1.0] * len(children)


def without(children: Mapping[int, float], tokens: set[int] | frozenset[int]) -> Mapping[int, float]:
    if children.keys().isdisjoint(tokens):
        return children
    return {token: q for token, q in children.items() if token not in tokens}
