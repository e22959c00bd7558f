"""Real ranks on loopback, judged by mlx-lm's whole model in one process."""

import shutil
import sys

import mlx.core as mx
import pytest

from tests.checkpoints import save_tiny
from tests.ranks import started

RANK = (sys.executable, "-m", "tests.kernels.cluster.rank")
FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe")
SERVED = {
    **{family: (family, {}) for family in FAMILIES},
    **{f"{family}-4bit": (family, {"bits": 4}) for family in FAMILIES},
    "tied-with-biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "one-kv-head-and-an-odd-vocabulary": ("qwen3_5", {"num_key_value_heads": 1, "vocab_size": 321}),
}
DEEP = {
    "deep": ("llama", {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 512}),
    "deep-experts": ("qwen3_5_moe", {"num_hidden_layers": 8, "hidden_size": 256, "moe_intermediate_size": 128}),
}
REFUSED = {
    "num_attention_heads is 3": ("llama", {"num_attention_heads": 3, "num_key_value_heads": 3}),
    "num_key_value_heads is 1": ("qwen3", {"num_key_value_heads": 1}),
    "linear_num_key_heads is 1": ("qwen3_5", {"linear_num_key_heads": 1}),
    "down_proj's inputs is 127": ("llama", {"intermediate_size": 127}),
    "down_proj's quantization groups is 3": ("qwen3_moe", {"bits": 4, "moe_intermediate_size": 96}),
    "a nemotron_h model cannot run on several ranks": ("nemotron_h", {}),
}


def findings(ranks):
    for rank in ranks:
        assert rank.process.wait(300) == 0, rank.output
    return lambda name: [rank.events(name)[0] for rank in ranks]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (family, overrides) in (SERVED | DEEP | REFUSED).items():
        save_tiny(root / name, family, **overrides)
    return root


@pytest.fixture(scope="module")
def found(models, tmp_path_factory):
    """For a model's name, what each of two ranks found. Rank 1 has its own copies, of which two are different."""
    names = [*SERVED, *DEEP, *REFUSED, "other-weights", "other-config"]
    shutil.copytree(models / "llama", models / "other-weights")
    shutil.copytree(models / "llama", models / "other-config")
    copies = shutil.copytree(models, tmp_path_factory.mktemp("copies") / "models", copy_function=shutil.copy)
    save_tiny(copies / "other-config", "llama", rope_theta=5e5)
    tensors = mx.load(str(models / "llama/model.safetensors"))
    tensors["model.layers.1.mlp.up_proj.weight"][77, 5] += 1e-3
    mx.save_safetensors(str(copies / "other-weights/model.safetensors"), tensors)
    with started(*([*RANK, *(root / name for name in names)] for root in (models, copies))) as ranks:
        yield findings(ranks)


@pytest.mark.parametrize("name", SERVED)
def test_two_ranks_verify_trees_as_the_whole_model_does(found, name):
    assert found(name)[0]["error"] < 2e-4


@pytest.mark.optional
def test_four_ranks_do_too(tmp_path):
    folder = save_tiny(tmp_path / "four", "qwen3_5_moe", linear_num_key_heads=4)
    with started(*[[*RANK, folder]] * 4) as ranks:
        assert findings(ranks)("four")[0]["error"] < 2e-4


@pytest.mark.parametrize("name", DEEP)
def test_each_rank_holds_half_of_the_layers_and_never_the_whole_model(found, models, name):
    tensors = mx.load(str(models / name / "model.safetensors"))
    layer_bytes = sum(array.nbytes for path, array in tensors.items() if ".layers." in path)
    [table_bytes] = {array.nbytes for path, array in tensors.items() if "embed_tokens" in path or "lm_head" in path}
    for rank, num_tables in zip(found(name), (2, 1), strict=True):  # only rank 0 has the head
        assert rank["held_bytes"] == pytest.approx(layer_bytes / 2 + num_tables * table_bytes, rel=0.03)
        assert rank["held_bytes"] == pytest.approx(rank["charged_bytes"], rel=0.03)
        assert rank["peak_bytes"] < 0.7 * layer_bytes


@pytest.mark.parametrize("cause", REFUSED)
def test_a_model_that_cannot_be_shared_is_refused_with_the_cause(found, cause):
    assert all(cause in rank["refusal"] for rank in found(cause))


def test_ranks_that_differ_in_one_weight_are_refused(found):
    assert all("the ranks differ in the model's weights" in rank["refusal"] for rank in found("other-weights"))


def test_ranks_with_different_configs_are_refused(found):
    assert all("the ranks differ in the model's config.json" in rank["refusal"] for rank in found("other-config"))
