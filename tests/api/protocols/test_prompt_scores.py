"""The log-probabilities of a prompt, from a real engine, against mlx-lm's own forward pass."""

import asyncio
import dataclasses
import random

import mlx.core as mx
import numpy as np
import openai
import pytest
from mlx_lm.utils import load_model

from kapitsad.kernels.targets.load import TargetOptions, load_target
from kapitsad.scheduler import prefill
from kapitsad.scheduler.request import PromptScores
from tests.api.models import XML_TEMPLATE, save_text_side
from tests.checkpoints import save_tiny
from tests.fakes import read, request, running, submit_seq
from tests.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def expected_logprobs(folder, tokens):
    """[tokens - 1, vocabulary]: of what may follow each token but the last."""
    logits = load_model(folder)[0](mx.array([tokens]))[0, :-1].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def scoring(prompt, max_tokens):
    return dataclasses.replace(request(prompt, max_tokens, logprobs=2), scores_prompt=True)


async def prompt_scores(reply):
    parts = [event.scores async for event in reply if isinstance(event, PromptScores)]
    return [np.concatenate(arrays) for arrays in zip(*map(dataclasses.astuple, parts), strict=True)]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
async def test_cached_and_preempted_prompts_are_scored_whole_beside_other_requests(tmp_path, monkeypatch, family):
    monkeypatch.setattr(prefill, "_MAX_SCORED_ROWS", 16)
    folder, rng = save_tiny(tmp_path / "model", family), random.Random(0)
    prompt, other = rng.choices(range(256), k=150), request(rng.choices(range(256), k=40), 8)
    async with running(lambda: load_target(folder, TargetOptions(dtype="float32"))) as engine:
        solo = [await read(engine.submit(one)) for one in (request(prompt, 3), other)]
        seq, arrange = submit_seq(engine, scoring(prompt, 1)), engine._pool.arrange

        def arrange_and_preempt_once():
            if seq.num_computed > 40 and not seq.stream.stats.preemptions:
                engine._pool._preempt(seq)
            return arrange()

        monkeypatch.setattr(engine._pool, "arrange", arrange_and_preempt_once)
        *scored, written, beside = await asyncio.gather(
            prompt_scores(seq.stream),
            prompt_scores(engine.submit(scoring(prompt, 0))),
            read(engine.submit(scoring(prompt, 3))),
            read(engine.submit(other)),
        )
    assert [written, beside] == solo and seq.stream.stats.preemptions == 1
    expected = expected_logprobs(folder, prompt)
    for logprobs, top_tokens, top_logprobs in scored:
        np.testing.assert_allclose(logprobs, expected[np.arange(149), prompt[1:]], atol=1e-3)
        np.testing.assert_allclose(top_logprobs, -np.sort(-expected)[:, :2], atol=1e-3)
        np.testing.assert_allclose(top_logprobs, np.take_along_axis(expected, top_tokens, -1), atol=1e-3)


def test_lm_evals_request_gets_an_entry_for_each_token_streamed_or_not(tmp_path, xml_model):
    folder = save_text_side(save_tiny(tmp_path / "model", "qwen3", vocab_size=512), XML_TEMPLATE)
    text = "The weather in Paris is fine."
    tokens = xml_model.vocabulary.encode(text, 99).ids
    # lm-eval drops the last entry as the reply's, so one must be there even when the reply is only a stop token.
    stop_at_once = {str(min(xml_model.stop_tokens)): 100}
    fields = {"model": "m", "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": stop_at_once}
    with serving(folder) as daemon, openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused") as client:
        whole, short = client.completions.create(prompt=[tokens, tokens[:1]], **fields).choices
        chunks = [chunk.choices[0] for chunk in client.completions.create(prompt=text, stream=True, **fields)]
    columns = whole.logprobs
    assert whole.text == "".join(chunk.text for chunk in chunks) == "".join(columns.tokens[:-1]) == text
    assert all(text[at:].startswith(token) for at, token in zip(columns.text_offset, columns.tokens[:-1], strict=False))
    assert columns.token_logprobs[0] is columns.top_logprobs[0] is None and len(short.logprobs.tokens) == 2
    expected = expected_logprobs(folder, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    assert columns.token_logprobs[1:-1] == pytest.approx(expected, abs=0.05)
    for name in ("tokens", "text_offset"):
        assert [item for c in chunks if c.logprobs for item in getattr(c.logprobs, name)] == getattr(columns, name)
