"""Who holds device memory: admission, prefix reuse, checkpoints, eviction and preemption.

It changes its own books at once, and queues the commands that make the device agree. They go out with the next plan.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from kapitsad.kernels.plan import Command, Flush, Forget, Fork, Free, Open, Restore, Snapshot
from kapitsad.scheduler.memory.ledger import Ledger
from kapitsad.scheduler.memory.prefix import (
    MAX_CHECKPOINTS,
    MIN_REUSE_TOKENS,
    Prefix,
    common_tokens,
    resumable_tokens,
    spare_checkpoint,
    turn_of,
)
from kapitsad.scheduler.memory.turns import TURN_MS, longest_turn, memory_leavers
from kapitsad.scheduler.seq import Seq
from kapitsad.scheduler.stream import Stream

MAX_PARKED = 64
_HEADROOM_TOKENS = 256
"""Admission leaves everyone room to write this much, so that a newcomer is not preempted at once."""
_WORTH_A_STOP_TOKENS = 64
"""Sharing less than this does not repay a wait or a checkpoint."""


class Pool:
    def __init__(self, ledger: Ledger, max_batch: int, reuses: bool) -> None:
        self._ledger, self._max_batch, self._reuses = ledger, max_batch, reuses
        self._checkpoints = reuses and ledger.checkpoint_bytes > 0
        self.waiting: deque[Seq] = deque()
        """For a place in the batch. One that is paused still holds its memory, and so is among `running` too."""
        self.running: list[Seq] = []
        """Oldest first."""
        self.parked: dict[int, Prefix] = {}
        self._commands: list[Command] = []
        self._leaders: dict[Seq, tuple[Seq, int]] = {}
        self.in_transit: dict[int, int] = {}
        """Bytes by sequence id, of states being read from disk or written to it. Eviction cannot free them."""
        self.await_disk: Callable[[Seq, int], bool] = lambda seq, reusable_tokens: False
        """Whether a sequence should wait, because more of its prompt is on its way from disk."""

    def queue(self, *commands: Command) -> None:
        self._commands += commands

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def arrange(self) -> list[Seq]:
        """Between cycles. Returns the sequences that can take part in the next."""
        for seq in [seq for seq in self.running if seq.stream.outcome]:
            self._park(seq)
        while not self.make_room(0) and self._shed():
            pass
        for seq in self.running:
            if seq.boundaries and seq.boundaries[0] == seq.num_computed:
                del seq.boundaries[0]
                self._snapshot(seq)
        self._admit()
        return self._placed()[: self._max_batch]

    @property
    def backlog(self) -> int:
        """How many would still wait if every free place were taken."""
        return len(self.waiting) - max(self._max_batch - len(self._placed()), 0)

    def withdraw(self, stream: Stream) -> None:
        """A request that ended, perhaps while it waited."""
        if seq := next((seq for seq in self.waiting if seq.stream is stream), None):
            self.waiting.remove(seq)
            self._leaders.pop(seq, None)

    def discard(self, seq_ids: Iterable[int], message: str) -> None:
        """These states can no longer be trusted."""
        for seq_id in set(seq_ids):
            self.parked.pop(seq_id, None)
            self.queue(Free(seq_id))
            for seq in [seq for seq in self.running if seq.id == seq_id]:
                self.running.remove(seq)
                seq.stream.fail(message)

    def is_at_rest(self, seq_id: int, prefix: Prefix) -> bool:
        """Still parked, and the device has been told so."""
        return self.parked.get(seq_id) is prefix and all(command.seq_id != seq_id for command in self._commands)

    def sequences_bytes(self) -> int:
        return sum(self._ledger.live_bytes(seq.num_tokens, len(seq.checkpoints)) for seq in self.running)

    def cache_bytes(self) -> int:
        return sum(({i: self.bytes_of(prefix) for i, prefix in self.parked.items()} | self.in_transit).values())

    def spare_tokens(self) -> int:
        """How far the running sequences may grow, all together, before the next cycle needs room to be made."""
        return self._ledger.tokens_in(self._ledger.state_limit_bytes - self.sequences_bytes() - self.cache_bytes())

    def bytes_of(self, prefix: Prefix) -> int:
        return self._ledger.state_bytes(len(prefix.tokens), len(prefix.checkpoints or ()))

    def make_room(self, wanted_bytes: int, keep_id: int | None = None) -> bool:
        """Evict until `wanted_bytes` are free. If some are wanted, and evicting all would not do, evict nothing."""
        excess_bytes = self.sequences_bytes() + self.cache_bytes() + wanted_bytes - self._ledger.state_limit_bytes
        if excess_bytes <= 0:
            return True
        victims = [seq_id for seq_id in self._least_worth_first() if seq_id != keep_id]
        if wanted_bytes and sum(self.bytes_of(self.parked[seq_id]) for seq_id in victims) < excess_bytes:
            return False
        while excess_bytes > 0 and victims:
            excess_bytes -= self.bytes_of(self.parked[victims[0]])
            self._evict(victims.pop(0))
        return excess_bytes <= 0

    def _admit(self) -> None:
        """In order of arrival, so that a large request is not starved.

        One that waits for a prefix is passed, and one that waits for memory is passed by those that already have it.
        """
        while len(self._placed()) > self._max_batch and (overflow := longest_turn(self._placed())):
            self._pause(overflow)  # a stalled client has caught up, and its place was given away
        passed, is_memory_awaited = [], False
        for _ in range(len(self.waiting)):
            placed = self._placed()
            leaver = longest_turn(placed, TURN_MS) if len(placed) >= self._max_batch else None
            if len(placed) >= self._max_batch and leaver is None:
                break
            seq = self.waiting.popleft()
            if seq.is_stalled or seq.is_loading or self._is_following(seq):
                is_placed = False
            elif seq.is_paused:
                is_placed, seq.is_paused, seq.turn_ms = True, False, 0.0
            else:
                is_memory_awaited = is_memory_awaited or not self._make_way_for(seq)
                is_placed = not is_memory_awaited and self._start(seq)
            if not is_placed:
                passed.append(seq)
            elif leaver and len(self._placed()) > self._max_batch:
                self._pause(leaver)
        self.waiting.extendleft(reversed(passed))

    def _placed(self) -> list[Seq]:
        return [seq for seq in self.running if not seq.is_stalled and not seq.is_paused]

    def _pause(self, seq: Seq) -> None:
        seq.is_paused = True
        self.waiting.append(seq)

    def _make_way_for(self, seq: Seq) -> bool:
        """Preempt stalled requests, then those that have had their turn at the memory, if that makes this one fit."""
        leavers = memory_leavers(self.running)
        if not self._fits_beside([s for s in self.running if s not in leavers], seq):
            return False
        while not self._fits_beside(self.running, seq):
            self._preempt(leavers.pop())
        return True

    def _fits_beside(self, others: Sequence[Seq], seq: Seq) -> bool:
        wanted_bytes = sum(
            self._ledger.live_bytes(s.num_tokens + min(s.remaining_tokens, _HEADROOM_TOKENS), len(s.checkpoints))
            for s in (*others, seq)
        )
        is_alone = not others and not self.in_transit
        return is_alone or wanted_bytes + sum(self.in_transit.values()) <= self._ledger.state_limit_bytes

    def _start(self, seq: Seq) -> bool:
        """False if the sequence had better wait for its prefix."""
        source_id, cached_tokens, checkpoints, shared_tokens = self._best_source(seq)
        may_reuse = self._reuses and not seq.is_scoring
        if may_reuse and (self._follow(seq, cached_tokens) or self.await_disk(seq, cached_tokens)):
            return False
        inherited = [at for at in checkpoints if at <= cached_tokens]
        wanted_bytes = self._ledger.live_bytes(seq.num_tokens, len(inherited))
        prefix, turn = self.parked.get(source_id), turn_of(seq.request, seq.num_tokens)
        state_id = seq.id
        if not cached_tokens:
            self.queue(Open(seq.id))
        elif prefix and (prefix.is_replaced_by(seq.tokens, turn) or not self.make_room(wanted_bytes, source_id)):
            # Taken over, so that a conversation's KV is stored once.
            del self.parked[source_id]
            state_id = source_id
            self.queue(Restore(source_id, cached_tokens))
        else:
            if prefix:
                prefix.used_at_s = time.monotonic()
            self.queue(*(Flush(s.id, s.take_pend_path()) for s in self.running if s.id == source_id))
            self.queue(Fork(source_id, seq.id, cached_tokens))
        seq.start(state_id, cached_tokens, inherited)
        if self._checkpoints:
            seq.boundaries = self._boundaries(seq, shared_tokens)
        self.running.append(seq)
        while not self.make_room(0) and seq.checkpoints:
            self._forget_one(seq)
        return True

    def _best_source(self, seq: Seq) -> tuple[int, int, list[int], int]:
        """Its id, the tokens that it saves and its checkpoints; then the longest match, resumable or not."""
        best: tuple[int, int, list[int]] = seq.id, 0, []
        longest_tokens = 0
        if self._reuses and not seq.is_scoring:
            sources = [(seq_id, p.tokens, list(p.checkpoints or ())) for seq_id, p in self.parked.items()]
            sources += [(s.id, s.tokens[: s.num_computed], s.checkpoints) for s in self.running]
            for source_id, tokens, checkpoints in sources:
                shared_tokens = common_tokens(tokens, seq.tokens[:-1])
                longest_tokens = max(longest_tokens, shared_tokens)
                saved_tokens = resumable_tokens(shared_tokens, checkpoints if self._checkpoints else None)
                if saved_tokens > best[1]:
                    best = source_id, saved_tokens, checkpoints
        return *best, longest_tokens

    def _boundaries(self, seq: Seq, shared_tokens: int) -> list[int]:
        prompt_tokens = seq.num_prompt_tokens
        wanted = set(seq.request.boundaries or [prompt_tokens - 1])
        if shared_tokens - seq.num_computed >= _WORTH_A_STOP_TOKENS:
            wanted.add(shared_tokens)  # two prompts parted here, and a third may
        return sorted(at for at in wanted if max(seq.num_computed, MIN_REUSE_TOKENS - 1) < at < prompt_tokens)

    def _follow(self, seq: Seq, cached_tokens: int) -> bool:
        """Wait for a running request that is about to read the same long prefix."""
        for leader in self.running:
            if leader.is_decoding:
                continue
            shared_tokens = common_tokens(leader.tokens[:-1], seq.tokens[:-1])
            if shared_tokens > leader.num_computed and shared_tokens - cached_tokens >= _WORTH_A_STOP_TOKENS:
                if self._checkpoints:
                    near = [at for at in leader.boundaries if 0 <= shared_tokens - at < _WORTH_A_STOP_TOKENS]
                    shared_tokens = max(near, default=shared_tokens)
                    leader.boundaries = sorted({*leader.boundaries, shared_tokens})
                self._leaders[seq], leader.awaited_tokens = (leader, shared_tokens), shared_tokens
                return True
        return False

    def _is_following(self, seq: Seq) -> bool:
        leader, shared_tokens = self._leaders.get(seq, (None, 0))
        if leader in self.running and leader.num_computed < shared_tokens:
            return True
        self._leaders.pop(seq, None)
        return False

    def _snapshot(self, seq: Seq) -> None:
        if seq.num_computed in seq.checkpoints:
            return
        while len(seq.checkpoints) >= MAX_CHECKPOINTS:
            self._forget_one(seq)
        if self.make_room(self._ledger.checkpoint_bytes):
            seq.checkpoints.append(seq.num_computed)
            self.queue(Flush(seq.id, seq.take_pend_path()), Snapshot(seq.id))

    def _forget_one(self, seq: Seq) -> None:
        at = spare_checkpoint(seq.checkpoints, seq.request)
        seq.checkpoints.remove(at)
        self.queue(Forget(seq.id, at))

    def _park(self, seq: Seq) -> None:
        """Keep what an ended request has read, even part of a prompt."""
        keeps = self._reuses and seq.is_sound and seq.num_computed >= MIN_REUSE_TOKENS
        if keeps:
            turn = turn_of(seq.request, seq.num_computed)
            for seq_id, older in list(self.parked.items()):
                if older.is_replaced_by(seq.tokens[: seq.num_computed], turn):
                    self._evict(seq_id)
            self.queue(Flush(seq.id, seq.take_pend_path()))
            if self._checkpoints:
                self._snapshot(seq)
        self.running.remove(seq)
        checkpoints = seq.checkpoints if self._checkpoints else None
        kept_tokens = resumable_tokens(seq.num_computed, checkpoints) if keeps else 0
        if not kept_tokens:
            self.queue(Free(seq.id))
            return
        if kept_tokens < seq.num_computed:  # there was no room for the last checkpoint
            self.queue(Restore(seq.id, kept_tokens))
        self.parked[seq.id] = Prefix(seq.tokens[:kept_tokens].copy(), checkpoints, turn_of(seq.request, kept_tokens))
        for seq_id in self._least_worth_first()[: max(len(self.parked) - MAX_PARKED, 0)]:
            self._evict(seq_id)

    def _shed(self) -> bool:
        """With nothing left to evict: stalled clients go first, then checkpoints, then the youngest request."""
        if stalled := [seq for seq in self.running if seq.is_stalled]:
            self._preempt(stalled[-1])
            return True
        if holder := max((s for s in self.running if s.checkpoints), key=lambda s: len(s.checkpoints), default=None):
            self._forget_one(holder)
        elif len(self.running) > 1:
            youngest = self.running[-1]
            self._preempt(youngest)
            self.waiting.remove(youngest)
            self.waiting.appendleft(youngest)  # it is older than everyone who has yet to start
        else:
            return False
        return True

    def _preempt(self, seq: Seq) -> None:
        """It will reread its prompt and its reply so far. Noise goes by position, so it continues as it would have."""
        self.running.remove(seq)
        if not seq.is_paused:
            self.waiting.append(seq)
        self.queue(Free(seq.id))
        seq.set_aside()

    def _least_worth_first(self) -> list[int]:
        now_s = time.monotonic()
        return sorted(self.parked.keys() - self.in_transit.keys(), key=lambda seq_id: self.parked[seq_id].worth(now_s))

    def _evict(self, seq_id: int) -> None:
        del self.parked[seq_id]
        self.queue(Free(seq_id))
