"""`kapitsad pull`: download a model and its drafter."""

import argparse

from kapitsad.config.values import describe_size
from kapitsad.models.catalogue import NO_DRAFTER, choose, source_name
from kapitsad.models.hub import fetch, weights_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name from `kapitsad models`, or a repository id with an optional @revision")
    parser.add_argument("--drafter", help=f"a repository id, or {NO_DRAFTER} (default: the catalogue's)")


def run(args: argparse.Namespace) -> int:
    choice = choose(args.model, args.drafter, on_gpu=False)
    for source in filter(None, (choice.target, choice.drafter)):
        folder = fetch(source, update=True)
        print(f"{source_name(source)}  {describe_size(weights_bytes(folder))}  {folder}")
    return 0
