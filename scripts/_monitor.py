"""The options of `headrace monitor`."""

import argparse
from collections.abc import Callable
from pathlib import Path


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "monitor",
        help="watch a run in the terminal",
        description="Show a run's progress, metrics, stages and verdict, until it ends or you press Ctrl-C.",
    )
    parser.set_defaults(run=_run)
    add_run_folder(parser)
    parser.add_argument("--once", action="store_true", help="print once and exit, as when output is piped")


def add_run_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the job's run folder")
    parser.add_argument(
        "--trainer",
        type=int,
        metavar="N",
        help="whose stages and ranks to show, in a tournament (default: one that failed, the best, or 0)",
    )


def _run(options: argparse.Namespace) -> None:
    from ._viewing._live import monitor  # here, so that other commands do not wait for rich

    monitor(options.run_dir, options.trainer, once=options.once)
