"""Qwen3.5, 3.6 and 3.8, dense or with experts: Gated DeltaNet in most layers, gated attention in the rest."""

import mlx.core as mx
from mlx import nn

from kapitsad.kernels.layers.linear import Opaque
from kapitsad.kernels.layers.recurrence import Columns, Recurrence
from kapitsad.kernels.targets.blocks import (
    Block,
    Parts,
    attention_block,
    convolution,
    feed_forward_block,
    output_head,
    take,
)


def assemble(model: nn.Module) -> Parts:
    text, body = model.language_model, model.language_model.model
    rope = next((layer.self_attn.rope for layer in body.layers if not layer.is_linear), None)
    layers = [
        [
            _delta_net_block(layer.input_layernorm, layer.linear_attn)
            if layer.is_linear
            else attention_block(layer.input_layernorm, layer.self_attn, rope, is_gated=True),
            feed_forward_block(layer.post_attention_layernorm, layer.mlp),
        ]
        for layer in body.layers
    ]
    return Parts(body.embed_tokens, layers, body.norm, output_head(text, body.embed_tokens))


def _delta_net_block(norm: nn.RMSNorm, module: nn.Module) -> Block:
    beta = module.conv_dim + module.value_dim
    columns = Columns(
        channels=0,
        q=0,
        k=module.key_dim,
        v=2 * module.key_dim,
        gate=module.conv_dim,
        beta=beta,
        dt=beta + module.num_v_heads,
    )
    recurrence = Recurrence(
        module.num_k_heads,
        module.num_v_heads,
        module.head_k_dim,
        module.head_v_dim,
        columns,
        *convolution(module.conv1d),
        a_log=module.A_log,
        dt_bias=module.dt_bias,
        output_weight=module.norm.weight,
        norm_epsilon=module.norm.eps,
    )
    enter = take(module, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", padded=True)
    leave, group = take(module, "out_proj"), module.sharding_group
    whole_leave = leave if group is None else Opaque(lambda x: mx.distributed.all_sum(leave(x), group=group))
    return Block(norm, enter, recurrence, whole_leave)
