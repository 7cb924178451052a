"""The options of `headrace report`."""

import argparse
from collections.abc import Callable

from ._options import add_run_folder, path


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "report",
        help="write a run's curves and verdict as a web page",
        description="Write one self-contained HTML page with a run's verdict, curves, stages and ranks.",
    )
    parser.set_defaults(run=_run)
    add_run_folder(parser)
    parser.add_argument(
        "--output",
        type=path(".html", ".htm"),
        metavar="FILE.html",
        help="where to write (default: RUN_DIR/report.html)",
    )


def _run(options: argparse.Namespace) -> None:
    from ._viewing._page import report

    report(options.run_dir, options.trainer, options.output or options.run_dir / "report.html")
