"""The stored budget: cost tables, and the records from which the calibration is refitted."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import structlog

from kapitsad.scheduler.budget.budget import KfBudget
from kapitsad.scheduler.budget.calibration import MAX_DEPTH, Calibration
from kapitsad.scheduler.budget.costs import CostTable
from kapitsad.scheduler.config import DEFAULT_ROWS
from kapitsad.scheduler.files import replacing
from kapitsad.scheduler.report import Acceptance, CurveKey, Record

VERSION = 1
_log = structlog.get_logger()


class BudgetFileError(Exception):
    pass


def encode(budget: KfBudget) -> bytes:
    costs = {m: {"base_ms": t.base_ms, "offsets_ms": t.offsets_ms} for m, t in budget.costs.items() if t.offsets_ms}
    records = [(*key, round(q, 5), accepted) for key, q, accepted in budget.calibration.records]
    return json.dumps({"version": VERSION, "costs": costs, "records": records}).encode()


def write(path: Path, encoded: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(encoded)
    except OSError as error:
        _log.warning("budget not saved", path=str(path), reason=str(error))


def read(path: Path, rows: Sequence[int] = DEFAULT_ROWS) -> KfBudget:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERSION:
            raise ValueError(f"its format is version {stored['version']}, and this release reads {VERSION}")
        costs = {int(members): _cost_table(table) for members, table in stored["costs"].items()}
        return KfBudget(rows, Calibration(_record(*fields) for fields in stored["records"]), costs)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BudgetFileError(f"{path} cannot be used: {error}") from error


def read_or_start(path: Path | None, rows: Sequence[int]) -> KfBudget:
    if path and path.exists():
        try:
            return read(path, rows)
        except BudgetFileError as error:
            _log.warning("measuring the budget again", reason=str(error))
    return KfBudget(rows)


def _cost_table(stored: dict[str, Any]) -> CostTable:
    if any(int(rows) < 1 for rows in stored["offsets_ms"]):
        raise ValueError("a row count is below 1")
    return CostTable(
        {int(band): _finite(ms) for band, ms in stored["base_ms"].items()},
        {int(rows): [_finite(ms) for ms in samples] for rows, samples in stored["offsets_ms"].items()},
    )


def _record(source: str, acceptance: Acceptance, depth: int, q: float, accepted: bool) -> Record:
    if acceptance not in get_args(Acceptance) or not 1 <= depth <= MAX_DEPTH:
        raise ValueError(f"no curve is kept for {acceptance} at depth {depth}")
    return Record(CurveKey(str(source), acceptance, int(depth)), _finite(q), bool(accepted))


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number")
    return float(value)
