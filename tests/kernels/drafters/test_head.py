"""Prediction heads behind the real runner, against mlx-vlm's heads and against the formula in mlx-lm's layers."""

import itertools
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from kapitsad.kernels import plan as p
from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.drafters import stepping
from kapitsad.kernels.drafters.load import load_drafter, load_head
from kapitsad.kernels.errors import LoadError
from kapitsad.kernels.layers.linear import is_unsafe_product
from kapitsad.kernels.runner import Runner
from kapitsad.kernels.targets import load as target_loading
from kapitsad.kernels.targets.load import TargetOptions, load_target
from kapitsad.scheduler.memory.pieces import Piece, join
from tests.checkpoints import save_tiny
from tests.kernels.drafters.heads import PlainTarget, TinyHead
from tests.vlm import import_from_vlm

VOCAB = 320
FREE_TIME = 1e-30
FAMILIES = ("qwen3_5", "qwen3_5_moe", "nemotron_h")


@pytest.fixture(autouse=True)
def undaunted(monkeypatch):
    """A random head is sure of nothing, and would stop after one step."""
    monkeypatch.setattr(stepping, "_MIN_NODE_PROB", 0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By family, a checkpoint that holds its head."""
    return {own: TinyHead(save_tiny(tmp_path_factory.mktemp(own), own)).save_inside() for own in FAMILIES}


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda family: shutil.copytree(folders[family], tmp_path / family)


def vlm_head(folder, monkeypatch):
    """mlx-vlm's head, from the checkpoint's own tensors."""
    config = json.loads((folder / "config.json").read_text())
    tensors = {name: own for name, own in mx.load(str(folder / "model.safetensors")).items() if name.startswith("mtp.")}
    if is_qwen := "text_config" in config:
        config = config["text_config"]
        config["rope_parameters"]["mrope_section"] = [2, 1, 1]
    else:
        config |= {"num_nextn_predict_layers": 1, "mtp_layers_block_type": ["attention", "moe"]}
        tensors = {name.removeprefix("mtp."): own for name, own in tensors.items()}
    module = import_from_vlm(f"speculative.drafters.{'qwen3_5' if is_qwen else 'nemotron_h'}_mtp", monkeypatch)
    head = module.Model(module.ModelConfig.from_dict({"text_config": config}))
    head.load_weights(list(head.sanitize(tensors).items()))
    head.eval()

    def run(embedded, hidden):
        if is_qwen:
            return head._forward_hidden(embedded, hidden, None, mx.arange(hidden.shape[1])[None])
        return head._forward_hidden(embedded, hidden, None, head.make_cache())[0]

    return run


class Conversations:
    """Drives a runner as the scheduler does, and compares every node of every draft with an oracle."""

    def __init__(self, folder, oracle, load=None, options=None):
        self.plain, self.oracle = PlainTarget(folder), oracle
        self.target = load_target(folder, options or TargetOptions())
        self.drafter = load(self.target) if load else load_head(folder, self.target, None, options)
        self.runner = Runner(self.target, self.drafter)
        self.rng = np.random.default_rng(0)
        self.texts, self.paths = {}, {}
        """By sequence: its committed tokens and then its anchor; and the rows that it has yet to commit."""

    def do(self, *commands):
        return p.verify(self.runner, p.Plan(commands)).exports

    def open(self, seq_id, *chunks):
        self.do(p.Open(seq_id))
        self.texts[seq_id], self.paths[seq_id] = [int(self.rng.integers(VOCAB))], ()
        for size in chunks:
            self.read(seq_id, size)

    def read(self, seq_id, size):
        self.texts[seq_id] += self.rng.integers(VOCAB, size=size).tolist()
        segment = p.Segment(seq_id, self.texts[seq_id][-size - 1 : -1], range(-1, size - 1), is_prefill=True)
        p.verify(self.runner, p.Plan([self.flush(seq_id)], [segment]))

    def flush(self, seq_id):
        path, self.paths[seq_id] = self.paths[seq_id], ()
        return p.Flush(seq_id, path)

    def follow(self, seq_id, text):
        self.texts[seq_id], self.paths[seq_id] = list(text), ()

    def verify(self, seq_ids):
        """A random tree each, of which a random path is accepted."""
        segments = []
        for seq_id in seq_ids:
            parents = [-1, *(int(self.rng.integers(row)) for row in range(1, self.rng.integers(1, 9)))]
            tokens = [self.texts[seq_id][-1], *self.rng.integers(VOCAB, size=len(parents) - 1).tolist()]
            segments.append(p.Segment(seq_id, tokens, parents, self.paths[seq_id]))
            self.paths[seq_id] = p.paths_of(parents)[self.rng.integers(len(parents))]
            self.texts[seq_id] += [*(tokens[row] for row in self.paths[seq_id][1:]), int(self.rng.integers(VOCAB))]
        p.verify(self.runner, p.Plan([], segments))

    def draft(self, seq_ids, depth=3, branches=False):
        requests = [
            p.DraftRequest(own, self.flush(own).pend_path, self.texts[own][-1], depth, branches=branches)
            for own in seq_ids
        ]
        lattices = self.runner.draft(p.DraftPlan([], requests, FREE_TIME)).lattices
        assert len(lattices) == len(requests)
        return lattices

    def check(self, seq_ids, first=1, **shape):
        """`first` is the first token that has a pair."""
        lattices = self.draft(seq_ids, **shape)
        for seq_id, lattice in zip(seq_ids, lattices, strict=True):
            text = self.texts[seq_id]
            self._check_node(lattice, 0, text[first:], self.plain.hidden(mx.array([text[:-1]]))[:, first - 1 :])
        return lattices

    def _check_node(self, lattice, node, tokens, hidden):
        output = self.oracle(self.plain.embed(mx.array([tokens])), hidden)[:, -1:]
        log_probs = np.array(nn.log_softmax(self.plain.head(output)[0, 0]))
        np.testing.assert_allclose(lattice.log_q[node], log_probs[lattice.tokens[node]], atol=1e-4)
        np.testing.assert_allclose(lattice.log_q[node], -np.sort(-log_probs)[:16], atol=1e-4)
        for token, child in zip(lattice.tokens[node].tolist(), lattice.nodes[node], strict=True):
            if child != p.LEAF:
                self._check_node(lattice, child, [*tokens, token], mx.concatenate([hidden, output], axis=1))


def check_many_cycles(own):
    """Trees and batches, drafts that are skipped for a while, a fork, and a state that went through the host."""
    own.open(0, 1)
    own.open(1, 35, 3)
    for cycle in range(3):
        if cycle == 1:
            assert len(own.check([0], branches=True)[0].tokens) == 1 + 4 + 4
        else:
            own.check([0, 1], depth=2)
        for _ in range(18 if cycle == 1 else 1):
            own.verify([0, 1])
    own.do(own.flush(0), p.Snapshot(0))
    earlier = list(own.texts[0])
    own.verify([0])
    own.draft([0])
    stored = own.do(p.Flush(0, ()), p.Snapshot(0), p.Export(0), p.Fork(0, 2, len(earlier) - 1))[0]
    own.do(p.Import(3, own.texts[0][:-1], {name: array.copy() for name, array in stored.items()}))
    own.follow(2, [*earlier[:-1], 5])
    own.follow(3, own.texts[0])
    own.check([2, 3], depth=2)
    own.do(p.Restore(3, len(earlier) - 1))
    own.follow(3, earlier)
    own.verify([0, 2, 3])
    own.check([0, 2, 3], depth=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_node_matches_mlx_vlm(folders, family, monkeypatch):
    check_many_cycles(Conversations(folders[family], vlm_head(folders[family], monkeypatch)))


def test_every_node_matches_the_formula_with_a_tied_head(tmp_path):
    head = TinyHead(save_tiny(tmp_path, "qwen3_5", tie_word_embeddings=True))
    check_many_cycles(Conversations(head.save_inside(), head))


@pytest.mark.optional
@pytest.mark.skipif(is_on_gpu(), reason="the CPU's kernels")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_node_matches_the_formula_on_the_cpus_kernels(folders, family, monkeypatch):
    monkeypatch.setattr(target_loading, "MIN_CPU_KERNEL_BYTES", 0)
    own = Conversations(folders[family], TinyHead(folders[family]), options=TargetOptions(threads=1))
    assert own.drafter._layer.capabilities.cpu_threads == 1
    check_many_cycles(own)


def check_one_draft(own):
    own.open(0, 9)
    own.check([0], depth=2)


def quantize_unevenly(head):
    """No input is a single group of 64: on Hopper, MLX fails at that product, and the oracle has no guard."""
    formats = {"join": (64, 8), "k_proj": (32, 6), "down_proj": (32, 3), "fc2": (32, 3), "o_proj": (32, 4, "mxfp4")}

    def choose(path, module):
        is_packed = hasattr(module, "to_quantized") and not path.endswith("v_proj")
        chosen = formats.get(path.rpartition(".")[2], (32, 4))
        return is_packed and dict(zip(("group_size", "bits", "mode"), chosen, strict=False))

    nn.quantize(head, class_predicate=choose)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    ("family", "experts", "is_beside"),
    [
        ("qwen3_5", "switch", True),
        ("qwen3_5_moe", "fused", False),
        ("qwen3_5_moe", "single", False),
        ("qwen3_5_moe", "switch", True),
        ("nemotron_h", "single", False),
        ("nemotron_h", "switch", True),
    ],
)
def test_each_layout_loads_as_it_was_stored(copy_of, tmp_path, family, experts, is_beside, is_quantized):
    folder = copy_of(family)
    head = TinyHead(folder, seed=8)
    if is_quantized:
        quantize_unevenly(head)
    if is_beside:
        side = head.save_beside(tmp_path / "side", experts)
        check_one_draft(Conversations(folder, head, lambda target: load_drafter(side, target, folder)))
    else:
        check_one_draft(Conversations(head.save_inside(experts), head))


def test_a_file_of_its_own_beside_the_weights_or_in_another_folder(tmp_path):
    folder = save_tiny(tmp_path / "target", "qwen3_5")
    head = TinyHead(folder)
    mx.save_safetensors(str(folder / "mtp.safetensors"), head.original_tensors())
    check_one_draft(Conversations(folder, head))
    side = shutil.copytree(folder, tmp_path / "side", ignore=shutil.ignore_patterns("model.*"))
    check_one_draft(Conversations(folder, head, lambda target: load_drafter(side, target, folder)))


@pytest.mark.skipif(is_unsafe_product(64, 64), reason="the oracle would need a product that MLX gets wrong here")
def test_a_quantized_targets_head_gets_four_bits_unless_told_otherwise(tmp_path):
    head = TinyHead(save_tiny(tmp_path, "qwen3_5_moe", bits=8))
    whole = Conversations(head.save_inside("fused"), head, lambda target: load_head(tmp_path, target, False))
    check_one_draft(whole)
    nn.quantize(head, 64, 4, class_predicate=lambda path, module: path.endswith("_proj"))
    packed = Conversations(tmp_path, head)
    check_one_draft(packed)
    assert packed.drafter.footprint.weights_bytes < whole.drafter.footprint.weights_bytes / 4


def test_a_batch_takes_one_pass_a_level(folders, monkeypatch):
    own, passes = Conversations(folders["qwen3_5"], None), []
    for seq_id in range(3):
        own.open(seq_id, 2 + seq_id)
    own.draft(range(3))
    forward = own.drafter._layer.forward_embedded
    monkeypatch.setattr(own.drafter._layer, "forward_embedded", lambda x, rows: passes.append(rows) or forward(x, rows))
    own.verify(range(3))
    own.draft(range(3), branches=True)
    assert [[rows.num_logit_rows for rows in segments] for segments in passes] == [[1] * 3, [4] * 3, [4] * 3]
    assert len(own.draft([0], depth=31, branches=True)[0].tokens) == p.MAX_TREE_ROWS


def stored_in_pieces(own, seq_id, cuts):
    """The history in pieces, and then the last checkpoint."""
    pieces = [Piece("", range(start, stop), ()) for start, stop in itertools.pairwise(cuts)]
    own.do(own.flush(seq_id), p.Snapshot(seq_id))
    pieces.append(Piece("", range(0), (cuts[-1],)))
    return [(piece, own.do(p.Export(seq_id, piece.tokens, piece.checkpoints))[seq_id]) for piece in pieces]


def without_head(piece, arrays):
    return piece, {name: array for name, array in arrays.items() if "/drafter/" not in name}


def test_a_prefix_that_was_stored_without_a_head_is_used_and_the_head_starts_after_it(folders):
    own = Conversations(folders["qwen3_5"], TinyHead(folders["qwen3_5"]))
    own.open(0, 20)
    old = join([without_head(*piece) for piece in stored_in_pieces(own, 0, [0, 20])], 20)
    own.do(p.Import(1, own.texts[0][:-1], old), p.Fork(1, 2, 20))
    own.follow(2, own.texts[0])
    assert np.isfinite(own.draft([2])[0].log_q).all()
    own.read(2, 10)
    own.check([2], first=21)

    own.do(p.Import(3, own.texts[2][:-1], join(stored_in_pieces(own, 2, [0, 8, 24, 30]), 30)))
    own.follow(3, own.texts[2])
    own.verify([3])
    own.check([3], first=21)


@pytest.mark.parametrize("headless", [(), (0,), (0, 1), (2,)])
def test_any_piece_may_have_been_written_without_the_head(folders, headless):
    own = Conversations(folders["qwen3_5"], TinyHead(folders["qwen3_5"]))
    own.open(0, 20)
    pieces = stored_in_pieces(own, 0, [0, 8, 20])
    arrays = join([without_head(*piece) if i in headless else piece for i, piece in enumerate(pieces)], 20)
    own.do(p.Import(1, own.texts[0][:-1], arrays))
    own.follow(1, own.texts[0])
    own.read(1, 2)
    if headless == (0,):  # the lost pairs are zeros, which no formula describes
        assert not any(a[:, :, :8].any() for a in own.runner._sequences[1].drafter.history(22).values())
        assert np.isfinite(own.draft([1])[0].log_q).all()
    else:
        own.check([1], first={(): 1, (0, 1): 20, (2,): 21}[headless], depth=1)


def test_the_footprint_bounds_what_a_sequence_holds_while_the_head_rests(folders):
    own = Conversations(folders["qwen3_5"], None)
    footprint = own.drafter.footprint
    stored = mx.load(str(folders["qwen3_5"] / "model.safetensors"))
    assert footprint.weights_bytes == sum(array.nbytes for name, array in stored.items() if name.startswith("mtp."))
    own.open(0, 600)
    state = own.runner._sequences[0].drafter.inner
    for _ in range(40):
        own.verify([0])
        held_bytes = sum(array.nbytes for array in state.arrays())
        assert held_bytes <= footprint.sequence_bytes + state.num_tokens * footprint.token_bytes
        assert sum({id(taps.array): len(taps.array) for taps in state.taps}.values()) <= 128
    assert sum(array.nbytes for array in state.checkpoint().values()) == footprint.checkpoint_bytes


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"mtp.fc.weight": None}, r"lacks the tensor fc\.weight"),
        ({"mtp.fc.weight": mx.ones((64, 64))}, r"fc\.weight has the shape \(64, 64\)"),
        ({"mtp.fc.weight": mx.ones((64, 128), mx.uint8)}, "quantization that is not supported"),
        ({"mtp.fc.scales": mx.ones((64, 7))}, "cannot be loaded"),
        ({"mtp.layers.1.input_layernorm.weight": mx.ones(64)}, r"does not call for: layers\.1"),
        ({"mtp.layers.0.mlp.experts.3.up_proj.weight": None}, "lacks expert 3"),
        ({"language_model.mtp.norm.weight": mx.ones(64)}, "shifted its norms"),
        ({"mtp.norm.weight": mx.full(64, mx.nan)}, "not numbers"),
    ],
)
def test_a_broken_head_is_refused_with_its_cause(copy_of, changed, cause):
    folder = TinyHead(copy_of("qwen3_5_moe")).save_inside(changed=changed)
    with pytest.raises(LoadError, match=cause):
        load_head(folder, load_target(folder))


def test_another_targets_head_is_refused(folders, tmp_path, target):
    side = TinyHead(folders["qwen3_5"]).save_beside(tmp_path / "side")
    with pytest.raises(LoadError, match="cannot draft for a qwen3 model"):
        load_drafter(side, target, side)
    wider = save_tiny(tmp_path / "wider", "qwen3_5", hidden_size=96)
    with pytest.raises(LoadError, match="its hidden_size is 64, not 96"):
        load_drafter(side, load_target(wider), wider)
    (side / "config.json").write_text('{"model_type": "glm4_moe_lite_mtp"}')
    with pytest.raises(LoadError, match="glm4_moe_lite_mtp prediction head is not supported"):
        load_drafter(side, target, side)
