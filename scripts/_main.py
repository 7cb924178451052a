"""The `headrace` command."""

import argparse
import re
import traceback
from collections.abc import Sequence

from . import _monitor, _report
from ._options import USER_MODULE, add_convert, add_inspect, add_predict, add_train
from ._ranks import among_ranks, fail_together, heard_once
from ._terminal import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with the given arguments, or the process's own, and return its exit status."""
    parser = argparse.ArgumentParser(prog="headrace", description="Keeps PyTorch training fed.")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for add in (add_train, add_predict, _monitor.add_to, _report.add_to, add_inspect, add_convert):
        add(subparsers.add_parser)
    with heard_once():
        options = parser.parse_args(arguments)
    try:
        _run(options)
    except KeyboardInterrupt:
        if among_ranks():
            raise  # which ends the job with one line, without waiting for the other ranks
        return fail_together("headrace: interrupted", 130)
    except Exception as error:
        if not _is_mistake(error):
            raise
        return fail_together(f"headrace: {printable(_message(error))}", 1)
    return 0


def _run(options: argparse.Namespace) -> None:
    # Imported here, so that --help and the viewers do not wait for torch.
    if options.command == "train":
        from ._training import train as run
    elif options.command == "predict":
        from ._predict import predict as run
    elif options.command == "inspect":
        from ._inspect import inspect as run
    elif options.command == "convert":
        from ._convert import convert as run
    else:
        run = options.run
    run(options)


def _is_mistake(error: Exception) -> bool:
    """Whether the error reports bad input. A fault in code, ours or the user's, keeps its traceback."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if USER_MODULE in modules:
        return False
    if isinstance(error, RuntimeError):  # the trainer's refusal of a folder in use, but none of torch's
        return bool(modules[-1].startswith("headrace.trainer."))
    return isinstance(error, (OSError, ValueError, KeyError, ModuleNotFoundError))


def _message(error: Exception) -> str:
    # str() of a KeyError would put the whole sentence in quotes.
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    message = "; ".join([str(text), *getattr(error, "__notes__", ())])
    return re.sub(r"\bskip_bad=", "--skip-bad ", message)
