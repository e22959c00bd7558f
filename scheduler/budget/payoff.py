"""Whether a cycle should look for drafts at all, or be a plain step that runs ahead.

Looking has a price even when it finds nothing: trees are built, echo asks for the likeliest tokens, and the next pass
cannot be launched before this one's picks are read. All amounts here are in plain steps. A cycle's gain is the steps
that its tokens would have taken, less the time that it took.
"""

TRIAL_SHARE = 0.01
"""The share of decoding time that may be lost to looking when it is not expected to pay."""
PEEK_SHARE = 0.0075
"""The share of decoding time that may be spent, between plain steps, on checking whether a reply has begun to copy."""
_MEMORY_CYCLES = 8
_MAX_GAIN = 1.5
"""A larger gain counts as this much, so that a long copy is soon forgotten once it has ended."""
_CLEAR_GAIN = 0.5
"""Above this, looking pays however much a plain step gains by running ahead."""
_MAX_CREDIT, _MAX_DEBT = 2.0, 8.0


class Payoff:
    def __init__(self) -> None:
        self._outlook = _MAX_GAIN
        """The mean gain that the last few looks expected. It is far less noisy than what they really gained."""
        self._credit = _MAX_CREDIT
        """What looking has really gained, plus its share of the time. Its floor bounds the total loss."""
        self._peek_credit = 0.0

    @property
    def should_look(self) -> bool:
        return self._credit > (-_MAX_DEBT if self._outlook > 0 else 0)

    @property
    def should_peek(self) -> bool:
        return self._peek_credit >= 0 and not self.should_look

    @property
    def is_clear(self) -> bool:
        return self._outlook > _CLEAR_GAIN

    def observe_time(self, steps: float) -> None:
        """For every cycle."""
        self._credit = min(self._credit + TRIAL_SHARE * steps, _MAX_CREDIT)
        self._peek_credit = min(self._peek_credit + PEEK_SHARE * steps, 1.0)

    def observe_gain(self, gain: float) -> None:
        self._credit = min(self._credit + gain, _MAX_CREDIT)

    def observe_look(self, expected_gain: float) -> None:
        self._outlook += (min(expected_gain, _MAX_GAIN) - self._outlook) / _MEMORY_CYCLES

    def observe_peek(self, expected_gain: float, spent_steps: float) -> None:
        self._peek_credit -= min(spent_steps, 1.0)  # a longer one was interrupted, or indexed a long text
        if expected_gain > 0:
            self._outlook = max(self._outlook, 0.0)
            self.observe_look(expected_gain)
