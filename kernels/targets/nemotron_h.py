"""Nemotron-H: each layer is one of Mamba-2, attention without positions, a feed-forward block or experts."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
from mlx import nn

from kapitsad.kernels.layers.linear import Projection
from kapitsad.kernels.layers.recurrence import Columns, Recurrence
from kapitsad.kernels.targets.blocks import Block, Parts, attention_block, convolution, feed_forward_block, take


@dataclass(eq=False)
class _AfterNorm(Projection):
    norm: nn.Module
    projection: Projection

    def __call__(self, x: mx.array) -> mx.array:
        return self.projection(self.norm(x))

    def map(self, change: Callable[[Projection], Projection]) -> Projection:
        return _AfterNorm(self.norm, change(self.projection))


def assemble(model: nn.Module) -> Parts:
    body = model.backbone
    return Parts(body.embeddings, [[_block(layer)] for layer in body.layers], body.norm_f, take(model, "lm_head"))


def _block(layer: nn.Module) -> Block:
    if layer.block_type == "M":
        return _mamba_block(layer.norm, layer.mixer)
    if layer.block_type == "*":
        return attention_block(layer.norm, layer.mixer, rope=None)
    return feed_forward_block(layer.norm, layer.mixer)


def _mamba_block(norm: nn.RMSNorm, module: nn.Module) -> Block:
    inner = module.intermediate_size
    # In Mamba's own terms a row is the gate, x, B, C and dt. They act as values, keys and queries.
    columns = Columns(
        gate=0,
        channels=inner,
        v=inner,
        k=2 * inner,
        q=2 * inner + module.n_groups * module.ssm_state_size,
        dt=inner + module.conv_dim,
    )
    recurrence = Recurrence(
        module.n_groups,
        module.num_heads,
        module.ssm_state_size,
        module.head_dim,
        columns,
        *convolution(module.conv1d),
        a_log=module.A_log,
        dt_bias=module.dt_bias,
        output_weight=module.D,
        dt_limits=(float(module.time_step_limit[0]), float(module.time_step_limit[1])),
    )
    return Block(norm, take(module, "in_proj"), recurrence, _AfterNorm(module.norm, take(module, "out_proj")))
