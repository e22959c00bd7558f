import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from kapitsad.kernels.layers.kv import GROWTH_TOKENS
from kapitsad.kernels.targets.base import Rows
from kapitsad.kernels.targets.load import TargetOptions, load_target
from tests.checkpoints import FAMILIES, save_tiny
from tests.kernels.targets.oracle import Oracle, chain, check_random_passes, random_tree, run

HYBRIDS = ["qwen3_5", "nemotron_h"]
REFERENCE = TargetOptions(kernels="reference")
LLAMA_VARIANTS = {
    "tied head and biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "interleaved rope": {"rope_traditional": True},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic rope": {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
    "llama3 rope": {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}},
    "yarn rope": {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "long rope": {
        "rope_scaling": {
            "type": "longrope",
            "original_max_position_embeddings": 64,
            "short_factor": 1.0,
            "long_factor": 3.0,
        }
    },
    "sliding window": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5},
    "8 bits": {"quantization": {"group_size": 32, "bits": 8}},
    "mxfp4": {"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}},
}


def pair(folder, family, options=REFERENCE, **overrides):
    save_tiny(folder, family, **overrides)
    return load_target(folder, options), Oracle(folder)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(320, size=count).tolist()


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_row_of_random_passes_matches_mlx_lm_on_its_path(tmp_path, family, bits):
    check_random_passes(*pair(tmp_path, family, bits=bits), seed=len(family) + (bits or 0), num_passes=10)


@pytest.mark.parametrize("variant", LLAMA_VARIANTS)
def test_options_of_a_config_are_followed(tmp_path, variant):
    check_random_passes(*pair(tmp_path, "llama", **LLAMA_VARIANTS[variant]), seed=1, num_passes=8)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_long_chain_of_one_repeated_token_matches(tmp_path, family):
    target, oracle = pair(tmp_path, family)
    state, tokens = target.new_state(), [7] * 32
    for history in ([], tokens):
        np.testing.assert_allclose(run(target, state, tokens), oracle.logits(history, tokens, chain(32)), atol=2e-4)
        state.commit(range(32))


@pytest.mark.parametrize("family", ["qwen3_moe", *HYBRIDS])
def test_chunked_prefill_matches_across_the_growth_of_the_buffers(tmp_path, family):
    target, oracle = pair(tmp_path, family)
    state, tokens = target.new_state(), random_tokens(GROWTH_TOKENS + 40)
    logits = [run(target, state, chunk, is_prefill=True) for chunk in (tokens[:1], tokens[1:200], tokens[200:])]
    np.testing.assert_allclose(np.concatenate(logits), oracle.logits([], tokens, chain(len(tokens))), atol=3e-4)


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_a_committed_branch_leaves_the_state_of_plain_decoding(tmp_path, family):
    target, oracle = pair(tmp_path, family)
    state = target.new_state()
    run(target, state, [1, 2, 3], is_prefill=True)
    run(target, state, [4, 9, 5, 9, 9, 6], [-1, 0, 0, 1, 2, 2])
    state.commit([0, 2, 5])
    state.flush()
    ours = {**state.history(6), **state.checkpoint()}

    caches = make_prompt_cache(oracle.model)
    for token in range(1, 7):
        oracle.model(mx.array([[token]]), cache=caches)
    theirs = {}
    for slot, cache in enumerate(caches):
        if hasattr(cache, "keys"):
            theirs[f"{slot}.kv"] = mx.concatenate([cache.keys, cache.values])[:, :, :6]
        else:
            theirs |= {f"{slot}.window": cache[0][0], f"{slot}.state": cache[1][0]}
    assert ours.keys() == theirs.keys()
    for name, array in theirs.items():
        np.testing.assert_allclose(np.array(ours[name]), np.array(array), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_a_fork_from_an_earlier_checkpoint_and_its_source_do_not_disturb_each_other(tmp_path, family):
    target, oracle = pair(tmp_path, family)
    source = target.new_state()
    run(target, source, [1, 2, 3], is_prefill=True)
    checkpoint = source.checkpoint()
    run(target, source, [4, 5], is_prefill=True)
    fork = target.new_state(3, {**source.history(3), **checkpoint})
    np.testing.assert_allclose(run(target, fork, [8, 9]), oracle.logits([1, 2, 3], [8, 9], chain(2)), atol=2e-4)
    np.testing.assert_allclose(run(target, source, [6]), oracle.logits([1, 2, 3, 4, 5], [6], chain(1)), atol=2e-4)


def test_an_attention_state_can_be_cut_and_a_recurrent_one_refuses(tmp_path):
    target, oracle = pair(tmp_path / "llama", "llama")
    state = target.new_state()
    run(target, state, [1, 2, 3, 4], is_prefill=True)
    state.cut(2)
    np.testing.assert_allclose(run(target, state, [9]), oracle.logits([1, 2], [9], chain(1)), atol=2e-4)
    with pytest.raises(ValueError, match="cannot take"):
        pair(tmp_path / "hybrid", "qwen3_5")[0].new_state().cut(0)


@pytest.mark.parametrize("family", ["qwen3", *HYBRIDS])
def test_taps_are_the_streams_leaving_their_layers_in_the_order_asked(tmp_path, family):
    target, oracle = pair(tmp_path, family)
    tokens, taps = [5, 6, 7], [target.num_layers - 1, 0]
    x, streams = target.embed(mx.array([tokens])), []
    for layer in oracle.model.layers:
        is_recurrent = getattr(layer, "is_linear", False) or getattr(layer, "block_type", "") == "M"
        streams.append(x := layer(x, None if is_recurrent else "causal"))
    output = target.forward(mx.array([*tokens, 0]), [Rows(target.new_state(), chain(3), 0)], taps)
    np.testing.assert_allclose(np.array(output.taps), np.concatenate([streams[i][0] for i in taps], -1), atol=2e-4)


@pytest.mark.parametrize(("family", "head_size"), [("qwen3", 32), ("qwen3", 64), ("qwen3_5", 32)])
def test_eight_bit_kv_stays_close_under_trees_and_batches(tmp_path, family, head_size):
    target, oracle = pair(tmp_path, family, TargetOptions(kernels="reference", kv_bits=8), head_dim=head_size)
    check_random_passes(target, oracle, seed=2, num_passes=10, tolerance=0.1)
    assert target.footprint.token_bytes < 0.35 * load_target(tmp_path, REFERENCE).footprint.token_bytes


@pytest.mark.parametrize("path", [[1], [0, 2, 1], [0, 3], [0, 9]])
def test_a_commit_that_is_no_path_is_refused(tmp_path, path):
    target, _ = pair(tmp_path, "llama")
    state = target.new_state()
    run(target, state, [1, 2, 3, 4], [-1, 0, 0, 1])
    with pytest.raises(ValueError, match="not a path"):
        state.commit(path)


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_a_cycle_does_not_copy_the_history(tmp_path, kv_bits):
    options = TargetOptions(kernels="reference", kv_bits=kv_bits)
    target, _ = pair(tmp_path, "llama", options, num_attention_heads=2, head_dim=256)
    state = target.new_state()
    run(target, state, [1] * 21, is_prefill=True)
    state = target.new_state(4200, {name: mx.tile(part, (1, 1, 200, 1)) for name, part in state.history(21).items()})
    layer_bytes = sum(array.nbytes for array in state.arrays()) / 2
    run(target, state, [1, 2, 3], [-1, 0, 0])
    state.commit([0, 2])
    mx.synchronize()
    mx.reset_peak_memory()
    before_bytes = mx.get_active_memory()
    run(target, state, [1, 2, 3], [-1, 0, 0])
    assert mx.get_peak_memory() - before_bytes < layer_bytes / 2


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", *HYBRIDS])
def test_the_footprint_bounds_what_prefill_and_trees_really_take(tmp_path, family):
    save_tiny(tmp_path, family, num_hidden_layers=8, head_dim=128)
    mx.synchronize()
    before_bytes = mx.get_active_memory()
    target = load_target(tmp_path, REFERENCE)
    bound, state = target.footprint, target.new_state()
    mx.synchronize()
    assert mx.get_active_memory() - before_bytes == pytest.approx(bound.weights_bytes, rel=0.1)
    rng = np.random.default_rng(0)
    for parents, is_prefill in [(chain(300), True), (chain(300), True), (random_tree(rng, 32), False), ([-1], False)]:
        mx.reset_peak_memory()
        output = target.forward(mx.array([1] * len(parents)), [Rows(state, parents, 1, is_prefill)])
        mx.eval(output.logits, state.arrays())
        mx.synchronize()
        held_bytes = bound.weights_bytes + bound.sequence_bytes + state.num_tokens * bound.token_bytes
        scratch_bytes = len(parents) * (bound.row_bytes + (state.num_tokens + 32) * bound.row_token_bytes)
        assert mx.get_active_memory() - before_bytes <= held_bytes
        assert mx.get_peak_memory() - before_bytes <= held_bytes + scratch_bytes
