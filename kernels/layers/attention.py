"""Attention over trees, in built-in operations: a row reads its sequence's history, its ancestors and itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kapitsad.kernels.layers.batch import Batch
from kapitsad.kernels.layers.kv import KvCache, Recent, quantization_group
from kapitsad.kernels.layers.rope import rotate
from kapitsad.kernels.layers.tree import Span


class Heads(NamedTuple):
    queries: mx.array
    """[rows, heads, 1, head size], as are any gates."""
    keys_values: mx.array
    """[rows, 2, KV heads, head size]"""
    gates: mx.array | None


@dataclass(eq=False)
class Attention:
    """Turns each row's projected queries, keys and values, side by side, into its attention output."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Any = None
    q_norm: Any = None
    k_norm: Any = None
    is_gated: bool = False
    """Each head's query is followed by a gate for its output."""
    window_tokens: int | None = None
    kv_bits: int | None = None

    def new_cache(self) -> KvCache:
        return KvCache(self.kv_bits)

    def run(self, projected: mx.array, spans: Sequence[Span], batch: Batch, slot: int) -> list[mx.array]:
        """The outputs of these spans, given the whole pass's rows."""
        heads, outputs = self.split(projected, batch), []
        for span in spans:
            cache: KvCache = batch.cache(span, slot)
            own_rows = batch.cut(heads.keys_values, span).transpose(1, 2, 0, 3)
            cache.flush(span.path)
            cache.write(span.num_tokens, own_rows)
            if not span.tree.is_chain:
                cache.recent = Recent(own_rows, span.num_tokens)
            outputs.append(self.attend(heads, cache.parts, span, batch))
        return outputs

    def split(self, projected: mx.array, batch: Batch) -> Heads:
        num_rows, size, gates = batch.num_rows, self.head_size, None
        num_query_parts = self.num_heads * (1 + self.is_gated)
        heads = projected.reshape(num_rows, -1, 1, size)  # rows on the batch axis, where each has its own position
        queries, keys, values = mx.split(heads, [num_query_parts, num_query_parts + self.num_kv_heads], axis=1)
        if self.is_gated:
            queries, gates = queries[:, 0::2], queries[:, 1::2]
        if self.q_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        if self.rope is not None:
            queries, keys = rotate(self.rope, queries, batch), rotate(self.rope, keys, batch)
        keys_values = mx.concatenate([keys, values], axis=1).reshape(num_rows, 2, self.num_kv_heads, size)
        return Heads(queries, keys_values, gates)

    def attend(self, heads: Heads, parts: Sequence[mx.array], span: Span, batch: Batch) -> mx.array:
        """`parts` is laid out as a cache's, and holds the span's own rows after its history."""
        output = self._attend(batch.cut(heads.queries, span).transpose(2, 1, 0, 3), parts, span, batch)
        output = output.transpose(2, 1, 0, 3)
        if heads.gates is not None:
            output = output * mx.sigmoid(batch.cut(heads.gates, span))
        return output.reshape(span.tree.num_rows, -1)

    def _attend(self, queries: mx.array, parts: Sequence[mx.array], span: Span, batch: Batch) -> mx.array:
        """`queries` and the result are [1, heads, rows, head size]."""
        scale = self.head_size**-0.5
        if self.kv_bits is None:
            start, end = _first_visible(span, self.window_tokens), span.num_tokens + span.tree.num_rows
            buffer = parts[0]
            mask: mx.array | str | None = None
            if span.tree.num_rows > 1:
                is_causal = span.tree.is_chain and self.window_tokens is None
                if not span.is_prefill and mx.cuda.is_available():  # cuDNN plans every new length afresh
                    is_causal, end = False, buffer.shape[2]
                mask = "causal" if is_causal else batch.shared(_mask, span, self.window_tokens, start, end)
            seen = buffer[:1, :, start:end], buffer[1:, :, start:end]
            return mx.fast.scaled_dot_product_attention(queries, *seen, scale=scale, mask=mask)

        # A quantized product would copy a slice, so it reads the whole buffer. The heads that share a KV head become
        # rows of one product, which reads it once.
        keys, values = ([part[i : i + 1] for part in parts] for i in range(2))
        layout = quantization_group(self.head_size), self.kv_bits
        grouped = (queries * scale).reshape(1, self.num_kv_heads, -1, self.head_size)
        scores = mx.quantized_matmul(grouped, keys[0], keys[1], keys[2], True, *layout)
        visible = batch.shared(_mask, span, self.window_tokens, 0, keys[0].shape[2])
        weights = mx.softmax(mx.where(visible, scores.reshape(-1, *visible.shape), -mx.inf), axis=-1, precise=True)
        output = mx.quantized_matmul(weights.reshape(scores.shape), values[0], values[1], values[2], False, *layout)
        return output.reshape(queries.shape)


def _first_visible(span: Span, window_tokens: int | None) -> int:
    return 0 if window_tokens is None else max(0, span.num_tokens + 1 - window_tokens)


def _mask(span: Span, window_tokens: int | None, start: int, end: int) -> mx.array:
    """[rows, end - start]: which of these positions in the buffer each row reads."""
    tree, before = span.tree, span.num_tokens - start
    after = end - span.num_tokens - tree.num_rows
    mask = mx.concatenate(
        [
            mx.ones((tree.num_rows, before), mx.bool_),
            mx.array(tree.ancestry, mx.bool_),
            mx.zeros((tree.num_rows, after), mx.bool_),
        ],
        axis=1,
    )
    if window_tokens is None:
        return mask
    key_depths = np.concatenate([np.arange(-before, 0), tree.depths, np.zeros(after)]).astype(np.int32)
    return mask & (mx.array(tree.depths - window_tokens)[:, None] < mx.array(key_depths))
