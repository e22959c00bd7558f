"""The `kapitsad` command. Only the chosen subcommand's module is imported."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kapitsad import __version__
from kapitsad.errors import Refused


class _Command(NamedTuple):
    module: str
    about: str
    add_arguments: str | None = "add_arguments"
    run: str = "run"
    """The names of the module's functions, which take the subcommand's parser and its parsed arguments."""


_COMMANDS = {
    "serve": _Command("commands.serve", "serve a model over the OpenAI and Anthropic APIs"),
    "service": _Command("commands.service", "run the daemon in the background, under launchd"),
    "connect": _Command("commands.connect", "print an editor's or agent's settings for the running daemon"),
    "models": _Command("models.catalogue", "list the models known by name", None, "run_models"),
    "pull": _Command("models.catalogue", "download a model and its drafter", "add_pull_arguments", "run_pull"),
    "doctor": _Command("commands.doctor", "check this machine, the settings and the service", None),
    "budget": _Command("commands.budget", "show or reset the measured costs and calibration"),
    "cache": _Command("commands.cache", "show or clear the prefixes kept on disk"),
    "bench": _Command("bench", "measure speed on this machine"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale without α must not stop a command
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="kapitsad", description="A local inference server for the Mac.")
    parser.add_argument("--version", action="version", version=f"kapitsad {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        subparser = subparsers.add_parser(name, help=command.about, description=command.about, allow_abbrev=False)
        if words[:1] == [name]:
            module, run = importlib.import_module(f"kapitsad.{command.module}"), command.run
            if command.add_arguments:
                getattr(module, command.add_arguments)(subparser)
    args = parser.parse_args(words or ["--help"])
    try:
        return int(getattr(module, run)(args))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would raise again
        return 141
    except (Refused, OSError) as error:
        print(f"kapitsad: {error}", file=sys.stderr)
        return 1
