"""The options of `headrace train`."""

import argparse
import math
from collections.abc import Callable

from ._options import add_format_options, add_image_size, number, path

#: The name under which the file of `--model FILE.py:FUNCTION` is imported.
USER_MODULE = "headrace_user_model"


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "train",
        help="train a classifier or a regression",
        description="Train a classifier or a regression on a data file, or on the built-in digits.",
    )
    parser.set_defaults(run=_run)
    count = number(int, lambda value: value >= 1, "a whole number of 1 or more")
    limit = number(int, lambda value: value >= 0, "a whole number of 0 or more")
    fraction = number(float, lambda value: 0 <= value < 1, "a fraction of at least 0 and under 1")
    rate = number(float, lambda value: 0 < value < math.inf, "a number above 0")
    seed = number(int, lambda value: 0 <= value < 2**63, "a whole number from 0 to 2**63 - 1")

    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the data (default: 1,797 handwritten digits)")
    add("--samples", metavar="NAME", help="the array or column of inputs, or several with commas between")
    target = parser.add_mutually_exclusive_group().add_argument
    target("--labels", metavar="NAME", help="the array or column of classes to predict")
    target("--responses", metavar="NAME", help="the array or column of numbers to predict, or several")
    add_format_options(parser)
    add("--skip-bad", type=limit, default=0, metavar="N", help="leave out up to N unreadable samples")
    add("--test", metavar="DATA", help="data with the same names, evaluated last")
    add(
        "--validation",
        type=fraction,
        default=0.1,
        metavar="FRACTION",
        help="the share of DATA held out, 0 for none (default: 0.1)",
    )
    add("--model", default="mlp", metavar="mlp|lenet|resnet18|FILE.py:FUNCTION", help="(default: mlp)")
    add_image_size(parser)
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


def _run(options: argparse.Namespace) -> None:
    from ._training import train  # here, so that --help does not wait for torch

    train(options)
