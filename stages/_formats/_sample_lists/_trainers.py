"""One list per trainer: `t0_train.txt`, `t1_train.txt` and so on stand for `train.txt`."""

import os
import re
from numbers import Integral
from pathlib import Path

from .._files import head_of
from .._messages import quoted
from ._text import is_sample_list


def first_trainers_list(path: Path) -> Path | None:
    """The list that stands for `path`, which does not exist."""
    first = _numbered(path, 0)
    if not os.path.isfile(first):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        return None
    return first if is_sample_list(first, head_of(first)) else None


def list_for(path: Path, trainer: int | None) -> Path:
    if trainer is None:
        return path
    if isinstance(trainer, bool) or not isinstance(trainer, Integral) or trainer < 0:
        raise ValueError(f"trainer is {trainer!r}, but must be a trainer's index: 0, 1 and so on")
    common = path.parent / re.sub("^t[0-9]+_", "", path.name)
    own = _numbered(common, trainer)
    if own.exists():
        return own
    if path == common and not _numbered(common, 0).exists():
        return path  # All trainers share it.
    raise FileNotFoundError(
        f"trainer {trainer} has no list {quoted(own)}, though others have their own. "
        "Write one for each trainer."
    )


def _numbered(path: Path, trainer: int) -> Path:
    return path.parent / f"t{trainer}_{path.name}"
