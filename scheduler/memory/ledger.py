"""The memory budget's arithmetic: what a sequence, a cache entry and a pass are charged."""

import sys

from kapitsad.kernels.plan import MAX_TREE_ROWS, RunnerInfo

MAX_PASS_ROWS = 2048
_MIN_CONTEXT_TOKENS = 16
_LOGIT_COPIES = 4
"""Float32 arrays as wide as the vocabulary that sampling may hold for a row."""


class TooLittleMemory(ValueError):
    """The limit cannot hold the model and one short request."""


class Ledger:
    def __init__(self, info: RunnerInfo, limit_bytes: int | None) -> None:
        footprint = self._footprint = info.footprint
        self.limit_bytes, self.weights_bytes = limit_bytes, footprint.weights_bytes
        self.checkpoint_bytes = footprint.checkpoint_bytes
        self._logit_row_bytes = 4 * _LOGIT_COPIES * info.vocab_size
        spare_bytes = (limit_bytes or sys.maxsize) - footprint.weights_bytes
        # Half of the scratch is for reading prompts, a quarter for decoding, and a quarter for freed buffers.
        widest_bytes = max(2 * MAX_PASS_ROWS * self._row_bytes(4096), 16 * MAX_TREE_ROWS * self._logit_row_bytes)
        self.scratch_bytes = max(min(spare_bytes // 4, widest_bytes), self._row_bytes(0) + self._logit_row_bytes)
        self.freed_bytes = self.scratch_bytes // 4
        self.state_limit_bytes = spare_bytes - self.scratch_bytes
        """For sequences, live and cached."""

        fitting_tokens = self.tokens_in(self.state_limit_bytes - self.live_bytes(0))
        if fitting_tokens < _MIN_CONTEXT_TOKENS:
            needed_bytes = self.weights_bytes + self.live_bytes(_MIN_CONTEXT_TOKENS) * 4 // 3 + self.scratch_bytes
            raise TooLittleMemory(
                f"the memory limit of {(limit_bytes or 0) / 2**20:,.0f} MiB is too small: this model needs about "
                f"{needed_bytes / 2**20:,.0f} MiB, of which {self.weights_bytes / 2**20:,.0f} MiB are weights"
            )
        self.max_context_tokens = min(info.max_context_tokens, fitting_tokens)

    def state_bytes(self, num_tokens: int, num_checkpoints: int = 0) -> int:
        footprint = self._footprint
        return footprint.sequence_bytes + num_tokens * footprint.token_bytes + num_checkpoints * self.checkpoint_bytes

    def live_bytes(self, num_tokens: int, num_checkpoints: int = 0) -> int:
        """With room for the next cycle's rows."""
        return self.state_bytes(num_tokens + MAX_TREE_ROWS, num_checkpoints)

    def tokens_in(self, num_bytes: int) -> int:
        return num_bytes // max(self._footprint.token_bytes, 1)

    def max_prefill_rows(self, read_tokens: int) -> int:
        """The longest slice after this many tokens of a prompt, if it has the pass to itself. A power of two."""
        rows = MAX_PASS_ROWS
        while rows > 1 and rows * self._row_bytes(read_tokens + rows) > self.scratch_bytes // 2:
            rows //= 2
        return rows

    def max_decode_rows(self, context_tokens: int) -> int:
        return self.scratch_bytes // 4 // (self._row_bytes(context_tokens) + self._logit_row_bytes)

    def _row_bytes(self, context_tokens: int) -> int:
        return self._footprint.row_bytes + context_tokens * self._footprint.row_token_bytes
