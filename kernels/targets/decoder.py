"""The segment pass, for every family whose layers we assemble ourselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.layers.batch import Batch
from kapitsad.kernels.layers.tree import Tree
from kapitsad.kernels.plan import Capabilities, Footprint
from kapitsad.kernels.state import Arrays
from kapitsad.kernels.targets.base import PassOutput, Rows
from kapitsad.kernels.targets.blocks import Parts
from kapitsad.kernels.targets.stages import Stage, cut_stages
from kapitsad.kernels.targets.state import DecoderState

MAX_COMPILED_ROWS = 64
"""A stage is compiled for each number of rows, and for nothing else. Wider passes hide the host's time anyway."""
_EARLY_SLOTS = (1, 7, 23)
"""After these mixers the device is set to work, while the host builds the rest of the pass."""


class DecoderTarget:
    capabilities = Capabilities()

    def __init__(self, parts: Parts, config: Mapping[str, Any], footprint: Footprint) -> None:
        text_config = config.get("text_config", config)
        self.config = config
        self.vocab_size: int = parts.embedding.weight.shape[0]
        self.hidden_size: int = parts.norm.weight.shape[0]
        self.num_layers = len(parts.layers)
        self.max_context_tokens = max_context_tokens(text_config)
        self.dtype: mx.Dtype = parts.norm.weight.dtype
        self.is_quantized = bool(config.get("quantization"))
        self.fused_rows = parts.fused_rows
        self.footprint = footprint
        self._parts = parts
        self._is_overlapped = is_on_gpu()
        self._mixers = [block.mixer for block in parts.blocks if block.mixer]
        self._stages: dict[tuple[int, ...], list[tuple[Stage, Stage]]] = {}

    def new_state(self, num_tokens: int = 0, arrays: Arrays | None = None) -> DecoderState:
        return DecoderState([mixer.new_cache() for mixer in self._mixers], num_tokens, arrays or {})

    def forward(self, tokens: mx.array, segments: Sequence[Rows], taps: Sequence[int] = ()) -> PassOutput:
        batch = _begin(segments, tokens.size)
        num_rows = batch.spans[-1].rows.stop
        tapped_layers = tuple(sorted(set(taps)))
        if tapped_layers not in self._stages:
            self._stages[tapped_layers] = [(s, mx.compile(s)) for s in cut_stages(self._parts, tapped_layers)]
        is_narrow = batch.num_rows <= MAX_COMPILED_ROWS

        x = y = queued = self.embed(tokens)
        tapped = []
        for slot, (stage, compiled) in enumerate(self._stages[tapped_layers]):
            x, y, *streams = (compiled if is_narrow else stage)(x, y)
            tapped += streams
            if slot < len(self._mixers):
                y = self._mixers[slot](y, batch, slot)
                if is_narrow and self._is_overlapped and slot in _EARLY_SLOTS:
                    mx.async_eval(y)
                elif not is_narrow and slot + 1 < len(self._mixers):  # the last mixer's output may never be needed
                    # MLX allocates as it queues, so the host stays only a layer ahead of the device.
                    mx.async_eval(y, [batch.cache(span, slot).arrays() for span in batch.spans])
                    mx.eval(queued)
                    queued = y

        wanted = [
            row
            for span, segment in zip(batch.spans, segments, strict=True)
            for row in range(span.rows.stop - segment.num_logit_rows, span.rows.stop)
        ]
        logits = None
        if len(wanted) == num_rows:  # the head keeps the padding, since it too may be cheaper at that width
            logits = self.head(y)[:num_rows]
        elif wanted:
            logits = self.head(y[mx.array(wanted)])
        if not taps:
            return PassOutput(logits, None)
        return PassOutput(logits, mx.concatenate([tapped[tapped_layers.index(i)] for i in taps], axis=-1)[:num_rows])

    def embed(self, tokens: mx.array) -> mx.array:
        embedded: mx.array = self._parts.embedding(tokens).astype(self.dtype)
        return embedded

    def head(self, hidden: mx.array) -> mx.array:
        return self._parts.head(hidden)


def _begin(segments: Sequence[Rows], num_rows: int) -> Batch:
    trees = [Tree(segment.parents) for segment in segments]
    if not 0 < sum(tree.num_rows for tree in trees) <= num_rows:
        raise ValueError(f"{num_rows} tokens do not fill segments of {[tree.num_rows for tree in trees]} rows")
    if any(segment.is_prefill and not tree.is_chain for segment, tree in zip(segments, trees, strict=True)):
        raise ValueError("a prefill segment cannot branch")
    spans, caches, first_row = [], [], 0
    for segment, tree in zip(segments, trees, strict=True):
        assert isinstance(segment.state, DecoderState)
        spans.append(segment.state.begin(tree, first_row, segment.is_prefill))
        caches.append(segment.state.caches)
        first_row += tree.num_rows
    return Batch(spans, caches, num_rows)


def max_context_tokens(config: Mapping[str, Any]) -> int:
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    limit = config.get("max_position_embeddings") or 32768
    if "yarn" in (scaling.get("type") or scaling.get("rope_type") or ""):  # these configs often keep the old limit
        limit = max(limit, scaling["factor"] * scaling.get("original_max_position_embeddings", 0))
    return int(limit)
