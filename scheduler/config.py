"""The engine's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Speculation = Literal["tree", "chain", "off"]
DEFAULT_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)


@dataclass(frozen=True)
class EngineConfig:
    speculation: Speculation = "tree"
    batch: Literal["chains", "trees"] = "chains"
    """What streams that decode together verify, when `speculation` is tree."""
    rows: tuple[int, ...] = DEFAULT_ROWS
    """The row counts that the budget may choose from."""
    forced_rows: int | None = None
    """For benchmarks: every cycle drafts, each member verifies this many rows, and calibration's fits are not used."""
    max_batch: int = 16
    max_queue: int = 256
    max_context_tokens: int | None = None
    memory_limit_bytes: int | None = None
    """For weights, live sequences, caches and scratch together."""
    prefill_slice_ms: float | None = None
    """The longest that a pass which reads prompts should take. Without it, the engine chooses."""
    stall_timeout_s: float = 120.0
    """A client that leaves its stream full for this long is dropped."""
    hang_timeout_s: float = 600.0
    """A device call that takes this long fails the engine. A first pass may spend minutes compiling."""
    prefix_cache: bool = True
    disk_cache_folder: Path | None = None
    """Must be specific to the exact weights, drafter and precision."""
    disk_cache_bytes: int = 10 * 2**30
    """For that folder and its siblings, which are other models', together."""
    disk_idle_s: float = 30.0
    """A conversation is written once it has rested this long, so that a busy agent does not rewrite it every turn."""
    budget_file: Path | None = None
    """Must be specific to the model, drafter, chip and MLX version."""
