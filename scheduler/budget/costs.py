"""What a verifying pass costs on this machine, for one number of members: a base by context, an offset by rows."""

import math
from dataclasses import dataclass, field
from statistics import median

_SAMPLES = 7
"""Kept for each count. Their median ignores a pass that something else interrupted."""
_TRUSTED_SAMPLES = 3
_STALE_PASSES = 32
_BASE_GAIN = 0.2
_MAX_BASE_STEP = 0.25
"""As a share of the predicted time."""
_GUESS_EXPONENT = 0.25
"""A count never measured is guessed cheap, as rows to this power, so that it gets tried when it could pay."""


@dataclass
class CostTable:
    base_ms: dict[int, float] = field(default_factory=dict)
    """By context band, each √2 times as long as the last."""
    offsets_ms: dict[int, list[float]] = field(default_factory=dict)
    """Recent samples, by rows. Cost need not rise with rows, so no line is fitted."""

    def __post_init__(self) -> None:
        self._medians_ms = {rows: median(samples) for rows, samples in self.offsets_ms.items()}
        self._band = min(self.base_ms, default=0)
        self._passes = 0
        self._last_pass: dict[int, int] = {}

    def set_context(self, num_tokens: int) -> None:
        self._band = round(2 * math.log2(max(num_tokens, 256) / 256))

    def measured_ms(self) -> dict[int, float]:
        base_ms = self._nearest_base_ms()
        return {rows: max(base_ms + offset_ms, 1e-3) for rows, offset_ms in sorted(self._medians_ms.items())}

    def estimates_ms(self, counts: list[int]) -> dict[int, float]:
        measured = self.measured_ms() or {1: 1.0}

        def guess_ms(rows: int) -> float:
            nearest = min(measured, key=lambda known: abs(math.log(known / rows)))
            return measured[nearest] * math.pow(rows / nearest, _GUESS_EXPONENT)

        return {rows: measured.get(rows) or guess_ms(rows) for rows in counts}

    def stalest(self, counts: list[int]) -> int:
        return min(counts, key=lambda rows: (self.is_trusted(rows), self._last_pass.get(rows, 0)))

    def is_trusted(self, rows: int) -> bool:
        """It has enough samples to outvote an outlier."""
        return len(self.offsets_ms.get(rows, ())) >= _TRUSTED_SAMPLES

    def observe(self, rows: int, elapsed_ms: float) -> None:
        self._passes += 1
        last_pass, self._last_pass[rows] = self._last_pass.get(rows), self._passes
        if last_pass is None:
            return  # a process's first pass at a width compiles its kernels
        if self._band not in self.base_ms:
            if self.base_ms and rows not in self._medians_ms:
                return  # the time cannot be split between two unknowns
            self.base_ms[self._band] = elapsed_ms - self._medians_ms.get(rows, 0)
        base_ms = self.base_ms[self._band]
        predicted_ms = base_ms + self._medians_ms.get(rows, 0)
        if self._passes - last_pass > _STALE_PASSES and elapsed_ms < (1 - _MAX_BASE_STEP) * predicted_ms:
            self.offsets_ms[rows] = []  # interruptions only slow a pass, so it is the old samples that are wrong
        if self.is_trusted(rows):
            limit_ms = _MAX_BASE_STEP * abs(predicted_ms)
            self.base_ms[self._band] += _BASE_GAIN * min(max(elapsed_ms - predicted_ms, -limit_ms), limit_ms)
        samples = self.offsets_ms[rows] = [*self.offsets_ms.get(rows, ()), elapsed_ms - base_ms][-_SAMPLES:]
        self._medians_ms[rows] = median(samples)

    def _nearest_base_ms(self) -> float:
        return self.base_ms[min(self.base_ms, key=lambda band: abs(band - self._band))] if self.base_ms else 0.0
