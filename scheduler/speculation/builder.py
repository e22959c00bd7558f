"""The best-first builder. Parents precede children, and the first n rows are the best n-row tree for every n."""

import functools
import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from kapitsad.kernels.plan import NO_PARENT
from kapitsad.kernels.sampling.noise import host_gumbel
from kapitsad.scheduler.budget.calibration import MAX_DEPTH, Calibration
from kapitsad.scheduler.report import Acceptance, CurveKey
from kapitsad.scheduler.speculation.sources import Path, Source

MIN_PATH_PROB = 0.005
"""A less likely node would not repay even the host's time."""
ANCHOR = "anchor"

Child = tuple[float, int, CurveKey, float]
"""Its chance given its parent, its token, its curve and its q."""


@dataclass(frozen=True, slots=True)
class Node:
    token: int
    parent: int
    path_prob: float
    key: CurveKey
    q: float


@dataclass(frozen=True)
class Builder:
    """Builds one sequence's tree for one cycle."""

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

    def build(self, anchor: int, sources: Sequence[Source]) -> list[Node]:
        """The device waits for this, so a child is scored only once its better siblings have left the frontier."""
        nodes = [Node(anchor, NO_PARENT, 1.0, CurveKey(ANCHOR, self.acceptance, 0), 1.0)]
        paths: list[Path] = [()]
        unoffered: list[Iterator[Child]] = []  # by row
        frontier: list[tuple[float, int, int, CurveKey, float]] = []

        def offer_next_child(row: int) -> None:
            for p, token, key, q in islice(unoffered[row], 1):
                if (path_prob := nodes[row].path_prob * p) >= MIN_PATH_PROB:
                    heapq.heappush(frontier, (-path_prob, row, token, key, q))

        while len(nodes) < self.max_rows:
            if not self.branching:
                frontier.clear()
            unoffered.append(self._children(paths[-1], sources) if len(paths[-1]) < self.max_depth else iter(()))
            offer_next_child(len(nodes) - 1)
            while frontier:
                negated_prob, parent, token, key, q = heapq.heappop(frontier)
                offer_next_child(parent)
                path = (*paths[parent], token)
                if self.allows is None or self.allows(path):
                    nodes.append(Node(token, parent, -negated_prob, key, q))
                    paths.append(path)
                    break
            else:
                break
        return nodes

    def _children(self, path: Path, sources: Sequence[Source]) -> Iterator[Child]:
        """Best first."""
        depth = min(len(path) + 1, MAX_DEPTH)
        curves = [
            self._scored(CurveKey(name, self.acceptance, depth), children)
            for name, children in self._merged(path, sources).items()
        ]
        scored = curves[0] if len(curves) == 1 else heapq.merge(*curves, reverse=True)
        if self.acceptance == "ratio":
            # The likeliest child stands for the draw, and its curve gives the chance that the draw is accepted.
            yield from heapq.nlargest(1, scored, key=lambda child: child[3])
            return
        # At most one sibling can be accepted. Cutting the weakest, not scaling all, spares a sure child its rivals.
        taken = 0.0
        for p, token, key, q in scored:
            yield min(p, 1 - taken), token, key, q
            taken += p

    def _merged(self, path: Path, sources: Sequence[Source]) -> dict[str, dict[int, float]]:
        """Equal siblings merge into one, under a name of its own: sources that agree are worth more than either."""
        by_name: dict[str, dict[int, float]] = {}
        for source in sources:
            if not (children := source.children(path)):
                continue
            own = dict(
                self._as_sampled(children, len(path)) if source.is_distribution and self.temperature else children
            )
            for names, earlier in list(by_name.items()):
                if shared := earlier.keys() & own.keys():
                    by_name[f"{names}+{source.name}"] = {t: 1 - (1 - own.pop(t)) * (1 - earlier.pop(t)) for t in shared}
            by_name[source.name] = own
        return by_name

    def _scored(self, key: CurveKey, children: Mapping[int, float]) -> Iterator[Child]:
        """Best first: a curve is monotonic."""
        for q, token in sorted(zip(children.values(), children, strict=True), reverse=self.calibration.rises(key)):
            if token not in self.excluded:
                yield self.calibration.probability(key, q), token, key, q

    def _as_sampled(self, children: Mapping[int, float], depth: int) -> Mapping[int, float]:
        noise = _noise(self.noise[0], self.noise[1] + depth, tuple(children)) if self.noise else None
        mass = min(sum(children.values()), 1.0)
        return {token: mass * q for token, q in tempered(children, self.temperature, noise).items()}


@functools.lru_cache(maxsize=64)
def _noise(seed: int, position: int, tokens: tuple[int, ...]) -> Sequence[float]:
    """A block drafter offers the same tokens after every node of one depth."""
    return tuple(host_gumbel(seed, position, tokens).tolist())


def tempered(
    children: Mapping[int, float], temperature: float, noise: Sequence[float] | None = None
) -> dict[int, float]:
    """softmax(log q / T + noise) over these children."""
    scores = [math.log(max(q, 1e-30)) / max(temperature, 1e-30) for q in children.values()]
    if noise:
        scores = [score + shift for score, shift in zip(scores, noise, strict=True)]
    best = max(scores)
    weights = [math.exp(score - best) for score in scores]
    total = sum(weights)
    return {token: weight / total for token, weight in zip(children, weights, strict=True)}
