"""The options of `headrace monitor`."""

import argparse
from collections.abc import Callable

from ._options import add_run_folder


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "monitor",
        help="watch a run in the terminal",
        description="Show a run's progress, metrics, stages and verdict, until it ends or you press Ctrl-C.",
    )
    parser.set_defaults(run=_run)
    add_run_folder(parser)
    parser.add_argument("--once", action="store_true", help="print once and exit, as when output is piped")


def _run(options: argparse.Namespace) -> None:
    from ._viewing._screen import monitor  # here, so that other commands do not wait for rich

    monitor(options.run_dir, options.trainer, once=options.once)
