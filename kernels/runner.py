"""Executes the scheduler's plans on the thread that owns MLX. It decides nothing."""

import time
from collections.abc import Sequence
from dataclasses import astuple

import mlx.core as mx

from kapitsad.kernels import plan as p
from kapitsad.kernels.drafters.base import Drafter
from kapitsad.kernels.sampling.picks import PendingPicks, PickedRows
from kapitsad.kernels.sequence import DeviceSequence
from kapitsad.kernels.targets.base import Rows, Target


class Runner:
    def __init__(self, target: Target, drafter: Drafter | None = None) -> None:
        self._target, self._drafter = target, drafter
        self._sequences: dict[int, DeviceSequence] = {}
        # Steps started before they were planned: for each sequence, the token that it assumed, and its picks.
        self._ahead: dict[int, tuple[int, PendingPicks]] = {}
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
        self._ahead = {}
        sequences = [self._sequences[request.seq_id] for request in plan.requests]
        for sequence, request in zip(sequences, plan.requests, strict=True):
            sequence.commit(request.pend_path)
        if self._drafter is None:  # on a rank that only follows
            return p.DraftResult([], 0.0)
        states = [sequence.drafter for sequence in sequences if sequence.drafter]
        return p.DraftResult(self._drafter.draft(states, plan.requests, plan.tokens_per_ms), _ms_since(started_s))

    def verify(self, plan: p.Plan) -> p.Result:
        if plan.scratch_bytes not in (None, self._scratch_bytes):
            self._scratch_bytes = plan.scratch_bytes
            mx.set_cache_limit(plan.scratch_bytes or 0)
        exports = self._run(plan.commands)
        started_s = time.perf_counter()
        picks = self._pass(plan) if plan.segments else []
        return p.Result(picks, _ms_since(started_s), exports)

    def _pass(self, plan: p.Plan) -> list[p.Picks | None]:
        segments = plan.segments
        sequences = [self._sequences[segment.seq_id] for segment in segments]
        for sequence, segment in zip(sequences, segments, strict=True):
            sequence.commit(segment.pend_path)
            sequence.row_tokens = segment.tokens

        ahead, self._ahead = self._ahead, {}
        pending: Sequence[PendingPicks | None]
        if all(s.seq_id in ahead and list(s.tokens) == [ahead[s.seq_id][0]] for s in segments):
            pending = [ahead[segment.seq_id][1] for segment in segments]
        else:
            pending = self._launch(mx.array([token for s in segments for token in s.tokens], mx.uint32), plan)
        if plan.run_ahead:
            return self._run_ahead(plan, sequences, [picks for picks in pending if picks])
        if any(segment.is_prefill for segment in segments):
            mx.eval([sequence.arrays() for sequence in sequences])  # a chunk may have no picks to wait for
        return [picks.read() if picks else None for picks in pending]

    def _run_ahead(
        self, plan: p.Plan, sequences: Sequence[DeviceSequence], pending: Sequence[PendingPicks]
    ) -> list[p.Picks | None]:
        """Queue the following step behind this one, so that the device works while the host does."""
        for sequence in sequences:
            sequence.commit((0,))
            sequence.is_ahead = True
        following = self._launch(mx.concatenate([picks.tokens for picks in pending]), plan)
        for segment, now, then in zip(plan.segments, pending, following, strict=True):
            assert then is not None
            self._ahead[segment.seq_id] = int(now.tokens), then
        return [picks.read() for picks in pending]

    def _launch(self, tokens: mx.array, plan: p.Plan) -> list[PendingPicks | None]:
        """Start one pass over the plan's segments, with these tokens in their rows."""
        sequences = [self._sequences[segment.seq_id] for segment in plan.segments]
        all_rows = [
            Rows(sequence.target, s.parents, _num_picked_rows(s), s.is_prefill)
            for sequence, s in zip(sequences, plan.segments, strict=True)
        ]
        if plan.width > tokens.size:
            # Repeating a real token wakes few new experts.
            tokens = mx.concatenate([tokens, mx.broadcast_to(tokens[:1], (plan.width - tokens.size,))])
        output = self._target.forward(tokens, all_rows, self._drafter.taps if self._drafter else ())

        pending: list[PendingPicks | None] = []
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
                pending.append(None)
                continue
            assert output.logits is not None
            logits, picked_tokens = output.logits[logit_start:logit_end], tokens[row_end - len(parents) : row_end]
            history = sequence.tokens[:position] if segment.picker.sampling.has_penalties else ()
            pending.append(PendingPicks(PickedRows(logits, picked_tokens, parents, position, history, segment.picker)))
        mx.async_eval([picks.arrays() for picks in pending if picks], [sequence.arrays() for sequence in sequences])
        return pending

    def _run(self, commands: Sequence[p.Command]) -> dict[int, p.HostArrays]:
        sequences, exports = self._sequences, {}
        for command in commands:
            self._ahead.pop(command.seq_id, None)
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
                    self._ahead.pop(source_id, None)
                    sequences[seq_id] = sequences[source_id].fork(num_tokens)
                case p.Restore(seq_id, num_tokens):
                    sequences[seq_id] = sequences[seq_id].fork(num_tokens)
                case p.Free(seq_id):
                    sequences.pop(seq_id, None)
                case p.Export(seq_id):
                    exports[seq_id] = sequences[seq_id].export()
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
