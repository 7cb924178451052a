"""The options of `headrace inspect`."""

import argparse
from collections.abc import Callable

from ._options import add_format_options, add_image_size, path


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "inspect",
        help="show what data holds, and check it",
        description="Show the fields, shapes, types, class counts and chunks of a data set.",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("data", metavar="DATA", help="the data")
    add("--samples", metavar="NAME", help="open only this array or column, or several with commas between")
    target = parser.add_mutually_exclusive_group().add_argument
    target("--labels", metavar="NAME", help="the array or column whose classes to count")
    target("--responses", metavar="NAME", help="arrays or columns to open beside --samples")
    add_format_options(parser)
    add("--check", action="store_true", help="read and decode every sample, and name all that fail")
    add(
        "--picture",
        type=path(".png"),
        metavar="FILE.png",
        help="save one batch of images, augmented for training",
    )
    add_image_size(parser)


def _run(options: argparse.Namespace) -> None:
    from ._inspecting import inspect  # here, so that --help does not wait for torch

    inspect(options)
