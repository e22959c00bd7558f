"""A model that counts to 31 and starts again, and a grammar for it."""

import numpy as np

from tests.fakes import BigramDrafter, BigramTarget, running

COUNTING = 0.9 * np.roll(np.eye(32), 1, axis=1) + 0.1 / 32
"""After t comes t + 1."""
FOREVER = 10**6


def counting(drafter=False, capabilities=None, **config):
    load_drafter = (lambda: BigramDrafter(COUNTING)) if drafter else lambda: None
    return running(lambda: BigramTarget(COUNTING, capabilities), load_drafter, **config)


def count_from(first, length):
    return [(first + n) % 32 for n in range(length)]


def passes(engine):
    return [plan for plan in engine.runner.plans if plan.segments]


class EvenThenOdd:
    """A grammar whose masks depend on the length of the path."""

    def __init__(self, fails_at=None):
        self.length, self.fails_at = 0, fails_at

    def advance(self, tokens):
        self.length += len(tokens)
        if self.fails_at and self.length >= self.fails_at:
            raise ValueError("too complex")

    def forced_tokens(self):
        return ()

    def allows(self, path):
        return all((self.length + depth + token) % 2 == 0 for depth, token in enumerate(path))

    def masks(self, paths):
        assert all(map(self.allows, paths))
        words = [[0xAAAAAAAA if (self.length + len(path)) % 2 else 0x55555555] for path in paths]
        return np.array(words, np.uint32).view(np.int32)
