"""The options of `headrace train`."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

#: The name under which the file of `--model FILE.py:FUNCTION` is imported.
USER_MODULE = "headrace_user_model"

_Number = TypeVar("_Number", int, float)


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "train",
        help="train a classifier or a regression",
        description="Train a classifier or a regression on a data file, or on the built-in digits.",
    )
    parser.set_defaults(run=_run)
    count = _number(int, lambda value: value >= 1, "a whole number of 1 or more")
    fraction = _number(float, lambda value: 0 <= value < 1, "a fraction of at least 0 and under 1")
    rate = _number(float, lambda value: 0 < value < math.inf, "a number above 0")
    seed = _number(int, lambda value: 0 <= value < 2**63, "a whole number from 0 to 2**63 - 1")

    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the data (default: 1,797 handwritten digits)")
    add("--samples", metavar="NAME", help="the array or column of inputs, or several with commas between")
    target = parser.add_mutually_exclusive_group().add_argument
    target("--labels", metavar="NAME", help="the array or column of classes to predict")
    target("--responses", metavar="NAME", help="the array or column of numbers to predict, or several")
    add("--test", metavar="DATA", help="data with the same names, evaluated last")
    add(
        "--validation",
        type=fraction,
        default=0.1,
        metavar="FRACTION",
        help="the share of DATA held out, 0 for none (default: 0.1)",
    )
    add("--model", default="mlp", metavar="mlp|lenet|FILE.py:FUNCTION", help="(default: mlp)")
    add("--epochs", type=count, metavar="N", help="the total to reach (default: 20; 5 for lenet)")
    add("--batch-size", type=count, default=64, metavar="N", help="(default: 64)")
    add("--lr", type=rate, metavar="X", help="the learning rate (default: 0.001; 0.01 for lenet)")
    add("--seed", type=seed, default=0, metavar="N", help="for the weights and the order (default: 0)")
    add(
        "--run-dir",
        type=lambda text: Path(text).expanduser(),
        metavar="DIR",
        help="for logs and checkpoints; a run found there is resumed (default: a new folder in runs/)",
    )


def _number(
    convert: Callable[[str], _Number], allowed: Callable[[_Number], bool], wanted: str
) -> Callable[[str], _Number]:
    def number(text: str) -> _Number:
        value = convert(text)
        if not allowed(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return number


def _run(options: argparse.Namespace) -> None:
    from ._training import train  # here, so that --help does not wait for torch

    train(options)
