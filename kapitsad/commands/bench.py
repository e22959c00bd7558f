"""`kapitsad bench` measures whole replies, and `kapitsad bench cycle` single passes."""

import argparse

from kapitsad.bench import cycle, replies


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replies.add_arguments(parser)
    parser.set_defaults(run_bench=replies.run)
    about = "time passes by rows and streams, beside mlx-lm"
    cycle_parser = parser.add_subparsers(metavar="[cycle]").add_parser("cycle", help=about, allow_abbrev=False)
    cycle.add_arguments(cycle_parser)
    cycle_parser.set_defaults(run_bench=cycle.run)


def run(args: argparse.Namespace) -> int:
    return int(args.run_bench(args))
