"""Each block drafter against an independent implementation, in cycles with a real target.

An oracle is given the taps of the whole accepted text from one plain prefill, so it shares no bookkeeping with ours.
"""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from kapitsad.kernels import plan
from kapitsad.kernels.drafters.load import load_drafter
from kapitsad.kernels.runner import Runner
from kapitsad.kernels.targets.base import Rows
from tests.kernels.drafters.tiny import BLOCK, LILICORR, MASK, VOCAB, WINDOW, save_drafter, tiny_config, walk

ATOL = 1e-3  # in log q; the two sides round RoPE's angles differently
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64}
DFLASH2 = tiny_config("dflash2")["dflash_config"]
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 4.0}


def cycles(target, drafter, rng, max_depth=31):
    """Yield (taps of the text so far, anchor, lattice), accepting a random branch of a random tree each time."""
    runner = Runner(target, drafter)
    text = []
    plan.verify(runner, plan.Plan([plan.Open(0)]))
    for size in (3, 40, 190):  # the cycles then cross the end of the first buffer
        chunk = rng.integers(VOCAB, size=size).tolist()
        plan.verify(runner, plan.Plan(segments=[plan.Segment(0, chunk, range(-1, size - 1), is_prefill=True)]))
        text += chunk
    path = ()
    for num_rows in (32, 8, 1, 32, 16, 32, 32):
        anchor = int(rng.integers(VOCAB))
        lattice = runner.draft(plan.DraftPlan([], [plan.DraftRequest(0, path, anchor, max_depth)], 0.0)).lattices[0]
        whole = Rows(target.new_state(), range(-1, len(text) - 1), 0, is_prefill=True)
        yield target.forward(mx.array(text), [whole], drafter.taps).taps[None], anchor, lattice

        tokens = [anchor, *rng.integers(VOCAB, size=num_rows - 1).tolist()]
        parents = [-1, *(int(rng.integers(max(row - 3, 0), row)) for row in range(1, num_rows))]
        plan.verify(runner, plan.Plan(segments=[plan.Segment(0, tokens, parents)]))
        path = plan.paths_of(parents)[-1]
        text += [tokens[row] for row in path]


def log_softmax(scores):
    scores = np.array(scores, np.float64)
    return scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)


def random_walk(lattice, rng):
    return list(walk(lattice, lambda log_q: rng.integers(len(log_q))))


def assert_are_best(tokens, logits):
    np.testing.assert_allclose(logits[tokens], np.sort(logits)[::-1][: len(tokens)], atol=ATOL)


def load_both(tmp_path, monkeypatch, target, config):
    model_mlx = pytest.importorskip("dflash.model_mlx")
    folder = save_drafter(tmp_path, config)
    monkeypatch.setattr(model_mlx, "snapshot_download", lambda *args, **kwargs: folder)
    lender = SimpleNamespace(embed_tokens=target.embed, lm_head=lambda hidden: target.head(hidden[0])[None])
    return load_drafter(folder, target, folder), model_mlx.load_draft("").bind(lender)


@pytest.mark.parametrize(
    ("overrides", "max_depth", "num_rows"),
    [
        ({}, 31, BLOCK),
        ({"block_size": 16}, 31, 16),
        ({"block_size": 16}, 7, 8),
        ({"rope_parameters": YARN, "layer_types": ["full_attention"] * 2, "is_causal": True}, 31, BLOCK),
        ({"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [1, 0], **SCALED}}, 31, BLOCK),
    ],
)
def test_dflash_matches_the_authors_code(tmp_path, monkeypatch, target, overrides, max_depth, num_rows):
    drafter, oracle = load_both(tmp_path, monkeypatch, target, tiny_config("dflash", **overrides))
    rng = np.random.default_rng(0)
    for taps, anchor, lattice in cycles(target, drafter, rng, max_depth):
        logits = np.array(oracle(mx.array([[anchor] + [MASK] * (num_rows - 1)]), taps, oracle.make_cache(), 1)[0])
        for slot_logits, (tokens, log_q, _) in zip(logits, random_walk(lattice, rng), strict=True):
            assert_are_best(tokens, slot_logits)
            np.testing.assert_allclose(log_q, log_softmax(slot_logits[tokens]), atol=ATOL)


@pytest.mark.parametrize("overrides", [{}, {"dflash_config": {**DFLASH2, "conv_kernel_size": 3, "selector_top_k": 5}}])
def test_dflash2_matches_the_authors_code_along_its_sampled_paths(tmp_path, monkeypatch, target, overrides):
    drafter, oracle = load_both(tmp_path, monkeypatch, target, tiny_config("dflash2", **overrides))
    mx.random.seed(0)
    for taps, anchor, lattice in cycles(target, drafter, np.random.default_rng(0)):
        block = mx.array([[anchor] + [MASK] * (BLOCK - 1)])
        proposal = (part[0].tolist() for part in oracle.propose(block, taps, oracle.make_cache(), 1.0, 1))
        node = 0
        for drawn, candidates, q in zip(*proposal, strict=True):
            ours = dict(zip(lattice.tokens[node].tolist(), lattice.log_q[node], strict=True))
            np.testing.assert_allclose([ours[token] for token in candidates], np.log(q), atol=ATOL)
            node = lattice.nodes[node, list(ours).index(drawn)]
        assert node == plan.LEAF


@pytest.mark.optional
@pytest.mark.parametrize(
    "overrides",
    [{}, {"sample_from_anchor": True}, {"has_lm_head": True, "draft_vocab_size": 100}, {"rope_is_neox_style": False}],
)
def test_dspark_matches_mlx_dspark(tmp_path, target, overrides):
    config = tiny_config("dspark", **overrides)
    folder = save_drafter(tmp_path, config)
    oracle, _ = pytest.importorskip("mlx_dspark.load").load_drafter(str(folder), quantize=False)
    oracle.bind_lm_head(target.head)
    head_tokens = oracle.to_target_ids(mx.arange(config.get("draft_vocab_size", VOCAB))).tolist()
    rng = np.random.default_rng(0)
    for taps, previous, lattice in cycles(target, load_drafter(folder, target, folder), rng):
        caches = oracle.make_ctx_cache()
        oracle.update_context(taps, 0, caches)
        hidden = oracle.backbone(oracle.embed(mx.array([[previous] + [MASK] * (BLOCK - 1)])), taps.shape[1], caches)
        log_probs = log_softmax(oracle.compute_logits(oracle.head_slice(hidden, BLOCK)[0]))
        for slot_log_probs, (tokens, log_q, chosen) in zip(log_probs, random_walk(lattice, rng), strict=True):
            ids = [head_tokens.index(token) for token in tokens]
            assert_are_best(ids, slot_log_probs)
            slot_log_probs[ids] += np.array(oracle.markov_head.step_bias(mx.array([previous]))[0])[ids]
            np.testing.assert_allclose(log_q, log_softmax(slot_log_probs)[ids], atol=ATOL)
            previous = chosen


@pytest.mark.optional
@pytest.mark.parametrize("head_size", [32, 0])
@pytest.mark.parametrize("saved_by_oracle", [False, True])
def test_lilicorr_matches_modelopt(tmp_path, monkeypatch, target, head_size, saved_by_oracle):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    torch = pytest.importorskip("torch")
    modeling = pytest.importorskip("modelopt.torch.speculative.plugins.modeling_lilicorr")
    from transformers import Qwen3Config

    def to_torch(array):
        return torch.from_numpy(np.array(array))

    config = tiny_config("lilicorr")
    config["dflash_config"] = config["dflash_config"] | {"lilicorr_hidden_size": head_size}
    folder = save_drafter(tmp_path / "published", config)
    # ModelOpt takes its window from the caller's mask.
    oracle_config = Qwen3Config(**config | config["dflash_config"] | {"layer_types": ["full_attention"] * 2})
    oracle_config._attn_implementation = "sdpa"
    oracle = modeling.LiLiCorrModule(oracle_config).eval().requires_grad_(False)
    names = {"feature_mlp.up_proj": "feature_mlp.1", "feature_mlp.down_proj": "feature_mlp.3"}
    names |= {"feature_norm": "feature_mlp.0", "mlp.up_proj": "mlp.0", "mlp.down_proj": "mlp.2"}
    tensors = mx.load(str(folder / "model.safetensors"))
    for old, new in names.items():
        tensors = {(n.replace(old, new) if n.startswith("lilicorr") else n): t for n, t in tensors.items()}
    oracle.load_state_dict({name: to_torch(tensor) for name, tensor in tensors.items()})
    if saved_by_oracle:
        folder = save_drafter(tmp_path / "modelopt", config, tensors)
    embedding = to_torch(target.embed(mx.arange(VOCAB)))

    rng = np.random.default_rng(0)
    for taps, anchor, lattice in cycles(target, load_drafter(folder, target, folder), rng):
        positions = torch.arange(taps.shape[1] + BLOCK)
        mask = torch.where(positions[-BLOCK:, None] - positions < WINDOW, 0.0, -torch.inf)[None, None]
        hidden = oracle(embedding[[anchor] + [MASK] * (BLOCK - 1)][None], to_torch(taps), positions[None], mask)[:, 1:]
        log_probs = to_torch(target.head(mx.array(hidden[0].numpy()))).log_softmax(-1)
        best = log_probs.topk(LILICORR["lilicorr_candidate_topk"])
        first, pairs = oracle.score_lattice(
            candidate_token_ids=best.indices[None, None],
            candidate_log_probs=best.values[None, None],
            pass_hidden=hidden[None],
            embed_tokens=lambda ids: embedding[ids],
            target_hidden=to_torch(taps),
            anchor_positions=positions[None, -BLOCK : 1 - BLOCK],
        )
        cosines = first[0, 0]
        for slot, (tokens, log_q, chosen) in enumerate(random_walk(lattice, rng)):
            assert tokens.tolist() == best.indices[slot].tolist()
            expected = (LILICORR["lilicorr_logit_scale"] * cosines).log_softmax(-1) + best.values[slot].logsumexp(-1)
            np.testing.assert_allclose(log_q, expected.numpy(), atol=ATOL)
            if slot < BLOCK - 2:
                cosines = pairs[0, 0, slot, tokens.tolist().index(chosen)]
        assert slot == BLOCK - 2
