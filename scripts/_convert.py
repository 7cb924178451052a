"""The options of `headrace convert`."""

import argparse
from collections.abc import Callable

from ._options import add_format_options, image_side, path


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "convert",
        help="write data as a Zarr store for shuffled reading",
        description="Write any data that Headrace reads as a sharded Zarr store, for shuffled reading. "
        "Without --samples, --labels and --responses, every field is kept under its own name.",
    )
    parser.set_defaults(run=_run)

    add = parser.add_argument
    add("data", metavar="DATA", help="a file, a folder, a glob in quotes, or a URL")
    add("out", type=path(), metavar="OUT.zarr", help="must not exist yet")
    add("--samples", metavar="NAME", help="what to store as 'samples'; several, with commas, are packed")
    target = parser.add_mutually_exclusive_group().add_argument
    target("--labels", metavar="NAME", help="the array or column of classes to store as 'labels'")
    target("--responses", metavar="NAME", help="the array or column to store as 'responses', or several")
    add(
        "--size",
        type=image_side,
        metavar="N",
        help="scale each image's shorter side to N, and keep the centre",
    )
    add_format_options(parser)


def _run(options: argparse.Namespace) -> None:
    from ._converting import convert  # here, so that --help does not wait for torch

    convert(options)
