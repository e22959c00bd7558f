"""The fields that say how to generate, which every API spells much alike."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import regex

from kapitsad.api.config import MAX_CHOICES, MAX_STOP_CHARS, MAX_STOP_REPEATS, MAX_STOP_STRINGS, MAX_STOP_TOKENS
from kapitsad.api.errors import BadField
from kapitsad.api.fields import Fields
from kapitsad.api.reply.stops import Stops
from kapitsad.kernels.plan import Sampling

BAN_BIAS = -1e4
_GREEDY_BELOW = 1e-4  # dividing logits by less could overflow
_NO_LIMIT = -1  # as clients of llama.cpp and LM Studio ask for it
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "n_predict", "max_new_tokens")


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    max_tokens: int | None
    stops: Stops
    choices: int
    stream: bool
    trace: bool = False
    line_budget_ms: float | None = None
    """End at the first line break that comes this long after the first token."""
    stop_tokens: frozenset[int] = frozenset()
    """Besides the model's own."""
    ignores_eos: bool = False
    scores_prompt: bool = False
    min_tokens: int = 0
    prediction: Sequence[int] = ()


def read_sampling(body: Fields, defaults: Sampling) -> Sampling:
    temperature = body.number("temperature", 0, 2, defaults.temperature)
    top_p = body.number("top_p", 0, 1, defaults.top_p)
    top_k = body.integer("top_k", -1, math.inf, defaults.top_k)
    return Sampling(
        temperature=temperature if temperature >= _GREEDY_BELOW and top_p > 0 else 0.0,
        top_p=top_p or 1.0,
        top_k=top_k if top_k is not None and top_k > 0 else None,
        min_p=body.number("min_p", 0, 1, defaults.min_p),
        seed=body.integer("seed", -(2**63), 2**64 - 1, None),
        presence_penalty=body.number("presence_penalty", -2, 2, defaults.presence_penalty),
        frequency_penalty=body.number("frequency_penalty", -2, 2, defaults.frequency_penalty),
        repetition_penalty=body.number(
            _first_of(body, "repetition_penalty", "repeat_penalty"), 0.01, 10, defaults.repetition_penalty
        ),
    )


@dataclass(frozen=True)
class OptionsReader:
    defaults: Sampling
    vocab_size: int

    def read(
        self,
        body: Fields,
        limit_field: str,
        *,
        stop_field: str = "stop",
        choices_field: str | None = None,
        logprobs: int | None = None,
    ) -> Options:
        sampling = read_sampling(body, self.defaults)
        top_k = sampling.top_k if sampling.top_k and sampling.top_k < self.vocab_size else None
        limit = body.integer(_first_of(body, limit_field, *_LIMIT_FIELDS), _NO_LIMIT, math.inf, _NO_LIMIT)
        return Options(
            replace(sampling, top_k=top_k, logit_bias=_read_logit_bias(body, self.vocab_size), logprobs=logprobs),
            None if limit == _NO_LIMIT else limit,
            _read_stops(body, stop_field),
            body.integer(choices_field, 1, MAX_CHOICES, 1) if choices_field else 1,
            body.flag("stream", False),
            stop_tokens=self._read_stop_tokens(body),
            ignores_eos=body.flag("ignore_eos", False),
            min_tokens=body.integer(_first_of(body, "min_tokens", "min_new_tokens"), 0, 2**31 - 1, 0),
        )

    def _read_stop_tokens(self, body: Fields) -> frozenset[int]:
        tokens = body.array("stop_token_ids", MAX_STOP_TOKENS)
        if not all(type(token) is int and token >= 0 for token in tokens):
            raise body.bad("stop_token_ids", "must hold token ids")
        return frozenset(token for token in tokens if token < self.vocab_size)  # clients list other models' too


def _first_of(body: Fields, *names: str) -> str:
    """The name under which a field that has several was given."""
    return next((name for name in names if name in body), names[0])


def _read_logit_bias(body: Fields, vocab_size: int) -> dict[int, float]:
    """llama.cpp takes a list of pairs, in which false bans a token."""
    if isinstance(pairs := body.get("logit_bias"), list):
        if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in pairs):
            raise body.bad("logit_bias", "must be an object, or a list of pairs of a token id and a bias")
        biases = Fields({str(token): bias for token, bias in pairs}, "logit_bias")
    else:
        biases = body.child("logit_bias")
    for key in biases.values:
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocab_size):
            raise body.bad("logit_bias", f"has the key {key[:40]!r}, but token ids run from 0 to {vocab_size - 1}")
    return {
        int(k): BAN_BIAS if bias is False else biases.number(k, -100, 100, 0.0) for k, bias in biases.values.items()
    }


def _read_stops(body: Fields, name: str) -> Stops:
    is_kept = body.flag(_first_of(body, "include_stop_str_in_output", "no_stop_trim"), False)
    strings = _read_strings(body, _first_of(body, name, "stop"))
    return Stops(strings, _stop_pattern(body, _read_strings(body, "stop_regex")), is_kept)


def _stop_pattern(body: Fields, patterns: Sequence[str]) -> "regex.Pattern[str] | None":
    # The library writes a counted repeat out in full, and repeats may be nested.
    counts = ([max(int(count[:9]), 1) for count in re.findall(r"\{\s*(\d+)", pattern)] for pattern in patterns)
    if any(math.prod(own) * len(pattern) > MAX_STOP_REPEATS for own, pattern in zip(counts, patterns, strict=True)):
        raise body.bad("stop_regex", "has too many counted repeats")
    try:
        return regex.compile("|".join(f"(?:{one})" for one in patterns), cache_pattern=False) if patterns else None
    except (regex.error, RecursionError, ValueError, KeyError, OverflowError) as error:
        raise BadField("stop_regex", "is not a regular expression", quoting=str(error)) from None


def _read_strings(body: Fields, name: str) -> tuple[str, ...]:
    stops = [body.get(name)] if isinstance(body.get(name), str) else body.array(name, MAX_STOP_STRINGS)
    if not all(isinstance(stop, str) and len(stop) <= MAX_STOP_CHARS for stop in stops):
        raise body.bad(name, f"must hold strings of at most {MAX_STOP_CHARS} characters")
    return tuple(stop for stop in stops if stop)
