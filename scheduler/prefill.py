"""How much of whose prompt the next pass reads."""

from collections.abc import Sequence

from kapitsad.kernels.plan import NO_PARENT, Segment
from kapitsad.scheduler.memory.ledger import MAX_PASS_ROWS
from kapitsad.scheduler.seq import Seq

_MIN_ROWS = 32
_MIN_SLICE_STEPS = 8
"""A slice lasts at least this many plain steps; a shorter one would be spent on reading the weights."""


class Prefiller:
    def __init__(self, slice_ms: float) -> None:
        self._slice_ms = slice_ms
        self.rows = 128
        """What fits in a slice. A power of two, so that the device sees few shapes."""

    def chunks(self, readers: Sequence[Seq], max_rows: int) -> list[tuple[Seq, int]]:
        """The shortest go first, so that they start at once; the oldest always gets a quarter, so that none starves."""
        if not readers:
            return []
        self.rows = min(self.rows, max(1 << (max_rows.bit_length() - 1), _MIN_ROWS))
        left = min(self.rows, max_rows)
        wanted = {seq: (seq.boundaries[0] if seq.boundaries else seq.num_tokens) - seq.num_computed for seq in readers}
        shares = {readers[0]: min(wanted[readers[0]], max(left // 4, 1))}
        left -= shares[readers[0]]
        has_finisher = False
        for seq in sorted(readers, key=_tokens_to_go):
            more = wanted[seq] - shares.get(seq, 0)
            if has_finisher and more > left:
                break  # filling the pass would only delay that first token
            shares[seq] = shares.get(seq, 0) + min(more, left)
            has_finisher |= more <= left
            left -= min(more, left)
        return [(seq, rows) for seq, rows in shares.items() if rows]

    def observe(self, rows: int, elapsed_ms: float, step_ms: float) -> None:
        """It moves by one doubling at a time, so that a pass that compiled does little harm."""
        slice_ms = max(self._slice_ms, _MIN_SLICE_STEPS * step_ms)
        if elapsed_ms > 1.2 * slice_ms and 2 * rows > self.rows:
            self.rows = max(self.rows // 2, _MIN_ROWS)
        elif 2 * rows > self.rows and elapsed_ms * 2 * self.rows / rows < slice_ms:
            self.rows = min(self.rows * 2, MAX_PASS_ROWS)


def _tokens_to_go(seq: Seq) -> int:
    """Until somebody is served: this request, or one that waits for its prefix."""
    return seq.awaited_tokens - seq.num_computed if seq.awaited_tokens > seq.num_computed else seq.num_unread


def segment_of(seq: Seq, rows: int) -> Segment:
    tokens = seq.tokens[seq.num_computed : seq.num_computed + rows].tolist()
    picker = seq.picker([()]) if rows == seq.num_unread and seq.max_tokens else None
    return Segment(seq.id, tokens, range(NO_PARENT, rows - 1), seq.take_pend_path(), picker, is_prefill=True)
