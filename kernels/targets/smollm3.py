"""SmolLM3 for the CPU's kernels: Llama, with no RoPE in some layers. Elsewhere it is a generic target."""

import mlx.core as mx
from mlx import nn
from mlx_lm.models.smollm3 import NoPE

from kapitsad.kernels.layers.attention import Attention
from kapitsad.kernels.state import Arrays
from kapitsad.kernels.targets import llama
from kapitsad.kernels.targets.blocks import Parts
from kapitsad.kernels.targets.decoder import DecoderTarget
from kapitsad.kernels.targets.state import DecoderState

_HALVES = ("keys", "values")


def assemble(model: nn.Module) -> Parts:
    ropes = [layer.self_attn.rope for layer in model.layers]
    shared = next((rope for rope in ropes if not isinstance(rope, NoPE)), None)
    parts = llama.assemble(model)
    for layer, rope in zip(parts.layers, ropes, strict=True):
        assert isinstance(layer[0].mixer, Attention)
        layer[0].mixer.rope = None if isinstance(rope, NoPE) else shared
    return parts


class _State(DecoderState):
    def history(self, num_tokens: int, start: int = 0) -> Arrays:
        return {
            name.replace("kv", half): both[index : index + 1]
            for name, both in super().history(num_tokens, start).items()
            for index, half in enumerate(_HALVES)
        }


class SmolLm3Target(DecoderTarget):
    """Its histories have a generic target's names and shapes, so that either can read the other's stored prefixes."""

    def new_state(self, num_tokens: int = 0, arrays: Arrays | None = None) -> DecoderState:
        given = arrays or {}
        slots = {name.partition(".")[0] for name in given}
        joined = {f"{slot}.kv": mx.concatenate([given[f"{slot}.{half}"] for half in _HALVES]) for slot in slots}
        return _State(self._mixers, num_tokens, joined)
