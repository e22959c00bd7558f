"""Block drafters on the fused kernels, against the same drafters on built-in operations."""

import mlx.core as mx
import numpy as np
import pytest

from kapitsad.kernels.drafters.load import load_drafter
from kapitsad.kernels.drafters.paged import PagedAttending
from kapitsad.kernels.plan import DraftRequest
from kapitsad.kernels.targets.load import TargetOptions, load_target
from tests.checkpoints import save_tiny
from tests.kernels.drafters.tiny import HIDDEN, KINDS, assert_same_lattice, save_drafter, tiny_config
from tests.kernels.fused.forced import every_kernel


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_drafts_as_the_reference_does_through_windows_forks_and_stored_states(tmp_path, kind):
    target_folder, folder = save_tiny(tmp_path / "target", "qwen3"), save_drafter(tmp_path, tiny_config(kind))
    reference = load_drafter(folder, load_target(target_folder, TargetOptions(kernels="reference")), folder)
    with every_kernel():
        paged = load_drafter(folder, load_target(target_folder), folder)
    assert isinstance(paged.attending, PagedAttending)
    rng, drafters = np.random.default_rng(0), (reference, paged)
    states = [[drafter.new_state() for _ in range(3)] for drafter in drafters]
    requests = [DraftRequest(member, (), 10 + member, 31) for member in range(3)]
    for cycle, counts in enumerate([(1, 150, 60), (3, 1, 7), (70, 2, 1), (1, 1, 1)]):
        taps = mx.array(rng.normal(size=(160, 2 * HIDDEN)), mx.float32)
        for member, count in enumerate(counts):
            rows = rng.permutation(160)[:count].tolist()
            for own in states:
                own[member].extend([0] * count, taps, rows)
        if cycle == 1:  # each takes over what the other stored
            stored = [{**own[1].history(151), **own[1].checkpoint()} for own in states]
            assert {name: a.shape for name, a in stored[0].items()} == {name: a.shape for name, a in stored[1].items()}
            for drafter, own, arrays in zip(drafters, states, reversed(stored), strict=True):
                own[1] = drafter.new_state(151, arrays)
                own[0] = own[2].fork(67, own[2].checkpoint())
                drafter.trim()
        lattices = [drafter.draft(own, requests, 0.0) for drafter, own in zip(drafters, states, strict=True)]
        for expected, actual in zip(*lattices, strict=True):
            assert_same_lattice(actual, expected)
