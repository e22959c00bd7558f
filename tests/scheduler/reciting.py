"""A device that recites given texts on a modelled clock, for tests of speed. It runs no model, so it is quick."""

from dataclasses import dataclass, field

import numpy as np

from kapitsad.kernels import plan as p
from tests.fakes import Watched, request, running_on

VOCAB_SIZE = 50_000


def prose(seed, length):
    """Words as unevenly frequent as a language's, a tenth of them in phrases that were used before."""
    rng, words = np.random.default_rng(seed), []
    while len(words) < length:
        start = rng.integers(len(words) + 1)
        words += words[start : start + rng.integers(2, 5)] if rng.random() < 0.035 else [rng.zipf(1.15) % VOCAB_SIZE]
    return [int(word) for word in words[:length]]


@dataclass
class Reciter:
    """`texts` has each prompt with its reply, by first token. A drafter is right with the chance `drafter_hits`."""

    footprint: p.Footprint
    drafter_hits: float | None
    texts: dict = field(default_factory=dict)

    def __post_init__(self):
        kind = None if self.drafter_hits is None else "dflash"
        self.info = p.RunnerInfo(VOCAB_SIZE, 1 << 20, p.Capabilities(), self.footprint, kind)
        self._text_of, self._length_of, self._rng = {}, {}, np.random.default_rng(0)

    def request(self, prompt, reply):
        first = len(self.texts)
        self.texts[first] = [first, *prompt, *reply, *[0] * 64]
        return request([first, *prompt], len(reply))

    def draft(self, plan):
        lattices = []
        for one in plan.requests:
            self._length_of[one.seq_id] += len(one.pend_path)
            truth = np.array(self._text_of[one.seq_id][self._length_of[one.seq_id] + 1 :][:8], np.int32)
            tokens = np.where(self._rng.random(8) < self.drafter_hits, truth, truth + 1)
            lattices.append(p.Lattice(tokens[:, None], np.full((8, 1), -0.4), np.array([[*range(1, 8), p.LEAF]]).T))
        return p.DraftResult(lattices, 0.0)

    def launch(self, plan, after=None):
        return [self._picks(segment) for segment in plan.segments]

    def collect(self, flight, masks=None):
        return p.Result(flight, 0.0)

    def _picks(self, segment):
        if segment.seq_id not in self._text_of:
            self._text_of[segment.seq_id], self._length_of[segment.seq_id] = self.texts[segment.tokens[0]], 0
        self._length_of[segment.seq_id] += len(segment.tokens if segment.is_prefill else segment.pend_path)
        text, length = self._text_of[segment.seq_id], self._length_of[segment.seq_id]
        if segment.is_prefill:
            return segment.picker and p.Picks(np.array([text[length]]))
        tokens = np.array([text[length + len(path)] for path in p.paths_of(segment.parents)])
        if not segment.picker.num_top:
            return p.Picks(tokens)
        return p.Picks(tokens, None, tokens[:, None], np.full((len(tokens), 1), -0.7))


class WatchedReciter(Watched, Reciter):
    pass


def reciting(footprint=None, drafter_hits=None, **config):
    return running_on(lambda: WatchedReciter(footprint or p.Footprint(), drafter_hits), prefix_cache=False, **config)
