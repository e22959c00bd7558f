"""`kapitsad models`: list the models known by name."""

import argparse

from kapitsad.config.values import describe_size
from kapitsad.models.catalogue import CATALOGUE
from kapitsad.models.hub import find_cached
from kapitsad.telemetry.table import print_table


def run(args: argparse.Namespace) -> int:
    lines = [("NAME", "WEIGHTS", "PULLED", "TARGET", "DRAFTER")]
    for entry in CATALOGUE:
        pulled = "no" if not find_cached(entry.target) else "yes" if find_cached(entry.drafter) else "target only"
        lines.append(
            (entry.name, f"~{describe_size(entry.approximate_bytes)}", pulled, entry.target.id, entry.drafter.id)
        )
    print_table(lines)
    return 0
