"""Everything that the device holds for one sequence."""

from array import array as PackedArray
from collections.abc import Sequence
from typing import Self

import mlx.core as mx
import numpy as np

from kapitsad.kernels.drafters.base import Drafter
from kapitsad.kernels.plan import HostArrays
from kapitsad.kernels.state import Arrays, State
from kapitsad.kernels.targets.base import Target

_HISTORY = "history"


class DeviceSequence:
    """Array names gain the prefix `target/` or `drafter/`; in an export, also their part and their type."""

    def __init__(
        self, target: Target, drafter: Drafter | None, tokens: Sequence[int] = (), arrays: Arrays | None = None
    ) -> None:
        self._models = target, drafter
        self.tokens = PackedArray("i", tokens)  # penalties read it whole every cycle
        self.target = target.new_state(len(tokens), _under("target/", arrays) if arrays else None)
        self.drafter = drafter and drafter.new_state(len(tokens), _under("drafter/", arrays) if arrays else None)
        self.checkpoints: dict[int, Arrays] = {}
        self.row_tokens: Sequence[int] = ()
        self.row_taps: mx.array | None = None

    def commit(self, path: Sequence[int]) -> None:
        if not path:
            return
        self.target.commit(path)
        taps = self.row_taps
        if taps is not None:
            taps = taps[: len(path)] if path[-1] == len(path) - 1 else taps[mx.array(list(path))]
        self.extend([self.row_tokens[row] for row in path], taps)

    def extend(self, tokens: Sequence[int], taps: mx.array | None) -> None:
        """Follow rows that the target has committed."""
        self.tokens.extend(tokens)
        if self.drafter:
            self.drafter.extend(tokens, taps)

    def flush(self) -> None:
        for state in self._states().values():
            state.flush()
        self.row_tokens, self.row_taps = (), None

    def snapshot(self) -> None:
        self.flush()
        checkpoint = {f"{owner}/{k}": v for owner, s in self._states().items() for k, v in s.checkpoint().items()}
        mx.eval(checkpoint)
        self.checkpoints[len(self.tokens)] = checkpoint

    def fork(self, num_tokens: int) -> Self:
        self.flush()
        arrays = {**self._history(num_tokens), **self.checkpoints.get(num_tokens, {})}
        copy = type(self)(*self._models, self.tokens[:num_tokens], arrays)
        copy.checkpoints = {at: checkpoint for at, checkpoint in self.checkpoints.items() if at <= num_tokens}
        return copy

    def arrays(self) -> list[mx.array]:
        held = [array for state in self._states().values() for array in state.arrays()]
        return held if self.row_taps is None else [*held, self.row_taps]

    def export(self, tokens: range | None, checkpoints: Sequence[int] | None) -> HostArrays:
        """Views of the device's memory, where the host can see it. Nothing writes to a parked sequence."""
        tokens = range(len(self.tokens)) if tokens is None else tokens
        parts = {str(at): self.checkpoints[at] for at in (self.checkpoints if checkpoints is None else checkpoints)}
        if tokens:
            parts[_HISTORY] = {name: array[:, :, tokens.start :] for name, array in self._history(tokens.stop).items()}
        # NumPy has no bfloat16, so those travel as their bits.
        arrays = {
            f"{part}/{'bfloat16' if a.dtype == mx.bfloat16 else 'plain'}/{name}": (
                a.view(mx.uint16) if a.dtype == mx.bfloat16 else a
            )
            for part, named in parts.items()
            for name, a in named.items()
        }
        mx.eval(arrays)
        return {name: np.asarray(array) for name, array in arrays.items()}

    @classmethod
    def imported(cls, target: Target, drafter: Drafter | None, tokens: Sequence[int], arrays: HostArrays) -> Self:
        parts: dict[str, dict[str, mx.array]] = {}
        while arrays:
            full_name, host = arrays.popitem()
            part, kind, name = full_name.split("/", 2)
            array = mx.array(host)
            parts.setdefault(part, {})[name] = array.view(mx.bfloat16) if kind == "bfloat16" else array
        history = parts.pop(_HISTORY, {})
        sequence = cls(target, drafter, tokens, history | parts.get(str(len(tokens)), {}))
        sequence.checkpoints = {int(at): checkpoint for at, checkpoint in parts.items()}
        return sequence

    def _history(self, num_tokens: int) -> Arrays:
        return {f"{owner}/{k}": v for owner, s in self._states().items() for k, v in s.history(num_tokens).items()}

    def _states(self) -> dict[str, State]:
        return {"target": self.target} | ({"drafter": self.drafter} if self.drafter else {})


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
