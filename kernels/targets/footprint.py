"""Upper bounds on a target's memory, which admission relies on."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.fused.pages import PAGE_TOKENS
from kapitsad.kernels.layers.attention import Attention
from kapitsad.kernels.layers.kv import GROWTH_TOKENS, SPARE_SHARE, quantization_group
from kapitsad.kernels.layers.linear import UNPACKED_ROWS, Quantized
from kapitsad.kernels.layers.recurrence import PREFILL_CHUNK, STEP_PADDING, Recurrence
from kapitsad.kernels.plan import MAX_TREE_ROWS, Footprint
from kapitsad.kernels.targets.blocks import Block, Parts

_FEED_FORWARD_SIZES = ("intermediate_size", "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
_LAYERS_IN_FLIGHT = 4
"""Whose scratch is held at once: those queued or running, and those finished but not yet released."""


def footprint(parts: Parts, text_config: Mapping[str, Any], weights_bytes: int) -> Footprint:
    item_bytes, hidden_size = parts.norm.weight.itemsize, parts.norm.weight.size
    attentions = [block.mixer for block in parts.blocks if isinstance(block.mixer, Attention)]
    recurrences = [block.mixer for block in parts.blocks if isinstance(block.mixer, Recurrence)]

    kv_bytes = [_kv_bytes(attention, item_bytes) for attention in attentions]
    # One layer's history at a time is held twice: while it grows, or while a prompt's slice reads it out of its pages.
    token_bytes = math.ceil((sum(kv_bytes) + max(kv_bytes, default=0)) * (1 + SPARE_SHARE))
    recent_bytes = sum(PAGE_TOKENS * 2 * a.num_kv_heads * a.head_size * item_bytes for a in attentions)
    checkpoint_bytes = sum(array.nbytes for r in recurrences for array in r.new_cache().arrays())
    step_bytes = sum(_step_bytes(recurrence, item_bytes) for recurrence in recurrences)

    expert_width = text_config.get("num_experts_per_tok", 0) * (
        text_config.get("moe_intermediate_size", 0) + hidden_size
    )
    shared_width = max(text_config.get(name) or 0 for name in _FEED_FORWARD_SIZES)
    mixer_bytes = [6 * (a.num_heads + a.num_kv_heads) * a.head_size * item_bytes for a in attentions]
    mixer_bytes += [
        3 * _step_bytes(r, item_bytes) + 12 * r.num_value_heads * PREFILL_CHUNK.num_rows for r in recurrences
    ]
    layer_bytes = max(mixer_bytes) + (6 * hidden_size + 4 * (expert_width + shared_width)) * item_bytes
    queued_bytes = 0
    if is_on_gpu():  # where the host can queue a narrow pass whole
        queued_bytes = MAX_TREE_ROWS * len(parts.layers) * layer_bytes // 2
    if mx.cuda.is_available():  # where wide passes unpack their weights
        layer_bytes += max(map(_unpacked_size, parts.layers)) * item_bytes // UNPACKED_ROWS
    # A pass makes the next of each of these before it lets go of the last. A seat and its spare room take no more.
    replaced_bytes = 2 * (recent_bytes + checkpoint_bytes + MAX_TREE_ROWS * step_bytes)
    return Footprint(
        weights_bytes=weights_bytes,
        token_bytes=token_bytes,
        sequence_bytes=GROWTH_TOKENS * token_bytes + replaced_bytes + queued_bytes,
        checkpoint_bytes=checkpoint_bytes,
        row_bytes=_LAYERS_IN_FLIGHT * layer_bytes,
        row_token_bytes=max((_score_bytes(attention, item_bytes) for attention in attentions), default=0),
    )


def _unpacked_size(layer: Sequence[Block]) -> int:
    projections = [own for block in layer for own in (block.enter, block.leave)]
    return sum(own.scales.size * own.group_size for own in projections if isinstance(own, Quantized))


def _kv_bytes(attention: Attention, item_bytes: int) -> int:
    size = attention.head_size
    if attention.kv_bits is None:
        return 2 * attention.num_kv_heads * size * item_bytes
    return (
        2 * attention.num_kv_heads * (size * attention.kv_bits // 8 + 2 * item_bytes * size // quantization_group(size))
    )


def _step_bytes(recurrence: Recurrence, item_bytes: int) -> int:
    step_size = recurrence.key_size + recurrence.value_size + STEP_PADDING
    return recurrence.num_value_heads * step_size * 4 + recurrence.conv_bias.size * item_bytes


def _score_bytes(attention: Attention, item_bytes: int) -> int:
    is_fused = is_on_gpu() and attention.head_size in (64, 128) and item_bytes == 2 and attention.kv_bits is None
    mask_bytes = 8
    return mask_bytes if is_fused else mask_bytes + _LAYERS_IN_FLIGHT * attention.num_heads * item_bytes
