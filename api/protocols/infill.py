"""llama.cpp's /infill, which llama.vscode and llama.vim call."""

import math
from dataclasses import replace

from kapitsad.api.config import MAX_MESSAGES
from kapitsad.api.errors import ApiError
from kapitsad.api.fields import Fields, Json
from kapitsad.api.job import Job, Planner
from kapitsad.api.model import ServedModel
from kapitsad.api.protocols.writer import Events, Writer, event
from kapitsad.api.reply.pieces import End, Piece, Text

_RANDOM_SEED = -1


def accept(body: Fields, planner: Planner) -> Writer:
    model = planner.model
    if model.fim is None:
        raise ApiError(400, f"{model.name} has no fill-in-the-middle tokens, so it cannot serve /infill.")
    options = planner.reader.read(body, "n_predict", choices_field="n_cmpl")
    if options.sampling.seed == _RANDOM_SEED:
        options = replace(options, sampling=replace(options.sampling, seed=None))
    budget_ms = body.integer("t_max_predict_ms", -1, math.inf, 0)
    options = replace(options, line_budget_ms=budget_ms if budget_ms > 0 else None)
    files = [(file.text("filename", ""), file.text("text", "")) for file in body.children("input_extra", MAX_MESSAGES)]
    before = body.text("input_prefix", "") + body.text("prompt", "")
    text = model.fim.text(before, body.text("input_suffix", ""), files, "current")
    return InfillWriter(planner.raw_job("infill-", [planner.text_prompt(text)], options), model)


class InfillWriter(Writer):
    def __init__(self, job: Job, model: ServedModel) -> None:
        super().__init__(job, model)
        self._texts = [""] * len(job.requests)

    def _write(self, index: int, piece: Piece) -> Events:
        if isinstance(piece, Text):
            self._texts[index] += piece.text
            yield event({"index": index, "content": piece.text, "stop": False})
        elif isinstance(piece, End):
            yield event({**self._result(index), "content": ""})

    def keep_alive(self) -> str:
        return event({"index": 0, "content": "", "stop": False})

    def finish(self) -> Events:
        return ()

    def fail(self, error: ApiError) -> Events:
        yield event(error.openai_body())

    def body(self) -> Json | list[Json]:
        results = [self._result(index) for index in range(len(self._texts))]
        return results if len(results) > 1 else results[0]

    def _result(self, index: int) -> Json:
        end, prompt_tokens = self.ends[index], len(self.job.requests[index].prompt)
        stats = end.stats
        return {
            "index": index,
            "content": self._texts[index],
            "model": self.model.name,
            "stop": True,
            "stop_type": "limit" if end.reason == "length" else "word" if end.stop_string else "eos",
            "stopping_word": end.stop_string or "",
            "truncated": False,
            "tokens_evaluated": prompt_tokens,
            "tokens_cached": stats.cached_tokens,
            "tokens_predicted": end.completion_tokens,
            "timings": {
                "cache_n": stats.cached_tokens,
                **_timing("prompt", prompt_tokens - stats.cached_tokens, stats.prefill_ms),
                **_timing("predicted", end.completion_tokens, stats.decode_ms),
            },
        }


def _timing(phase: str, tokens: int, elapsed_ms: float) -> Json:
    per_second = 1000 * tokens / elapsed_ms if elapsed_ms else 0.0
    return {f"{phase}_n": tokens, f"{phase}_ms": elapsed_ms, f"{phase}_per_second": per_second}
