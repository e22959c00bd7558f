"""Qwen's mixture of experts, in about half the launches of mlx-lm's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx
from mlx import nn
from mlx_lm.models.activations import swiglu

from kapitsad.kernels.layers.linear import Projection

_MAX_UNSORTED_ROWS = 64
"""Sorting rows by expert takes six launches, and pays once they share experts."""


@dataclass(eq=False)
class Experts(Projection):
    router: Projection
    """A logit for each expert, then the shared expert's if there is one, then padding."""
    gate_and_up: nn.Module
    down: nn.Module
    num_chosen: int
    renormalises: bool
    shared: tuple[Projection, Projection] | None
    """Its gate and up projections merged, and its down projection."""

    def __call__(self, x: mx.array) -> mx.array:
        num_experts, count = self.down.num_experts, self.num_chosen
        routed = self.router(x)
        logits = routed[:, :num_experts]
        chosen = mx.argpartition(logits, -count, axis=-1)[:, -count:]
        if self.renormalises:
            weights = mx.softmax(mx.take_along_axis(logits, chosen, axis=-1), axis=-1, precise=True)
        else:
            weights = mx.take_along_axis(mx.softmax(logits, axis=-1, precise=True), chosen, axis=-1)

        if x.shape[0] <= _MAX_UNSORTED_ROWS:
            outputs = self._apply(x[:, None, None], mx.contiguous(chosen), is_sorted=False)
        else:
            order = mx.argsort(chosen.flatten())
            outputs = self._apply(x[order // count, None], chosen.flatten()[order], is_sorted=True)[mx.argsort(order)]
        y = (outputs.reshape(*chosen.shape, -1) * weights[..., None]).sum(axis=1)
        if self.shared is None:
            return y
        return y + mx.sigmoid(routed[:, num_experts : num_experts + 1]) * self.shared[1](self.shared[0].swiglu(x))

    def _apply(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        hidden = swiglu(*mx.split(self.gate_and_up(x, experts, is_sorted), 2, axis=-1))
        outputs: mx.array = self.down(hidden, experts, is_sorted)
        return outputs

    def map(self, change: Callable[[Projection], Projection]) -> Projection:
        return replace(self, shared=self.shared and (change(self.shared[0]), change(self.shared[1])))
