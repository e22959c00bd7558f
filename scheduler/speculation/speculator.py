"""KFlash for the members of one cycle: what each one drafts and verifies, and what the outcome teaches the budget."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kapitsad.kernels.plan import MAX_TREE_ROWS, DraftRequest, DraftResult, Picks, RunnerInfo, Segment, paths_of
from kapitsad.scheduler.budget.budget import Allocation, KfBudget
from kapitsad.scheduler.config import EngineConfig
from kapitsad.scheduler.report import Acceptance, CycleReport, Mode
from kapitsad.scheduler.request import CycleTrace
from kapitsad.scheduler.seq import Seq
from kapitsad.scheduler.speculation import acceptance
from kapitsad.scheduler.speculation.acceptance import Proposal
from kapitsad.scheduler.speculation.builder import Builder, Node
from kapitsad.scheduler.speculation.sources import Drafted, Echo, EchoTable, Forced, Lookup, Source

_STEADY_CYCLES = 4
"""After this many equal plain steps the next is started early. It cannot then be drafted for."""


@dataclass(frozen=True)
class Step:
    """The decoding half of a cycle."""

    members: Sequence[Seq]
    proposals: Sequence[Proposal]
    segments: Sequence[Segment]
    allocation: Allocation
    drafts: DraftResult | None
    run_ahead: bool
    is_timed: bool
    """Its time will be that of one pass of its width, and nothing else."""


class Speculator:
    def __init__(self, config: EngineConfig, info: RunnerInfo, budget: KfBudget, rng: random.Random) -> None:
        self._budget, self._rng = budget, rng
        self._can_rewind = info.capabilities.rewind
        self._is_on = config.speculation != "off" and self._can_rewind
        self._has_drafter = self._is_on and info.drafter_kind is not None
        self._trees = config.speculation == "tree" and info.capabilities.trees
        self._batch_trees = self._trees and config.batch == "trees"
        self._pads = info.capabilities.stacking
        self._max_rows = min(max(budget.rows), MAX_TREE_ROWS)
        self._ahead: tuple[list[int], Allocation] | None = None
        self._last_shape: tuple[list[int], int] | None = None
        self._steady_cycles = 0

    def draft_requests(self, members: Sequence[Seq]) -> list[DraftRequest]:
        """Empty if the drafter is not to run."""
        if not members or not self._wants_drafter(members) or self._prepaid(members):
            return []
        requests = []
        for seq in members:
            builder = self._builder(seq, len(members))
            seed = builder.noise[0] if builder.noise else None
            anchor, depth = int(seq.tokens[-1]), max(builder.max_depth, 1)
            requests.append(DraftRequest(seq.id, seq.take_pend_path(), anchor, depth, builder.temperature, seed))
        return requests

    def plan(self, members: Sequence[Seq], drafts: DraftResult | None, max_rows: int, has_prefill: bool) -> Step:
        """Trees are built, then rows are shared out, and only then is anything drawn."""
        builders = [self._builder(seq, len(members)) for seq in members]
        built = [
            self._build(seq, builder, Drafted(drafts.lattices[index]) if drafts else None)
            for index, (seq, builder) in enumerate(zip(members, builders, strict=True))
        ]
        allocation = self._budget.allocate(
            [[node.path_prob for node in nodes[1:]] for nodes, _ in built],
            sum(seq.num_tokens for seq in members),
            max_rows,
            drafts.elapsed_ms if drafts else 0.0,
            may_probe=not has_prefill,
        )
        if has_prefill or not self._pads:
            allocation = replace(allocation, width=sum(allocation.member_rows))
        run_ahead = self._is_steady(members, allocation, has_prefill)
        prepaid = None if has_prefill else self._prepaid(members)
        allocation = prepaid or allocation
        self._ahead = ([seq.id for seq in members], allocation) if run_ahead else None

        proposals = []
        for builder, (nodes, source), rows in zip(builders, built, allocation.member_rows, strict=True):
            if source and rows > 1:
                proposal = acceptance.drawn(nodes, rows, source, builder.temperature, builder.excluded, self._rng)
            else:
                proposal = acceptance.fixed(nodes, rows)
            proposals.append(proposal)
        segments = [self._segment(*member) for member in zip(members, proposals, builders, strict=True)]
        is_timed = not has_prefill and run_ahead == bool(prepaid)
        return Step(members, proposals, segments, allocation, drafts, run_ahead, is_timed)

    def settle(self, step: Step, all_picks: Sequence[Picks | None], verify_ms: float, prefill_rows: int) -> CycleReport:
        draft_ms = step.drafts.elapsed_ms if step.drafts else 0.0
        records, emitted_tokens, drafter_rows, drafter_accepted = [], 0, 0, 0
        for seq, proposal, picks in zip(step.members, step.proposals, all_picks, strict=True):
            assert picks is not None
            path = acceptance.accept(proposal, picks, self._rng)
            if picks.is_finite:
                records += acceptance.records_of(proposal, path, int(picks.tokens[path[-1]]))
                self._remember_echoes(seq, proposal, picks)
            emitted_tokens += len(path)
            from_drafter = [Drafted.name in node.key.source for node in proposal.nodes[: proposal.planned_rows]]
            drafter_rows += sum(from_drafter)
            drafter_accepted += sum(from_drafter[row] for row in path)

            if not seq.outcome:
                seq.stats.cycles_by_rows[len(proposal.tokens)] += 1
                seq.stats.expected_tokens += proposal.expected_tokens
                seq.stats.cycle_tokens += len(path)
                seq.stats.draft_ms += draft_ms
                seq.stats.verify_ms += verify_ms
            seq.num_computed, seq.pend_path = seq.num_computed + len(path), tuple(path)
            trace = self._trace(step, proposal, path, draft_ms + verify_ms) if seq.request.trace else None
            seq.emit(proposal.tokens, path, picks, trace)

        self._budget.calibration.observe(records)
        if step.is_timed:
            self._budget.observe_cycle(step.allocation, verify_ms, draft_ms, emitted_tokens)
            if step.drafts:
                self._budget.observe_drafter(step.allocation, draft_ms, drafter_rows, drafter_accepted)
        member_rows = [len(proposal.tokens) for proposal in step.proposals]
        mode: Mode = "plain" if max(member_rows) == 1 else "tree" if self._branches(len(member_rows)) else "chain"
        expected_tokens = sum(proposal.expected_tokens for proposal in step.proposals)
        predicted_ms = step.allocation.predicted_ms if step.is_timed else None
        return CycleReport(
            mode, member_rows, prefill_rows, expected_tokens, emitted_tokens, draft_ms, verify_ms, predicted_ms, records
        )

    def _branches(self, num_members: int) -> bool:
        return self._trees if num_members == 1 else self._batch_trees

    def _wants_drafter(self, members: Sequence[Seq]) -> bool:
        return self._has_drafter and self._budget.should_draft(len(members))

    def _builder(self, seq: Seq, num_members: int) -> Builder:
        sampling, branching = seq.request.sampling, self._branches(num_members)
        # A grammar would prune draws, and a seed promises the same text; both are matched instead.
        is_matched = branching or sampling.seed is not None or seq.grammar is not None
        kind: Acceptance = "greedy"
        if sampling.temperature:
            # Noise that has shaped a tree must still decide its position: sampling that afresh would be biased.
            kind = "matched" if is_matched or seq.num_tokens < seq.noise_seen_tokens else "ratio"
        return Builder(
            self._budget.calibration,
            kind,
            max_rows=self._max_rows if self._is_on else 1,
            max_depth=min(self._max_rows, seq.remaining_tokens) - 1,
            branching=branching,
            temperature=sampling.temperature,
            noise=(seq.noise_seed, seq.num_tokens) if sampling.temperature and is_matched else None,
            excluded=seq.request.stop_tokens,
            allows=seq.grammar.allows if seq.grammar else None,
        )

    def _build(self, seq: Seq, builder: Builder, drafted: Drafted | None) -> tuple[list[Node], Source | None]:
        """The tree and, for the ratio test, the one source that its chain is to be drawn from."""
        anchor = int(seq.tokens[-1])
        if not self._is_on:
            return builder.build(anchor, ()), None
        lookup = Lookup(seq.tokens, seq.stats.prompt_tokens)
        sources: list[Source] = [drafted, lookup] if drafted else [lookup]
        if builder.acceptance == "ratio":
            # Lookup must promise a whole token more. A drafter's q understates what the ratio test accepts until it is
            # calibrated, and it is only calibrated by being chosen.
            chains = [(builder.build(anchor, [source]), source) for source in sources]
            return max(chains, key=lambda chain: sum(node.path_prob for node in chain[0]) + (chain[1] is drafted))
        if self._echoes(builder):
            sources.append(Echo(seq.echo, seq.tokens))
        if seq.grammar:
            sources.append(Forced(seq.grammar.forced_tokens()))
        if builder.noise:
            seq.noise_seen_tokens = seq.num_tokens + self._max_rows
        return builder.build(anchor, sources), None

    def _echoes(self, builder: Builder) -> bool:
        return self._is_on and builder.branching and not self._has_drafter

    def _segment(self, seq: Seq, proposal: Proposal, builder: Builder) -> Segment:
        tokens, parents = proposal.tokens, proposal.parents
        picker = seq.picker([[tokens[row] for row in path[1:]] for path in paths_of(parents)] if seq.grammar else ())
        picker = replace(picker, draws=proposal.draws, num_top=EchoTable.NUM_TOP if self._echoes(builder) else 0)
        return Segment(seq.id, tokens, parents, seq.take_pend_path(), picker)

    def _prepaid(self, members: Sequence[Seq]) -> Allocation | None:
        """The plain step that the device has already started for these members."""
        return self._ahead[1] if self._ahead and self._ahead[0] == [seq.id for seq in members] else None

    def _is_steady(self, members: Sequence[Seq], allocation: Allocation, has_prefill: bool) -> bool:
        shape = [seq.id for seq in members], allocation.width
        is_plain = not has_prefill and max(allocation.member_rows) == 1 and not self._wants_drafter(members)
        self._steady_cycles = self._steady_cycles + 1 if is_plain and shape == self._last_shape else 0
        self._last_shape = shape
        can_continue = self._can_rewind and all(seq.remaining_tokens > 1 and not seq.grammar for seq in members)
        return can_continue and self._steady_cycles >= _STEADY_CYCLES

    @staticmethod
    def _remember_echoes(seq: Seq, proposal: Proposal, picks: Picks) -> None:
        if picks.top_tokens is not None and picks.top_logprobs is not None:
            before = [int(seq.tokens[-2]), *(proposal.tokens[parent] for parent in proposal.parents[1:])]
            rows = zip(before, proposal.tokens, picks.top_tokens.tolist(), picks.top_logprobs.tolist(), strict=True)
            for row in rows:
                seq.echo.remember(*row)

    def _trace(self, step: Step, proposal: Proposal, path: Sequence[int], elapsed_ms: float) -> CycleTrace:
        nodes = proposal.nodes[: len(proposal.tokens)]
        probs, sources = [node.path_prob for node in nodes], [node.key.source for node in nodes]
        costs_ms = self._budget.costs[len(step.members)].measured_ms()
        return CycleTrace(
            proposal.tokens, proposal.parents, probs, sources, path, proposal.expected_tokens, elapsed_ms, costs_ms
        )
