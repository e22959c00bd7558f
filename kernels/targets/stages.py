"""A model cut at its mixers. What lies between two of them treats each row alone, and so can be compiled."""

from collections.abc import Callable, Collection, Sequence

import mlx.core as mx
from mlx import nn

from kapitsad.kernels.layers.linear import Projection, as_norm
from kapitsad.kernels.targets.blocks import Block, Parts

Stage = Callable[[mx.array, mx.array], list[mx.array]]
"""From the residual stream and the last mixer's output, to the stream, the next mixer's input and any tapped streams.

The first stage has no mixer behind it. The last gives the head's input.
"""


def cut_stages(parts: Parts, tapped_layers: Collection[int]) -> list[Stage]:
    tapped = {parts.layers[index][-1] for index in tapped_layers}
    stages = []
    finished: list[Block] = []
    for block in parts.blocks:
        if block.mixer:
            stages.append(_stage(finished, tapped, block.norm, block.enter))
            finished = []
        finished.append(block)
    return [*stages, _stage(finished, tapped, parts.norm, None)]


def _stage(
    blocks: Sequence[Block],
    tapped: Collection[Block],
    norm: nn.RMSNorm,
    enter: Projection | None,
) -> Stage:
    def stage(x: mx.array, y: mx.array) -> list[mx.array]:
        streams = []
        for block in blocks:
            if block.mixer is None:
                y = block.enter.swiglu(x, as_norm(block.norm)) if block.enter else block.norm(x)
            x = block.leave.add(y, x)
            if block in tapped:
                streams.append(x)
        return [x, enter.normed(x, as_norm(norm)) if enter else norm(x), *streams]

    return stage
