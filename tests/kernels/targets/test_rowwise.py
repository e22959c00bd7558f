"""Families that run their own code, row by row, against mlx-lm's ordinary pass."""

import contextlib
import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.utils import load_model

from kapitsad.bench.synthetic import random_model
from kapitsad.kernels.errors import LoadError
from kapitsad.kernels.layers.kv import GROWTH_TOKENS
from kapitsad.kernels.targets.base import Rows
from kapitsad.kernels.targets.generic import GenericTarget
from kapitsad.kernels.targets.load import TargetOptions, build_target, load_target
from kapitsad.kernels.targets.rowwise.survey import survey
from tests.checkpoints import save_tiny
from tests.kernels.targets.families import WINDOW, attention_families, save_family, tiny_config
from tests.kernels.targets.oracle import Oracle, chain, check_random_passes, random_tree, run

REFERENCE = TargetOptions(kernels="reference")
ONE_POSITION = "does not take a position for each row"
QUICK = [
    *("gemma2", "gemma3", "gemma4", "gpt_oss", "phi3", "glm4_moe", "deepseek_v3", "mixtral", "smollm3", "llama4"),
    *("cohere2", "gpt2", "mimo_v2_flash", "minicpm3"),
]
MODELS_PAGE = Path(__file__).parents[3] / "docs" / "models.md"


def gets_trees(folder, family, num_passes):
    """A family that is given trees must then be right."""
    target = None
    with contextlib.suppress(LoadError, SystemExit):  # olmo exits when it is imported without its own package
        target = load_target(save_family(folder, family), REFERENCE)
    if target is None or not target.capabilities.trees:
        return False
    check_random_passes(target, Oracle(folder), seed=len(family), num_passes=num_passes, max_rows=2 * WINDOW)
    return True


@pytest.mark.parametrize("family", QUICK)
def test_a_family_gets_trees_that_match_mlx_lm_over_many_commits_and_past_its_window(tmp_path, family, caplog):
    assert gets_trees(tmp_path, family, num_passes=8)
    assert "inconclusive" not in caplog.text


@pytest.mark.optional
def test_four_in_five_families_get_trees_and_the_models_page_names_the_rest(tmp_path):
    families = attention_families()
    missed = [family for family in families if not gets_trees(tmp_path / family, family, num_passes=20)]
    assert len(missed) <= 0.2 * len(families), missed
    page = " ".join(MODELS_PAGE.read_text().split())
    assert set(missed) <= set(re.findall(r"`([\w-]+)`", page)), missed
    assert f"{len(families) - len(missed)} of the {len(families)}" in page


@pytest.mark.parametrize(
    ("family", "takes_rope", "takes_norms"),
    [
        ("gemma3", True, True),  # its norms add 1 to their weights
        ("gpt_oss", True, False),
        ("olmo2", True, False),  # its norms span all the heads
        ("hunyuan_v1_dense", False, True),  # its norms follow its RoPE
        ("cohere2", False, False),  # its RoPE is interleaved
        ("ministral3", False, False),  # it scales its queries after its RoPE
    ],
)
def test_our_attention_takes_the_rope_and_norms_that_come_last_before_it(family, takes_rope, takes_norms):
    mixers = survey(random_model(tiny_config(family), mx.float32)).mixers
    assert {(own.rope is not None, own.q_norm is not None) for own in mixers} == {(takes_rope, takes_norms)}


def test_layers_with_one_window_and_different_ropes_keep_them():
    model = random_model(tiny_config("mixtral"), mx.float32)
    assert len({id(own.rope) for own in survey(model).mixers if own.rope is not None}) == 1
    model.layers[1].self_attn.rope = nn.RoPE(32, base=50)
    assert [own.rope for own in survey(model).mixers] == [None, None]


@pytest.mark.parametrize("family", ["gpt_oss", "llama4"])
def test_a_window_is_right_as_its_buffer_slides_and_does_not_grow_with_the_text(tmp_path, family):
    target, oracle = load_target(save_family(tmp_path, family), REFERENCE), Oracle(tmp_path)
    state, text = target.new_state(), np.random.default_rng(0).integers(96, size=GROWTH_TOKENS - 7).tolist()
    run(target, state, text, is_prefill=True)
    for step in range(5):
        tokens, parents = [step, 2, 3, 4, 5], [-1, 0, 0, 1, 2]
        np.testing.assert_allclose(run(target, state, tokens, parents), oracle.logits(text, tokens, parents), atol=3e-4)
        state.commit([0, 2, 4])
        text += [step, 3, 5]
    assert sum(array.nbytes for array in state.checkpoint().values()) <= target.footprint.checkpoint_bytes


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "llama4", "deepseek_v3", "mimo_v2_flash", "qwen3_next"])
def test_a_stored_prefix_passes_between_the_last_resort_and_the_target_with_trees(tmp_path, family):
    (save_tiny if family == "qwen3_next" else save_family)(tmp_path, family)
    targets = [GenericTarget(*load_model(tmp_path), "it was asked for"), load_target(tmp_path, REFERENCE)]
    text = list(range(2 * WINDOW + 3))
    expected = Oracle(tmp_path).logits(text, [7, 8], chain(2))
    for writer, reader in (targets, targets[::-1]):
        run(writer, state := writer.new_state(), text[:-3], is_prefill=True)
        for token in text[-3:]:  # which turns mlx-lm's ring
            run(writer, state, [token])
            state.commit([0])
        state.flush()
        restored = reader.new_state(len(text), {**state.history(len(text)), **state.checkpoint()})
        np.testing.assert_allclose(run(reader, restored, [7, 8]), expected, atol=3e-4)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3"])
def test_eight_bit_kv_stays_close(tmp_path, family):
    save_family(tmp_path, family, num_experts_per_tok=4)  # all of them, or rounding could choose others
    target = load_target(tmp_path, TargetOptions(kernels="reference", kv_bits=8))
    check_random_passes(target, Oracle(tmp_path), seed=2, num_passes=6, tolerance=0.2)
    assert target.footprint.token_bytes < 0.35 * load_target(tmp_path, REFERENCE).footprint.token_bytes


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        # It gives RoPE one position for all rows, which our guard on CUDA meets before the trial does.
        ("afm7", ONE_POSITION if mx.cuda.is_available() else "a trial tree differs from its plain forward pass"),
        ("gpt_bigcode", ONE_POSITION),
        ("phi3small", "read by code of its own"),
    ],
)
def test_a_family_that_fails_the_check_keeps_its_chains_and_says_why(tmp_path, family, reason):
    target = load_target(save_family(tmp_path, family), REFERENCE)
    assert not target.capabilities.trees
    assert reason in target.capabilities.limits[0]
    expected = Oracle(tmp_path).logits([], [1, 2, 3], chain(3))
    np.testing.assert_allclose(run(target, target.new_state(), [1, 2, 3]), expected, atol=3e-4)
    with pytest.raises(LoadError, match=f"8-bit KV is not available.*{reason}"):
        load_target(tmp_path, TargetOptions(kernels="reference", kv_bits=8))


def test_a_model_that_magnifies_rounding_keeps_its_trees_with_a_warning(caplog):
    config = tiny_config("gemma4_text", num_hidden_layers=16, layer_types=None, num_kv_shared_layers=0, head_dim=256)
    options = TargetOptions(kernels="reference", kv_bits=8)
    assert build_target(random_model(config, mx.float32), config, options).capabilities.trees
    assert "their check is inconclusive" in caplog.text


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "deepseek_v3"])
def test_the_footprint_bounds_what_prefill_and_trees_really_take(tmp_path, family):
    target = load_target(save_family(tmp_path, family), REFERENCE)
    bound, state, rng = target.footprint, target.new_state(), np.random.default_rng(0)
    mx.synchronize()
    before_bytes = mx.get_active_memory()
    for parents, is_prefill in [(chain(300), True), (chain(300), True), (random_tree(rng, 32), False), ([-1], False)]:
        mx.reset_peak_memory()
        mx.eval(target.forward(mx.array([1] * len(parents)), [Rows(state, parents, 1, is_prefill)]).logits)
        mx.eval(state.arrays())
        mx.synchronize()
        held_bytes = bound.sequence_bytes + state.num_tokens * bound.token_bytes
        scratch_bytes = len(parents) * (bound.row_bytes + (state.num_tokens + 32) * bound.row_token_bytes)
        assert mx.get_active_memory() - before_bytes <= held_bytes
        assert mx.get_peak_memory() - before_bytes <= held_bytes + scratch_bytes


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_on_cuda_the_rows_of_a_pass_are_one_matrix_in_each_quantized_product(tmp_path, family, monkeypatch):
    # On CUDA, MLX has no product with a matrix for each head at toy sizes, so these are as wide as published heads.
    save_family(tmp_path, family, bits=4, kv_lora_rank=128, qk_nope_head_dim=128, v_head_dim=128)
    expected, product, ranks = Oracle(tmp_path).logits([], [1, 2, 3], chain(3)), mx.quantized_matmul, []

    def watched(x, weight, *others, **named):
        ranks.append((x.ndim, weight.ndim))
        return product(x, weight, *others, **named)

    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    monkeypatch.setattr(mx, "quantized_matmul", watched)
    target = load_target(tmp_path, REFERENCE)
    ranks.clear()
    np.testing.assert_allclose(run(target, target.new_state(), [1, 2, 3]), expected, atol=3e-4)
    assert {own for own, weight_rank in ranks if weight_rank == 2} == {2}
