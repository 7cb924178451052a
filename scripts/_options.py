"""The options of `train`, `predict`, `inspect` and `convert`, and those that subcommands share."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

AddParser: TypeAlias = Callable[..., argparse.ArgumentParser]

#: The name under which the file of `--model FILE.py:FUNCTION` is imported.
USER_MODULE = "headrace_user_model"
_WORDS = {"True": True, "False": False, "None": None, r"\t": "\t"}
_LARGEST_IMAGE_SIZE = 4096


def add_train(add_parser: AddParser) -> None:
    parser = add_parser(
        "train",
        help="train a classifier or a regression",
        description="Train a classifier or a regression on a data file, or on the built-in digits.",
    )
    count = _number(int, lambda value: value >= 1, "a whole number of 1 or more")
    fraction = _number(float, lambda value: 0 <= value < 1, "a fraction of at least 0 and under 1")
    rate = _number(float, lambda value: 0 < value < math.inf, "a number above 0")
    seed = _number(int, lambda value: 0 <= value < 2**63, "a whole number from 0 to 2**63 - 1")

    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the data (default: 1,797 handwritten digits)")
    _add_reading(
        parser,
        samples="the array or column of inputs, or several with commas between",
        labels="the array or column of classes to predict",
        responses="the array or column of numbers to predict, or several",
    )
    add("--skip-bad", type=_limit, default=0, metavar="N", help="leave out up to N unreadable samples")
    add("--test", metavar="DATA", help="data with the same names, evaluated last")
    add(
        "--validation",
        type=fraction,
        default=0.1,
        metavar="FRACTION",
        help="the share of DATA held out, 0 for none (default: 0.1)",
    )
    add("--model", default="mlp", metavar="mlp|lenet|resnet18|FILE.py:FUNCTION", help="(default: mlp)")
    _add_image_size(parser)
    add("--epochs", type=count, metavar="N", help="the total to reach (default: 20; 5 for lenet)")
    add("--batch-size", type=count, default=64, metavar="N", help="(default: 64)")
    add("--lr", type=rate, metavar="X", help="the learning rate (default: 0.001; 0.01 for lenet)")
    add("--seed", type=seed, default=0, metavar="N", help="for the weights and the order (default: 0)")
    add("--trainers", type=count, default=1, metavar="N", help="split the MPI ranks into a tournament of N")
    add("--round-steps", type=count, metavar="N", help="steps between a tournament's rounds (default: 100)")
    add("--trace", action="store_true", help="write trace.json, which Perfetto opens, to the run folder")
    add(
        "--run-dir",
        type=path(),
        metavar="DIR",
        help="for logs and checkpoints; a run found there is resumed (default: a new folder in runs/)",
    )


def add_predict(add_parser: AddParser) -> None:
    parser = add_parser(
        "predict",
        help="write a trained run's outputs for new data",
        description="Apply a run of 'headrace train' to new data, and write a row for each of its samples.",
    )
    add = parser.add_argument
    add("run_dir", type=path(), metavar="RUN_DIR", help="the run's folder")
    add("data", metavar="DATA", help="data with the same inputs; it needs no labels")
    add("out", type=path(".csv", ".parquet", ".zarr"), metavar="OUT", help="a new .csv, .parquet or .zarr")
    add("--samples", metavar="NAME", help="the inputs' names, in the run's order, if DATA has other names")
    _add_option(parser)
    add("--model", metavar="FILE.py:FUNCTION", help="for a run that trained a network of your own")
    add("--skip-bad", type=_limit, default=0, metavar="N", help="leave up to N unreadable samples blank")
    add("--verbatim", action="store_true", help="in a CSV file, put no apostrophe before any text")


def add_inspect(add_parser: AddParser) -> None:
    parser = add_parser(
        "inspect",
        help="show what data holds, and check it",
        description="Show the fields, shapes, types, class counts and chunks of a data set.",
    )
    add = parser.add_argument
    add("data", metavar="DATA", help="the data")
    _add_reading(
        parser,
        samples="open only this array or column, or several with commas between",
        labels="the array or column whose classes to count",
        responses="arrays or columns to open beside --samples",
    )
    add("--check", action="store_true", help="read and decode every sample, and name all that fail")
    add(
        "--picture",
        type=path(".png"),
        metavar="FILE.png",
        help="save one batch of images, augmented for training",
    )
    _add_image_size(parser)


def add_convert(add_parser: AddParser) -> None:
    parser = add_parser(
        "convert",
        help="write data as a Zarr store for shuffled reading, or text as tokens",
        description="Write any data that Headrace reads as a sharded Zarr store, for shuffled reading. "
        "Without --samples, --labels and --responses, every field is kept under its own name. "
        "With --tokenizer, write text in Parquet, JSON Lines or plain files as a folder that tokens() opens.",
    )
    add = parser.add_argument
    add("data", metavar="DATA", help="a file, a folder, a glob in quotes, or a URL")
    add("out", type=path(), metavar="OUT", help="must not exist yet")
    _add_reading(
        parser,
        samples="what to store as 'samples'; several, with commas, are packed",
        labels="the array or column of classes to store as 'labels'",
        responses="the array or column to store as 'responses', or several",
    )
    add("--size", type=_side, metavar="N", help="scale each image's shorter side to N, and keep the centre")
    add(
        "--tokenizer",
        metavar="NAME_OR_FILE",
        help="a tokenizer.json, its folder, or a name on Hugging Face; --samples names the text column",
    )
    add("--end-token", metavar="TOKEN", help="ends each document; '' for none (default: the tokenizer's own)")


def add_run_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=path(), metavar="RUN_DIR", help="the job's run folder")
    parser.add_argument(
        "--trainer",
        type=int,
        metavar="N",
        help="whose stages and ranks to show, in a tournament (default: one that failed, the best, or 0)",
    )


def _add_reading(parser: argparse.ArgumentParser, *, samples: str, labels: str, responses: str) -> None:
    """The options that name fields, with these texts, and `--option`: pairs of a name and a value."""
    parser.add_argument("--samples", metavar="NAME", help=samples)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--labels", metavar="NAME", help=labels)
    target.add_argument("--responses", metavar="NAME", help=responses)
    _add_option(parser)


def _add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--option",
        type=_name_and_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of the data's format, such as decimal=, (may be repeated)",
    )


def _add_image_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image-size",
        type=_side,
        metavar="N",
        help="crop images to N by N pixels (default: 224, or 32 for mlp and lenet; less for small images)",
    )


def path(*endings: str) -> Callable[[str], Path]:
    """Asking for an ending keeps a slip of the shell's completion from overwriting data or a log."""

    def path(text: str) -> Path:
        if endings and not text.lower().endswith(endings):
            raise argparse.ArgumentTypeError(f"{text!r} does not end in {' or '.join(endings)}")
        return Path(text).expanduser()

    return path


def _number(convert: Callable[[str], float], allowed: Callable[[float], bool], wanted: str) -> Any:
    def number(text: str) -> float:
        value = convert(text)
        if not allowed(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return number


_limit = _number(int, lambda value: value >= 0, "a whole number of 0 or more")
_side = _number(
    int, lambda side: 1 <= side <= _LARGEST_IMAGE_SIZE, f"a whole number from 1 to {_LARGEST_IMAGE_SIZE}"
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
