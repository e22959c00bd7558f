"""KfBudget: how many rows a cycle verifies, whose they are, and whether the drafter runs at all."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from kapitsad.scheduler.budget.calibration import Calibration
from kapitsad.scheduler.budget.costs import CostTable
from kapitsad.scheduler.config import DEFAULT_ROWS

WARMUP_CYCLES = 16
PROBE_SHARE = 0.01
"""Of decoding time may be lost to re-measuring costs, and twice as much to trying a drafter that did not pay."""
_NEW_COUNT_DISCOUNT = 0.125
"""A first measurement is paid for once, and then stored."""
_MIN_CYCLES_BETWEEN_PROBES = 8


def choose_rows(expected: Mapping[int, float], cost_ms: Mapping[int, float], tokens_per_ms: float | None) -> int:
    """The count that gains most over what its time would have earned; with no rate yet, the best ratio."""
    if tokens_per_ms is None:
        return max(cost_ms, key=lambda rows: expected[rows] / cost_ms[rows])
    return max(cost_ms, key=lambda rows: expected[rows] - tokens_per_ms * cost_ms[rows])


@dataclass(frozen=True)
class Allocation:
    member_rows: Sequence[int]
    width: int
    """The pass's rows: the members' and any padding."""
    predicted_ms: float | None
    probe_ms: float | None = None
    """Set if the width was taken to measure it: the time that this is charged."""


@dataclass
class _Rate:
    """Tokens per millisecond over about the last `window` cycles."""

    window: int
    cycles: int = 0
    tokens: float = 0.0
    elapsed_ms: float = 0.0

    def add(self, tokens: float, elapsed_ms: float) -> None:
        keep = 1 - 1 / self.window
        self.cycles += 1
        self.tokens, self.elapsed_ms = self.tokens * keep + tokens, self.elapsed_ms * keep + elapsed_ms

    @property
    def tokens_per_ms(self) -> float | None:
        return self.tokens / max(self.elapsed_ms, 1e-9) if self.cycles >= WARMUP_CYCLES else None


class KfBudget:
    def __init__(
        self,
        rows: Sequence[int] = DEFAULT_ROWS,
        calibration: Calibration | None = None,
        costs: Mapping[int, CostTable] | None = None,
    ) -> None:
        self.rows = sorted(rows)
        self.calibration = calibration or Calibration()
        # All three are kept by number of members.
        self.costs = defaultdict(CostTable, costs or {})
        self._rates: dict[int, _Rate] = defaultdict(lambda: _Rate(32))
        self._drafter_rates: dict[int, _Rate] = defaultdict(lambda: _Rate(16))
        self._cost_credit_ms = self._drafter_credit_ms = 0.0
        self._cycles_since_probe = 0

    def tokens_per_ms(self, members: int) -> float | None:
        return self._rates[members].tokens_per_ms

    def should_draft(self, members: int) -> bool:
        """Whether the drafter's recent guesses repaid their time. One that did not is still tried now and then."""
        earned, usual = self._drafter_rates[members].tokens_per_ms, self.tokens_per_ms(members)
        return earned is None or usual is None or earned >= usual or self._drafter_credit_ms > 0

    def allocate(
        self,
        path_probs: Sequence[Sequence[float]],
        context_tokens: int,
        max_rows: int,
        draft_ms: float = 0.0,
        may_probe: bool = True,
    ) -> Allocation:
        """`path_probs` has each member's drafted nodes, best first. Every member gets its anchor."""
        members = len(path_probs)
        nodes = sorted(((p, member) for member, probs in enumerate(path_probs) for p in probs), key=lambda n: -n[0])
        table = self.costs[members]
        table.set_context(context_tokens)
        counts = self._counts(members, members + len(nodes), max_rows)
        gains = list(accumulate((p for p, _ in nodes), initial=float(members)))
        expected = {rows: gains[min(rows - members, len(nodes))] for rows in counts}
        cost_ms = {rows: draft_ms + verify_ms for rows, verify_ms in table.estimates_ms(counts).items()}
        width = choose_rows(expected, cost_ms, self.tokens_per_ms(members))

        # Counts that look bad are never chosen, so a wrong figure would stand for ever unless it were probed.
        probe, probe_ms = table.stalest(counts), None
        if may_probe and probe != width and self._cycles_since_probe >= _MIN_CYCLES_BETWEEN_PROBES:
            regret_ms = max(cost_ms[probe] - expected[probe] * cost_ms[width] / expected[width], 0)
            regret_ms *= 1 if table.is_trusted(probe) else _NEW_COUNT_DISCOUNT
            if regret_ms < self._cost_credit_ms:
                width, probe_ms = probe, regret_ms

        member_rows = [1] * members
        for _, member in nodes[: width - members]:
            member_rows[member] += 1
        return Allocation(member_rows, width, table.measured_ms().get(width), probe_ms)

    def observe_cycle(self, allocation: Allocation, verify_ms: float, draft_ms: float, tokens: int) -> None:
        """For a cycle that did nothing but decode."""
        members, width = len(allocation.member_rows), allocation.width
        table, elapsed_ms = self.costs[members], verify_ms + draft_ms
        table.observe(width, verify_ms)
        # The table's figure, so that a compilation or a pause does not make time look cheap for many cycles.
        self._rates[members].add(tokens, draft_ms + min(verify_ms, 2 * table.measured_ms().get(width, verify_ms)))
        self._cycles_since_probe += 1
        if allocation.probe_ms is not None:
            self._cycles_since_probe = 0
            self._cost_credit_ms -= allocation.probe_ms
        self._cost_credit_ms += PROBE_SHARE * elapsed_ms
        self._drafter_credit_ms = min(self._drafter_credit_ms + 2 * PROBE_SHARE * elapsed_ms, elapsed_ms)

    def observe_drafter(self, allocation: Allocation, draft_ms: float, rows: int, accepted_rows: int) -> None:
        """The drafter answers for its own time, and for its rows' share of what the pass cost over a plain step."""
        members, width = len(allocation.member_rows), allocation.width
        cost_ms = self.costs[members].estimates_ms([members, width])
        spent_ms = draft_ms + max(cost_ms[width] - cost_ms[members], 0) * rows / max(width - members, 1)
        spent_ms = min(spent_ms, 4 * cost_ms[width])  # its first call compiles
        self._drafter_rates[members].add(accepted_rows, spent_ms)
        self._drafter_credit_ms = max(self._drafter_credit_ms - spent_ms, -spent_ms)

    def _counts(self, members: int, available_rows: int, max_rows: int) -> list[int]:
        """A batch may take an allowed count in all, or for each member. Padding reaches only so far past the drafts."""
        counts = sorted({rows for allowed in self.rows for rows in (allowed, allowed * members) if rows >= members})
        reach = 1 if available_rows == 1 else max(2 * available_rows, 8)
        counts = [rows for rows in counts if rows <= max_rows] or [members]
        return [rows for rows in counts if rows <= reach] or counts[:1]
