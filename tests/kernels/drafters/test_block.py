import gc

import mlx.core as mx
import numpy as np
import pytest

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.drafters.load import load_drafter
from kapitsad.kernels.plan import DraftRequest
from kapitsad.kernels.targets.load import TargetOptions, load_target
from tests.kernels.drafters.tiny import (
    BLOCK,
    HIDDEN,
    KINDS,
    assert_same_lattice,
    draft_one,
    save_drafter,
    tiny_config,
    walk,
)

TAPS = mx.array(np.random.default_rng(0).normal(size=(4096, 2 * HIDDEN)), mx.float32)


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    return save_drafter(tmp_path_factory.mktemp(request.param), tiny_config(request.param))


@pytest.fixture(scope="module")
def drafter(folder, target):
    return load_drafter(folder, target, folder)


def grow(state, num_tokens):
    state.extend([0] * num_tokens, TAPS[state.num_tokens : state.num_tokens + num_tokens])
    return state


def test_a_draft_does_not_depend_on_how_the_context_arrived(drafter):
    rng = np.random.default_rng(0)
    state = drafter.new_state()
    while state.num_tokens < 900:
        for _ in range(rng.integers(1, 4)):
            grow(state, int(rng.choice([1, 1, 2, 8, 9, 17, 32, 33, 200])))
        if rng.random() < 0.3:
            state.flush()
        at_once = grow(drafter.new_state(), state.num_tokens)
        assert_same_lattice(draft_one(drafter, state, 7), draft_one(drafter, at_once, 7))


def test_members_of_a_batch_draft_as_they_do_alone(drafter):
    lengths = [1, 20, 300, 5]
    states = [grow(drafter.new_state(), length) for length in lengths]
    for num_accepted in (3, 12):
        requests = [DraftRequest(member, (), 10 + member, 31) for member in range(len(states))]
        for state, request, lattice in zip(states, requests, drafter.draft(states, requests, 0.0), strict=True):
            alone = grow(drafter.new_state(), state.num_tokens)
            assert_same_lattice(lattice, draft_one(drafter, alone, request.anchor))
            grow(state, num_accepted + request.seq_id)


@pytest.mark.parametrize("num_tokens", [2, 23, 100])
def test_a_history_and_a_checkpoint_rebuild_the_context_and_stay_as_they_were(drafter, num_tokens):
    source = grow(drafter.new_state(), num_tokens)
    expected = draft_one(drafter, source, 7)
    checkpoint = source.checkpoint()
    mx.eval(checkpoint)
    assert sum(array.nbytes for array in checkpoint.values()) <= drafter.footprint.checkpoint_bytes
    later = draft_one(drafter, grow(source, 5), 9)

    for _ in range(2):
        copy = drafter.new_state(num_tokens, {**source.history(num_tokens), **checkpoint})
        assert_same_lattice(draft_one(drafter, copy, 7), expected)
        assert_same_lattice(draft_one(drafter, grow(copy, 5), 9), later)
        draft_one(drafter, grow(source, 300), 9)


def test_a_context_with_only_full_attention_can_be_cut_anywhere(tmp_path, target):
    folder = save_drafter(tmp_path, tiny_config("dflash", layer_types=["full_attention"] * 2))
    drafter = load_drafter(folder, target, folder)
    copy = drafter.new_state(37, grow(drafter.new_state(), 100).history(37))
    assert drafter.footprint.checkpoint_bytes == 0
    assert_same_lattice(draft_one(drafter, copy, 7), draft_one(drafter, grow(drafter.new_state(), 37), 7))


def test_a_context_stays_within_its_footprint_while_nobody_drafts(drafter):
    state, footprint = drafter.new_state(), drafter.footprint
    for num_tokens in [1] * 100 + [512] * 6 + [7] * 100:
        held_bytes = sum(array.nbytes for array in grow(state, num_tokens).arrays())
        assert held_bytes <= footprint.sequence_bytes + state.num_tokens * footprint.token_bytes


def test_a_cycle_writes_into_the_context_without_copying_it(tmp_path, target):
    folder = save_drafter(tmp_path, tiny_config("dflash", sliding_window=2048, num_key_value_heads=4, head_dim=256))
    drafter = load_drafter(folder, target, folder)
    state = grow(drafter.new_state(), 3000)
    draft_one(drafter, state, 7)
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    before_bytes = mx.get_active_memory()
    draft_one(drafter, grow(state, 4), 7)
    window_keys_bytes = 2048 * 4 * 256 * 4  # the smallest buffer; a GPU's attention takes over half of that in scratch
    assert mx.get_peak_memory() - before_bytes < window_keys_bytes * (1 if is_on_gpu() else 0.5)


@pytest.mark.parametrize("max_depth", [1, 3, 31])
def test_a_lattice_ends_at_the_depth_asked_for(drafter, max_depth):
    lattice = draft_one(drafter, grow(drafter.new_state(), 4), 7, max_depth)
    assert len(list(walk(lattice, np.argmin))) == min(max_depth, BLOCK - 1)
    assert (np.exp(lattice.log_q).sum(axis=1) < 1 + 1e-5).all()


def test_taps_that_overflow_leave_no_candidates_and_spare_the_other_members(drafter):
    broken = drafter.new_state()
    broken.extend([0], mx.full((1, 2 * HIDDEN), mx.nan))
    requests = [DraftRequest(member, (), 7, 31) for member in range(2)]
    lattices = drafter.draft([broken, grow(drafter.new_state(), 9)], requests, 0.0)
    assert (lattices[0].log_q == -np.inf).all()
    assert_same_lattice(lattices[1], draft_one(drafter, grow(drafter.new_state(), 9), 7))


def test_a_quantized_drafter_is_smaller_and_equals_one_with_rounded_weights(tmp_path, folder, target, drafter):
    tensors = mx.load(str(folder / "model.safetensors"))
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and tensor.shape[1] % 64 == 0 and not name.startswith("lilicorr"):
            bits = 8 if name.endswith(("projection.weight", "embed_tokens.weight")) else 4
            tensors[name] = mx.dequantize(*mx.quantize(tensor, 64, bits), 64, bits)
    rounded = load_drafter(save_drafter(tmp_path, tiny_config(drafter.kind), tensors), target, tmp_path)
    quantized = load_drafter(folder, target, folder, quantize=True)
    assert quantized.footprint.weights_bytes < 0.6 * drafter.footprint.weights_bytes
    assert_same_lattice(*(draft_one(one, grow(one.new_state(), 30), 7) for one in (quantized, rounded)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_half_precision_target_gets_a_bfloat16_drafter(folder, target_folder, drafter, dtype):
    narrow = load_drafter(folder, load_target(target_folder, TargetOptions(dtype=dtype)), folder)
    state = grow(narrow.new_state(), 40)
    assert {array.dtype for array in {**state.history(40), **state.checkpoint()}.values()} == {mx.bfloat16}
    first, second = (set(draft_one(one, grow(one.new_state(), 30), 7).tokens[0]) for one in (narrow, drafter))
    assert len(first & second) >= 0.75 * len(first)
