import subprocess

import pytest

from kapitsad.bench import report
from kapitsad.bench.client import Sample, Server, ask
from kapitsad.errors import Refused
from tests.checkpoints import save_tiny
from tests.serving import KAPITSAD, clean_environment, serving


def test_it_measures_every_mode_and_a_peer(tmp_path):
    folder = save_tiny(tmp_path / "model", "qwen3", tokenizer=True)
    with serving(folder, "--speculation", "off") as peer:
        flags = ["--model", folder, "--peer", peer.url, "--max-tokens", "8", "--prompts", "1", "--repeats", "1"]
        environment = clean_environment(tmp_path / "home")
        done = subprocess.run([*KAPITSAD, "bench", *flags], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines() if line[:1] in ("1", "4")]
    assert len({tuple(line[:3]) for line in lines}) == 2 * 3 * 4
    assert {line[-1] for line in lines if line[0] == "1"} == {"1/1"}
    assert "tree: expected / written tokens" in done.stdout
    assert not list((tmp_path / "home").rglob("budgets/*"))


def test_a_peer_that_is_down_is_named(unused_tcp_port):
    with pytest.raises(Refused, match="peer 1 did not answer"):
        ask(Server("peer 1", f"http://127.0.0.1:{unused_tcp_port}/v1"), "hi", {})


def test_the_table_gives_rates_spread_and_differing_replies():
    usage = {"cycles": 5, "expected_tokens": 11, "mean_rows": 4, "decode_ms": 500}
    rounds = [
        report.Round("off", "edit", 1, [Sample("same", 11, 1.0, 3.0)]),
        report.Round("tree", "edit", 1, [Sample("same", 11, 1.0, 1.5, usage)]),
        report.Round("tree", "edit", 1, [Sample("other", 11, 1.0, 2.0, usage)]),
    ]
    tree = report.table(rounds, "off")[-1]
    assert tree[2:] == [
        "tree",
        "15.00 ±5.00",
        "3.00",
        "2.00",
        "2.20",
        "4.0",
        "100.0",
        "1.00 ±0.00",
        "1.75 ±0.25",
        "1/2",
    ]
    assert report.expectation_ratio(rounds[1].samples) == pytest.approx(1.1)


@pytest.mark.parametrize(("other_pick", "margin"), [(9, 0.3), (8, float("inf"))])
def test_logits_are_compared_up_to_where_replies_part_and_the_picks_within_the_plain_reply(other_pick, margin):
    def token(logprobs):
        top = [{"bytes": [byte], "logprob": logprob} for byte, logprob in logprobs.items()]
        return top[0] | {"top_logprobs": top}

    plain = Sample(logprobs=[token({1: -1.0}), token({2: -0.7, 9: -1.0}), token({3: -0.1})])
    other = Sample(logprobs=[token({1: -1.01}), token({other_pick: -0.701, 2: -1.0}), token({8: -5.0})])
    assert report.logit_difference(plain, other) == pytest.approx((0.01, margin))
