"""`kapitsad pull`: download a model and its drafter, and put them on record."""

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from huggingface_hub import constants
from huggingface_hub.utils.tqdm import disable_progress_bars

from kapitsad.config.values import describe_size
from kapitsad.models import hub, pulled
from kapitsad.models.catalogue import HEAD_DRAFTER, NO_DRAFTER, Choice, choose, source_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name from `kapitsad models`, or a repository id with an optional @revision")
    parser.add_argument(
        "--drafter", help=f"a repository id, {HEAD_DRAFTER} or {NO_DRAFTER} (default: as before, or the catalogue's)"
    )


def run(args: argparse.Namespace) -> int:
    choice = choose(args.model, args.drafter, on_gpu=False)
    if args.drafter is None:
        choice = choose(args.model, _earlier_drafter(choice), on_gpu=False)
    pull(choice, sys.stdout)
    if constants.HF_HUB_OFFLINE:
        print("kapitsad: HF_HUB_OFFLINE is set, so nothing was updated", file=sys.stderr)
    return 0


def pull(choice: Choice, output: TextIO) -> None:
    """The model is on record as soon as it is whole, whatever becomes of its drafter."""
    named = HEAD_DRAFTER if choice.wants_head else str(choice.drafter or NO_DRAFTER)
    if not sys.stderr.isatty():
        disable_progress_bars()

    def fetch(source: Path | hub.Repo, drafter: str | None) -> Path:
        with _dying_at_ctrl_c():
            folder = hub.fetch(source) if isinstance(source, Path) else hub.update(source)
        if isinstance(choice.target, hub.Repo):
            files = {} if isinstance(source, Path) else {str(folder): hub.wanted_files(folder)}
            pulled.add(pulled.Pulled(str(choice.target), drafter, time.time(), files))
        print(f"{source_name(source)}  {describe_size(hub.weights_bytes(folder))}  {folder}", file=output, flush=True)
        return folder

    # A drafter that is named but missing would keep the model from loading, so it goes on record only once it is here.
    target_folder = fetch(choice.target, _earlier_drafter(choice))
    drafter = None if choice.drafter_is_automatic else named
    if source := choice.drafter_for(target_folder):
        fetch(source, drafter)
    elif isinstance(choice.target, hub.Repo):
        pulled.add(pulled.Pulled(str(choice.target), drafter, time.time(), {}))


def _earlier_drafter(choice: Choice) -> str | None:
    return next((entry.drafter for entry in pulled.read() if entry.id.lower() == choice.name.lower()), None)


@contextlib.contextmanager
def _dying_at_ctrl_c() -> Iterator[None]:
    """Let Ctrl-C kill the process. A KeyboardInterrupt would wait for the download threads, perhaps for an hour."""
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
