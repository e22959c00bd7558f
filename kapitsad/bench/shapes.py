"""The dimensions of published 4-bit models, for measuring with random weights."""

from typing import Any

_QUANTIZED = {"quantization": {"group_size": 64, "bits": 4, "mode": "affine"}}
_QWEN3_5 = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 4,
    "head_dim": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}


def _hybrid(family: str, **dimensions: int) -> dict[str, Any]:
    return {"model_type": family, "text_config": _QWEN3_5 | dimensions, **_QUANTIZED}


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-8b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": False,
        **_QUANTIZED,
    },
    "4b": _hybrid("qwen3_5", hidden_size=2560, intermediate_size=9216, num_hidden_layers=32, tie_word_embeddings=True),
    "27b": _hybrid(
        "qwen3_5",
        hidden_size=5120,
        intermediate_size=17408,
        num_hidden_layers=64,
        num_attention_heads=24,
        linear_num_value_heads=48,
    ),
    "35b": _hybrid(
        "qwen3_5_moe",
        hidden_size=2048,
        num_hidden_layers=40,
        num_key_value_heads=2,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
}
