"""The `headrace` command."""

import argparse
import sys
import traceback
from collections.abc import Sequence

from . import _train
from ._terminal import printable

_SUBCOMMANDS = (_train,)
#: What Headrace raises for bad input. Any other error is a fault, and keeps its traceback.
_MISTAKES = (OSError, ValueError, KeyError, ModuleNotFoundError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with the given arguments, or the process's own, and return its exit status."""
    parser = argparse.ArgumentParser(prog="headrace", description="Keeps PyTorch training fed.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_to(subparsers.add_parser)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except KeyboardInterrupt:
        print("headrace: interrupted", file=sys.stderr)
        return 130
    except _MISTAKES as error:
        if _passed_through_users_code(error):
            raise
        print(f"headrace: {printable(_message(error))}", file=sys.stderr)
        return 1
    return 0


def _passed_through_users_code(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == _train.USER_MODULE for frame, _ in frames)


def _message(error: Exception) -> str:
    # str() of a KeyError would put the whole sentence in quotes.
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    return "; ".join([str(text), *getattr(error, "__notes__", ())])
