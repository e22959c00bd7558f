"""The log-probabilities of a reply that is sent whole, kept small until then."""

from array import array
from collections.abc import Iterable, Iterator

from kapitsad.scheduler.request import Logprob

Scored = tuple[int, Logprob]


class ScoreLog:
    """Eight bytes for each token and each alternative, which as objects would take over a hundred."""

    def __init__(self) -> None:
        self._tokens, self._logprobs, self._widths = array("i"), array("f"), array("B")

    def extend(self, scored: Iterable[Scored]) -> None:
        for token, score in scored:
            tokens, logprobs = zip((token, score.logprob), *score.top, strict=True)
            self._tokens.extend(tokens)
            self._logprobs.extend(logprobs)
            self._widths.append(len(tokens))

    def __iter__(self) -> Iterator[Scored]:
        start = 0
        for width in self._widths:
            end = start + width
            (token, logprob), *top = zip(self._tokens[start:end], self._logprobs[start:end], strict=True)
            yield token, Logprob(logprob, top)
            start = end
