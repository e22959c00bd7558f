import json

import numpy as np
import pytest

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.fused import attention, choice, kernel, product, recurrence
from kapitsad.kernels.fused.checks import FILE_NAME, UNFINISHED, read_checks
from kapitsad.kernels.targets.load import TargetOptions, build_target, load_target, read_model
from tests.checkpoints import save_tiny
from tests.kernels.targets.oracle import Oracle, run

RECURRENCE = "tree recurrence"
ON_GPU = is_on_gpu()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs the start-up check on a tiny hybrid, with made-up timings, and then checks that the target is right."""
    folder = save_tiny(tmp_path / "model", "qwen3_5", num_hidden_layers=2)
    monkeypatch.setattr(attention, "supports", lambda mixer: False)
    monkeypatch.setattr(choice, "MAX_SEGMENTS", 1)
    monkeypatch.setattr(choice, "MIXER_ROWS", (range(1, 2), range(2, 5)))
    monkeypatch.setattr(choice, "_NUM_TIMED_LAYERS", 1)
    monkeypatch.setattr(choice, "can_fuse", lambda: True)
    recurrence._kernel.cache_clear()

    def start(speedups=(2.0, 2.0), kernels="auto"):
        timings = iter(speedups)
        monkeypatch.setattr(choice, "_speedup", lambda reference, fused: next(timings))
        target = load_target(folder, TargetOptions(kernels=kernels, state_folder=tmp_path))
        tokens, parents = [1, 2, 3], [-1, 0, 0]
        expected = Oracle(folder).logits([], tokens, parents)
        np.testing.assert_allclose(run(target, target.new_state(), tokens, parents), expected, atol=2e-4)
        return getattr(target._mixers[0], "_chosen_rows", set()), read_checks(tmp_path).get(RECURRENCE)

    yield start
    recurrence._kernel.cache_clear()


def test_a_kernel_is_used_only_at_the_widths_where_it_wins(start):
    widths, check = start(speedups=(0.5, 2.0))
    assert widths == {2, 3, 4}
    assert check.is_used
    assert "0.5× at 1, 2.0× at 4" in check.reason
    widths, check = start(speedups=(0.5, 0.9))
    assert (widths, check.is_used) == (set(), False)


def test_a_kernel_that_disagrees_is_not_used(start, monkeypatch):
    monkeypatch.setattr(recurrence, "_BODY", recurrence._BODY.replace("i < path_length", "i < 0"))
    widths, check = start()
    assert (widths, check.is_used) == (set(), False)
    assert "differs from the reference" in check.reason


def test_a_kernel_that_does_not_compile_is_not_used(start, monkeypatch):
    monkeypatch.setattr(recurrence, "_BODY", "no such statement;")
    widths, check = start()
    assert (widths, check.is_used) == (set(), False)
    assert "did not run" in check.reason


def test_a_kernel_that_the_device_refuses_in_any_other_way_is_not_used(start, monkeypatch):
    def refuse(*arguments):
        raise TypeError("incompatible function arguments")

    monkeypatch.setattr(kernel, "build", refuse)
    assert start() == (set(), (False, "it did not run: incompatible function arguments"))


def test_a_crash_during_a_check_turns_that_kernel_off_for_the_next_start(start, tmp_path, monkeypatch):
    def die(*arguments):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(kernel, "build", die)
        start()
    assert read_checks(tmp_path)[RECURRENCE] == UNFINISHED
    widths, check = start()
    assert not widths
    assert "ended during its check" in check.reason
    assert start()[1].is_used


def test_attention_agrees_in_the_check_however_sharp_the_trained_heads_are(tmp_path, monkeypatch):
    model, config = read_model(save_tiny(tmp_path, "qwen3", num_hidden_layers=1, num_attention_heads=2))
    model.layers[0].self_attn.q_norm.weight *= 100
    for name, value in {
        "MAX_SEGMENTS": 1,
        "MIXER_ROWS": [range(1, 4)],
        "CONTEXTS": [70],
        "_NUM_TIMED_LAYERS": 1,
    }.items():
        monkeypatch.setattr(choice, name, value)
    monkeypatch.setattr(choice, "can_fuse", lambda: True)
    build_target(model, config, TargetOptions(dtype="bfloat16", state_folder=tmp_path))
    assert read_checks(tmp_path)["tree attention"].reason.startswith("it agrees")


def test_the_reference_can_be_forced(start):
    assert start(kernels="reference") == (set(), None)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', json.dumps({"version": 2, "kernels": {"x": {}}})])
def test_a_damaged_or_newer_record_reads_as_none(tmp_path, text):
    (tmp_path / FILE_NAME).write_text(text)
    assert read_checks(tmp_path) == {}


@pytest.mark.skipif(not ON_GPU, reason="too slow to emulate")
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_every_kernel_agrees_in_the_real_check_of_a_quantized_model(tmp_path, family):
    save_tiny(tmp_path, family, hidden_size=256, quantization={"group_size": 64, "bits": 4})
    load_target(tmp_path, TargetOptions(dtype="bfloat16", state_folder=tmp_path))
    reasons = [check.reason for check in read_checks(tmp_path).values()]
    assert len(reasons) == 3
    assert all(reason.startswith("it agrees") for reason in reasons), reasons


def test_the_product_is_checked_on_the_models_own_weights_and_then_used_throughout(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "vocab_size": 64, "num_attention_heads": 4}
    save_tiny(tmp_path, "llama", **sizes, quantization={"group_size": 64, "bits": 4})
    monkeypatch.setattr(attention, "supports", lambda mixer: False)
    monkeypatch.setattr(choice, "PRODUCT_ROWS", (range(1, 9),))
    monkeypatch.setattr(choice, "can_fuse", lambda: True)
    monkeypatch.setattr(choice, "_speedup", lambda reference, fused: 2.0 * len(fused()))
    target = load_target(tmp_path, TargetOptions(dtype="bfloat16"))
    projections = [target._parts.head, *(p for block in target._parts.blocks for p in (block.enter, block.leave))]
    assert all(isinstance(projection, product.FusedProduct) for projection in projections)
    expected = Oracle(tmp_path).logits([], [1, 2, 3], [-1, 0, 0])
    np.testing.assert_allclose(run(target, target.new_state(), [1, 2, 3], [-1, 0, 0]), expected, atol=0.08)
