"""Executes the scheduler's plans on the thread that owns MLX. It decides nothing."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace

import mlx.core as mx

from kapitsad.kernels import plan as p
from kapitsad.kernels.drafters.base import Drafter
from kapitsad.kernels.drafters.guard import GuardedDrafter
from kapitsad.kernels.sampling.picks import PendingPicks, PickedRows
from kapitsad.kernels.sequence import DeviceSequence
from kapitsad.kernels.targets.base import Rows, Target


@dataclass
class Flight:
    """A pass that the device has been given, and whose picks the host has not read."""

    plan: p.Plan
    exports: Mapping[int, p.HostArrays]
    started_s: float
    rows: list[PickedRows | None] = field(default_factory=list)
    picks: list[PendingPicks | None] = field(default_factory=list)
    successor: "Flight | None" = None


class Runner:
    def __init__(self, target: Target, drafter: Drafter | None = None) -> None:
        self._target, self._drafter = target, GuardedDrafter(drafter) if drafter else None
        self._sequences: dict[int, DeviceSequence] = {}
        self._scratch_bytes: int | None = None
        footprints = [astuple(model.footprint) for model in (target, drafter) if model]
        self.info = p.RunnerInfo(
            vocab_size=target.vocab_size,
            max_context_tokens=target.max_context_tokens,
            capabilities=target.capabilities,
            footprint=p.Footprint(*map(sum, zip(*footprints, strict=True))),
            drafter_kind=drafter.kind if drafter else None,
        )

    def draft(self, plan: p.DraftPlan) -> p.DraftResult:
        self._run(plan.commands)
        started_s = time.perf_counter()
        sequences = [self._sequences[request.seq_id] for request in plan.requests]
        for sequence, request in zip(sequences, plan.requests, strict=True):
            sequence.commit(request.pend_path)
        if self._drafter is None:  # on a rank that only follows
            return p.DraftResult([], 0.0)
        states = [sequence.drafter for sequence in sequences if sequence.drafter]
        return p.DraftResult(self._drafter.draft(states, plan.requests, plan.tokens_per_ms), _ms_since(started_s))

    def launch(self, plan: p.Plan, after: Flight | None = None) -> Flight:
        if plan.scratch_bytes not in (None, self._scratch_bytes):
            self._scratch_bytes = plan.scratch_bytes
            mx.set_cache_limit(plan.scratch_bytes or 0)
        flight = Flight(plan, self._run(plan.commands), time.perf_counter())
        if not plan.segments:
            return flight
        for segment in plan.segments:
            sequence = self._sequences[segment.seq_id]
            sequence.commit(segment.pend_path)
            sequence.row_tokens = segment.tokens
        if after:
            after.successor = flight
            self._start(mx.concatenate([picks.tokens for picks in after.picks if picks]), flight)
        else:
            self._start(mx.array([token for s in plan.segments for token in s.tokens], mx.uint32), flight)
        return flight

    def collect(self, flight: Flight, masks: Mapping[int, p.Ints | None] | None = None) -> p.Result:
        segments, all_picks = flight.plan.segments, []
        if any(segment.is_prefill for segment in segments):  # a chunk may have no picks to wait for
            mx.eval([self._sequences[segment.seq_id].arrays() for segment in segments])
        for segment, rows, picks in zip(segments, flight.rows, flight.picks, strict=True):
            if rows and not picks:
                picks = PendingPicks(replace(rows, picker=replace(rows.picker, masks=(masks or {})[segment.seq_id])))
            all_picks.append(picks.read() if picks else None)
        if flight.successor:
            flight.successor.started_s = time.perf_counter()
            for segment, own in zip(segments, all_picks, strict=True):
                assert own is not None
                self._sequences[segment.seq_id].row_tokens = own.tokens.tolist()
        return p.Result(all_picks, _ms_since(flight.started_s), flight.exports)

    def _start(self, tokens: mx.array, flight: Flight) -> None:
        """Start one pass over the plan's segments, with these tokens in their rows."""
        plan = flight.plan
        sequences = [self._sequences[segment.seq_id] for segment in plan.segments]
        all_rows = [
            Rows(sequence.target, s.parents, _num_picked_rows(s), s.is_prefill)
            for sequence, s in zip(sequences, plan.segments, strict=True)
        ]
        if plan.width > tokens.size:
            # Repeating a real token wakes few new experts.
            tokens = mx.concatenate([tokens, mx.broadcast_to(tokens[:1], (plan.width - tokens.size,))])
        output = self._target.forward(tokens, all_rows, self._drafter.taps if self._drafter else ())

        row_end = logit_end = 0
        for sequence, segment, rows in zip(sequences, plan.segments, all_rows, strict=True):
            row_start, row_end = row_end, row_end + len(segment.tokens)
            logit_start, logit_end = logit_end, logit_end + rows.num_logit_rows
            taps = None if output.taps is None else output.taps[row_start:row_end]
            position, parents = len(sequence.tokens), segment.parents
            if segment.is_prefill:
                sequence.extend(segment.tokens, taps)
                position, parents, taps = len(sequence.tokens) - 1, [p.NO_PARENT], None
            sequence.row_taps = taps
            if segment.picker is None:
                flight.rows.append(None)
                continue
            assert output.logits is not None
            logits, picked_tokens = output.logits[logit_start:logit_end], tokens[row_end - len(parents) : row_end]
            history = sequence.tokens[:position] if segment.picker.sampling.has_penalties else ()
            flight.rows.append(PickedRows(logits, picked_tokens, parents, position, history, segment.picker))
        flight.picks = [PendingPicks(rows) if rows and not rows.picker.awaits_masks else None for rows in flight.rows]
        wanted = [output.logits, *(picks.arrays() for picks in flight.picks if picks)]
        mx.async_eval(wanted, [sequence.arrays() for sequence in sequences])

    def _run(self, commands: Sequence[p.Command]) -> dict[int, p.HostArrays]:
        sequences, exports = self._sequences, {}
        for command in commands:
            match command:
                case p.Open(seq_id):
                    sequences[seq_id] = DeviceSequence(self._target, self._drafter)
                case p.Flush(seq_id, pend_path):
                    sequences[seq_id].commit(pend_path)
                    sequences[seq_id].flush()
                case p.Snapshot(seq_id):
                    sequences[seq_id].snapshot()
                case p.Forget(seq_id, num_tokens):
                    del sequences[seq_id].checkpoints[num_tokens]
                case p.Fork(source_id, seq_id, num_tokens):
                    sequences[seq_id] = sequences[source_id].fork(num_tokens)
                case p.Restore(seq_id, num_tokens):
                    sequences[seq_id] = sequences[seq_id].fork(num_tokens)
                case p.Free(seq_id):
                    sequences.pop(seq_id, None)
                case p.Export(seq_id, span, checkpoints):
                    exports[seq_id] = sequences[seq_id].export(span, checkpoints)
                    if self._drafter and self._drafter.has_failed:
                        raise RuntimeError("the drafter has failed, and a later start would need its state")
                case p.Import(seq_id, tokens, arrays):
                    sequences[seq_id] = DeviceSequence.imported(self._target, self._drafter, tokens, arrays)
            if command.seq_id in sequences:
                for array in sequences[command.seq_id].arrays():
                    mx.eval(array)  # one at a time, so that each copy frees its source before the next is made
        return exports


def _num_picked_rows(segment: p.Segment) -> int:
    if segment.picker is None:
        return 0
    return 1 if segment.is_prefill else len(segment.tokens)


def _ms_since(started_s: float) -> float:
    return (time.perf_counter() - started_s) * 1e3
