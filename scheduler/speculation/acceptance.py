"""Which drafted rows the target keeps."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kapitsad.kernels.plan import Picks
from kapitsad.scheduler.report import Record
from kapitsad.scheduler.speculation.builder import Node, tempered
from kapitsad.scheduler.speculation.sources import Path, Source


@dataclass(frozen=True)
class Proposal:
    """One member's rows in one cycle."""

    nodes: Sequence[Node]
    """All that was built, of which the budget took the first `planned_rows`."""
    planned_rows: int
    tokens: Sequence[int]
    """The rows' tokens. A drawn chain has its own, and ends early if a draw has no children."""
    draws: Sequence[Mapping[int, float]] = ()

    @property
    def parents(self) -> list[int]:
        return [node.parent for node in self.nodes[: len(self.tokens)]]

    @property
    def expected_tokens(self) -> float:
        return sum(node.path_prob for node in self.nodes[: self.planned_rows])


def fixed(nodes: Sequence[Node], rows: int) -> Proposal:
    """The tree's own tokens, to be matched against the target's picks."""
    return Proposal(nodes, rows, [node.token for node in nodes[:rows]])


def drawn(
    nodes: Sequence[Node], rows: int, source: Source, temperature: float, excluded: frozenset[int], rng: random.Random
) -> Proposal:
    """A chain for the ratio test. Its source and `rows` must be settled without sight of any draw."""
    if not source.is_distribution:
        return Proposal(nodes, rows, fixed(nodes, rows).tokens, [{node.token: 1.0} for node in nodes[1:rows]])
    path: Path = ()
    draws: list[dict[int, float]] = []
    while len(draws) < rows - 1:
        children = {token: q for token, q in source.children(path).items() if token not in excluded}
        if not children:
            break
        draws.append(tempered(children, temperature))
        path += tuple(rng.choices(list(draws[-1]), list(draws[-1].values())))
    return Proposal(nodes, rows, [nodes[0].token, *path], draws)


def accept(proposal: Proposal, picks: Picks, rng: random.Random) -> list[int]:
    """The accepted rows, from the anchor. The reply gains their tokens, then the pick after the last."""
    path = [0]
    if proposal.draws:
        assert picks.draw_p is not None
        for token, q, p in zip(proposal.tokens[1:], proposal.draws, picks.draw_p.tolist(), strict=True):
            if rng.random() * q[token] >= p:  # accepted with probability min(1, p / q)
                break
            path.append(len(path))
        return path
    picked = picks.tokens.tolist()
    for row, (token, parent) in enumerate(zip(proposal.tokens, proposal.parents, strict=True)):
        if parent == path[-1] and token == picked[parent]:
            path.append(row)
    return path


def records_of(proposal: Proposal, path: Sequence[int], last_pick: int) -> list[Record]:
    """One for each planned node whose parent was accepted.

    The last pick also settles the best child that the budget left out. Without that record, a source that was once
    rated too low to verify could never show that it has improved.
    """
    nodes, rows = proposal.nodes, proposal.planned_rows
    records = [Record(n.key, n.q, row in path) for row, n in enumerate(nodes[:rows]) if n.parent in path]
    left_out = next((node for node in nodes[rows:] if node.parent == path[-1]), None)
    if left_out and not (left_out.key.acceptance == "ratio" and left_out.key.source == "drafter"):
        records.append(Record(left_out.key, left_out.q, left_out.token == last_pick))
    return records
