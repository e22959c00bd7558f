"""A grammar that follows one reply, through llguidance."""

import re
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from kapitsad.api.prompt.vocabulary import Vocabulary
from kapitsad.kernels.plan import Ints

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class GrammarError(Exception):
    pass


class GrammarCompiler:
    """Slow, so keep it off the event loop. Its copy of the vocabulary is built for the first grammar."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._stop_tokens = stop_tokens
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, lark: str) -> "GrammarConstraint":
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer

        with self._lock:
            if self._tokenizer is None:
                size = max(self._vocab_size, self._vocabulary.size)
                try:
                    self._tokenizer = LLTokenizer(self._vocabulary.to_json(), size, sorted(self._stop_tokens))
                except ValueError as error:
                    raise GrammarError(f"this model's tokenizer is not supported: {error}") from None
        limits = LLParserLimits(verbose_errors=False)  # the verbose ones quote the reply, and would reach the log
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        constraint = GrammarConstraint(matcher, self._vocab_size, self._stop_tokens)
        constraint.masks([()])  # some faults show only in the first mask
        return constraint


class GrammarConstraint:
    """Stop tokens are handled here and never reach the matcher, which does not count them as steps to roll back."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._stop_tokens = stop_tokens

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._vocab_size, self._stop_tokens)

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(self._before_stop(tokens))
        self._check()

    def forced_tokens(self) -> Sequence[int]:
        return self._matcher.compute_ff_tokens()

    def allows(self, path: Sequence[int]) -> bool:
        body = self._before_stop(path)
        if body and self._matcher.validate_tokens(body) < len(body):
            return False
        if len(body) == len(path):
            return True
        with self._after(body):
            return self._matcher.is_accepting() and self._stop_tokens.issuperset(path[len(body) :])

    def masks(self, paths: Sequence[Sequence[int]]) -> Ints:
        masks = np.zeros((len(paths), (self._vocab_size + 31) // 32), np.uint32)
        for mask, path in zip(masks, paths, strict=True):
            body = self._before_stop(path)
            if len(body) < len(path):
                for token in self._stop_tokens:
                    mask[token // 32] |= np.uint32(1 << token % 32)
                continue
            with self._after(body):
                mask[:] = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(mask)]
        return masks.view(np.int32)

    def _before_stop(self, tokens: Sequence[int]) -> list[int]:
        end = next((index for index, token in enumerate(tokens) if token in self._stop_tokens), len(tokens))
        return [int(token) for token in tokens[:end]]

    @contextmanager
    def _after(self, tokens: list[int]) -> Iterator[None]:
        self._matcher.consume_tokens(tokens)
        yield
        self._matcher.rollback(len(tokens))
        self._check()

    def _check(self) -> None:
        """A failed matcher allows only stop tokens, which would pass a broken reply off as a finished one."""
        if self._matcher.is_error():
            error = self._matcher.get_error()
            if error.startswith("NoExtension"):
                raise GrammarError("no text can satisfy it")
            # The position and the excerpt are of the generated grammar, which the client has never seen.
            cause = re.sub(r"(?s)^at \d+\(\d+\): |\n +\d+ \| .*", "", error)
            raise GrammarError(textwrap.shorten(cause, 400))
