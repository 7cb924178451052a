"""The options of `headrace report`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from ._monitor import add_run_folder


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "report",
        help="write a run's curves and verdict as a web page",
        description="Write one self-contained HTML page with a run's verdict, curves, stages and ranks.",
    )
    parser.set_defaults(run=_run)
    add_run_folder(parser)
    parser.add_argument(
        "--output", type=_html_path, metavar="FILE.html", help="where to write (default: RUN_DIR/report.html)"
    )


def _html_path(text: str) -> Path:
    # Also keeps a slip of the shell's completion from overwriting a log.
    if not text.lower().endswith((".html", ".htm")):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .html")
    return Path(text).expanduser()


def _run(options: argparse.Namespace) -> None:
    from ._viewing._saving import report

    report(options.run_dir, options.trainer, options.output or options.run_dir / "report.html")
