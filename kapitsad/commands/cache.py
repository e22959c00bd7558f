"""`kapitsad cache`: show or clear the disk tier, which has a folder for each model as it was loaded."""

import argparse
import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from kapitsad.config import home
from kapitsad.config.values import describe_size
from kapitsad.telemetry.table import print_table


class Usage(NamedTuple):
    used_at: float
    folder: Path
    num_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="(default: show)")


def run(args: argparse.Namespace) -> int:
    usages = [usage for usage in survey() if usage.num_bytes]
    total = describe_size(sum(usage.num_bytes for usage in usages))
    if args.action == "clear":
        for file in home.caches().rglob("*"):
            if not file.is_dir():  # folders stay, for a daemon that is writing into one
                file.unlink(missing_ok=True)
        print(f"Removed {total} from {home.caches()}")
        return 0
    if usages:
        lines = [
            (folder.name, describe_size(num_bytes), time.strftime("%Y-%m-%d %H:%M", time.localtime(used_at)))
            for used_at, folder, num_bytes in usages
        ]
        print_table([("MODEL", "SIZE", "LAST USED"), *lines])
    print(f"{total} in {home.caches()}")
    return 0


def survey() -> list[Usage]:
    """Most recently used first."""
    usages = []
    for folder in home.caches().glob("*/"):
        num_bytes = 0
        for file in folder.rglob("*"):
            with contextlib.suppress(OSError):  # a running daemon may have just evicted it
                num_bytes += file.stat().st_size
        usages.append(Usage(folder.stat().st_mtime, folder, num_bytes))
    return sorted(usages, reverse=True)
