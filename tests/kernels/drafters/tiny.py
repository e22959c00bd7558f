"""Tiny random block drafters, saved under the published tensor names. Every tensor is random, norms included."""

import json

import mlx.core as mx
import numpy as np

from kapitsad.kernels.plan import LEAF, DraftRequest

HIDDEN, VOCAB, WINDOW, BLOCK, MASK = 64, 320, 24, 8, 300
_BASE = {
    "model_type": "qwen3",
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 8192,
    "num_target_layers": 0,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": WINDOW,
    "block_size": BLOCK,
}
_INNER = {"mask_token_id": MASK, "target_layer_ids": [0, 1]}
_CONVOLUTIONS = {"conv_kernel_size": 2, "conv_group_size": 16}
LILICORR = {
    "lilicorr_candidate_topk": 8,
    "lilicorr_hidden_size": 32,
    "lilicorr_num_layers": 2,
    "lilicorr_num_heads": 4,
    "lilicorr_mlp_ratio": 2.0,
    "lilicorr_factor_dim": 24,
    "lilicorr_vector_eps": 1e-4,
    "lilicorr_logit_scale": 8.0,
}
KINDS = {
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "layer_types": ["sliding_attention", "full_attention"],
        "dflash_config": _INNER,
    },
    "dflash2": {
        "architectures": ["DFlash2DraftModel"],
        "is_causal": False,
        "dflash_config": {**_INNER, **_CONVOLUTIONS, "selector_rank": 32, "selector_top_k": 16},
    },
    "dspark": {
        "architectures": ["Qwen3DSparkModel"],
        "attention_sink_bias": True,
        "markov_rank": 32,
        "has_embed_tokens": True,
        "has_lm_head": False,
        "enable_confidence_head": False,
        "sample_from_anchor": False,
        **_INNER,
        "dflash_config": {**_INNER, "causal": True, "use_swa": True, "swa_window_size": WINDOW},
    },
    "lilicorr": {
        "architectures": ["LiLiCorrDraftModel"],
        "attention_sink_bias": True,
        "dflash_config": {**_INNER, **_CONVOLUTIONS, **LILICORR, "causal": False, "projector_type": "lilicorr"},
    },
}


def tiny_config(kind, **overrides):
    return {**_BASE, **KINDS[kind], **overrides}


def tiny_tensors(config, seed=0):
    c = config | config["dflash_config"]
    size, mlp, vocab, head = c["hidden_size"], c["intermediate_size"], c["vocab_size"], c["head_dim"]
    queries, keys = c["num_attention_heads"] * head, c["num_key_value_heads"] * head
    shapes = {"fc.weight": (size, len(c["target_layer_ids"]) * size), "hidden_norm.weight": (size,)}
    shapes["norm.weight"] = (size,)
    layer = {
        "input_layernorm.weight": (size,),
        "post_attention_layernorm.weight": (size,),
        "self_attn.q_proj.weight": (queries, size),
        "self_attn.k_proj.weight": (keys, size),
        "self_attn.v_proj.weight": (keys, size),
        "self_attn.o_proj.weight": (size, queries),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        "mlp.gate_proj.weight": (mlp, size),
        "mlp.up_proj.weight": (mlp, size),
        "mlp.down_proj.weight": (size, mlp),
    }
    if c.get("attention_sink_bias"):
        layer["self_attn.attention_sink_bias"] = (c["num_attention_heads"],)
    for name in ("attention_conv", "mlp_conv") if "conv_kernel_size" in c else ():
        layer[f"{name}.base_kernel"] = (2, c["conv_kernel_size"], size)
        layer[f"{name}.kernel_projection.weight"] = (2 * c["conv_kernel_size"] * size // c["conv_group_size"], size)
    shapes |= {f"layers.{i}.{name}": shape for i in range(c["num_hidden_layers"]) for name, shape in layer.items()}
    if rank := c.get("selector_rank"):
        shapes |= {f"candidate_selector.{side}_codebook": (vocab, rank) for side in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = (rank, size)
    draft_vocab = c.get("draft_vocab_size") or vocab
    if rank := c.get("markov_rank"):
        shapes |= {"markov_head.markov_w1.weight": (vocab, rank), "markov_head.markov_w2.weight": (draft_vocab, rank)}
    if c.get("has_embed_tokens"):
        shapes["embed_tokens.weight"] = (vocab, size)
    if c.get("has_lm_head"):
        shapes["lm_head.weight"] = (draft_vocab, size)
    if "lilicorr_num_layers" in c:
        shapes |= {f"lilicorr.{name}": shape for name, shape in _lilicorr_shapes(c).items()}

    rng = np.random.default_rng(seed)
    tensors = {name: mx.array(_draw(rng, name, shape), mx.float32) for name, shape in shapes.items()}
    if draft_vocab != vocab:
        kept = np.sort(rng.choice(vocab, draft_vocab, replace=False))
        tensors |= {"d2t": mx.array(kept - np.arange(draft_vocab)), "t2d": mx.array(np.isin(np.arange(vocab), kept))}
    return tensors


def _lilicorr_shapes(c):
    hidden, heads, factor = c["hidden_size"], c["lilicorr_num_heads"], c["lilicorr_factor_dim"]
    size = c["lilicorr_hidden_size"] or hidden
    linears = {"pass_hidden_proj": (size, hidden), "context_proj": (size, hidden)}
    linears |= {"token_proj": (size, hidden)} if size != hidden else {}
    linears |= {"feature_mlp.up_proj": (size, 5), "feature_mlp.down_proj": (size, size)}
    linears |= {"factor_input_proj": (size, 3 * size)}
    linears |= {f"{name}_head": (factor, size) for name in ("in", "out", "anchor_out")}
    shapes = {
        "feature_norm.weight": (5,),
        "feature_norm.bias": (5,),
        "output_norm.weight": (size,),
        "anchor_norm.weight": (size,),
        "slot_embedding": (1, 1, c["block_size"] - 1, 1, size),
        "rank_embedding": (1, 1, 1, c["lilicorr_candidate_topk"], size),
        "relative_slot_bias": (heads, 2 * c["block_size"] - 1),
        "same_slot_bias": (heads,),
    }
    for layer in (f"layers.{i}" for i in range(c["lilicorr_num_layers"])):
        shapes |= {f"{layer}.attn.in_proj_weight": (3 * size, size), f"{layer}.attn.in_proj_bias": (3 * size,)}
        shapes |= {f"{layer}.{name}_norm.weight": (size,) for name in ("attn", "mlp")}
        linears |= {f"{layer}.attn.out_proj": (size, size)}
        linears |= {f"{layer}.mlp.up_proj": (2 * size, size), f"{layer}.mlp.down_proj": (size, 2 * size)}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _draw(rng, name, shape):
    noise = rng.normal(size=shape)
    if name.endswith("norm.weight"):
        return 1 + 0.3 * noise
    is_product = name.endswith("weight") and "markov" not in name
    return noise * (shape[-1] ** -0.5 if is_product else 2 if "sink" in name else 0.5)


def save_drafter(folder, config, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), tiny_tensors(config) if tensors is None else tensors)
    return folder


def draft_one(drafter, state, anchor, max_depth=31, **request):
    return drafter.draft([state], [DraftRequest(0, (), anchor, max_depth, **request)], 0.0)[0]


def walk(lattice, choose):
    """Yield each node's (tokens, log q, chosen token) along the path that `choose(log_q) -> child` picks."""
    node = 0
    while node != LEAF:
        child = choose(lattice.log_q[node])
        yield lattice.tokens[node], lattice.log_q[node], int(lattice.tokens[node, child])
        node = lattice.nodes[node, child]


def assert_same_lattice(actual, expected, atol=2e-4):
    """Every path has the same children and scores in both. Rounding may list two nearly tied children either way."""

    def children(lattice, node):
        own = zip(lattice.tokens[node].tolist(), lattice.log_q[node], lattice.nodes[node].tolist(), strict=True)
        return {token: (log_q, child) for token, log_q, child in own if log_q > -np.inf}

    assert actual.tokens.shape == expected.tokens.shape
    pairs = {(0, 0)}
    while pairs:
        deeper = set()
        for node, expected_node in pairs:
            ours, theirs = children(actual, node), children(expected, expected_node)
            assert ours.keys() == theirs.keys()
            for token, (log_q, child) in ours.items():
                expected_log_q, expected_child = theirs[token]
                assert abs(log_q - expected_log_q) <= atol
                assert (child == LEAF) == (expected_child == LEAF)
                deeper.add((child, expected_child))
        pairs = deeper - {(LEAF, LEAF)}
