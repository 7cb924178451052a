"""Options that several subcommands take."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

_Number = TypeVar("_Number", int, float)

_WORDS = {"True": True, "False": False, "None": None, r"\t": "\t"}
_LARGEST_IMAGE_SIZE = 4096


def number(
    convert: Callable[[str], _Number], allowed: Callable[[_Number], bool], wanted: str
) -> Callable[[str], _Number]:
    def number(text: str) -> _Number:
        value = convert(text)
        if not allowed(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return number


image_side = number(
    int, lambda side: 1 <= side <= _LARGEST_IMAGE_SIZE, f"a whole number from 1 to {_LARGEST_IMAGE_SIZE}"
)


def path(*endings: str) -> Callable[[str], Path]:
    """Asking for an ending keeps a slip of the shell's completion from overwriting data or a log."""

    def path(text: str) -> Path:
        if endings and not text.lower().endswith(endings):
            raise argparse.ArgumentTypeError(f"{text!r} does not end in {endings[0]}")
        return Path(text).expanduser()

    return path


def add_run_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=path(), metavar="RUN_DIR", help="the job's run folder")
    parser.add_argument(
        "--trainer",
        type=int,
        metavar="N",
        help="whose stages and ranks to show, in a tournament (default: one that failed, the best, or 0)",
    )


def add_format_options(parser: argparse.ArgumentParser) -> None:
    """`--option`, which gives `options.option` as pairs of a name and a value."""
    parser.add_argument(
        "--option",
        type=_name_and_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of the data's format, such as decimal=, (may be repeated)",
    )


def add_image_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image-size",
        type=image_side,
        metavar="N",
        help="crop images to N by N pixels (default: 224, or 32 for mlp and lenet; less for small images)",
    )


def _name_and_value(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    name = name.replace("-", "_")
    if not equals or not name.isidentifier() or name in ("path", "fields"):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a format's option as NAME=VALUE, such as decimal=,"
        )
    try:
        return name, json.loads(value)
    except ValueError:
        return name, _WORDS.get(value, value)
