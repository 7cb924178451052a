"""From what a user names to a reader."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from .._reader import Reader
from ._binary import quoted
from ._formats import open_path
from ._many import join_files
from ._memory import arrays_reader
from ._named import Fields, listed


def open_data(path: Any, *, fields: Fields | None = None, **options: Any) -> Reader:
    """The reader for a file, folder, glob or list of paths, or for arrays in memory.

    `fields` maps each field to an array's name, or to a list of names that are flattened and packed side by
    side. Without it, each array keeps its name, and a lone array is `samples`.

    Several files are joined: a list in its own order, and a glob's matches in natural order (2 before 10).
    """
    if (reader := arrays_reader(path, fields)) is not None:
        if options:
            raise TypeError(
                f"open_data has no option {listed(options)} for data in memory. It takes 'fields'."
            )
        return reader
    patterns = path if isinstance(path, (list, tuple)) else [path]
    if not patterns:
        raise ValueError("open_data was given an empty list, so there is nothing to read. Give it a path.")
    paths = [match for pattern in patterns for match in _expand(pattern)]
    return join_files(paths, [open_path(match, fields, options) for match in paths])


def _expand(pattern: object) -> list[Path]:
    if not isinstance(pattern, (str, os.PathLike)):
        raise TypeError(
            f"open_data takes paths, arrays, or a dict or tuple of arrays, not {type(pattern).__name__}. "
            "A dataset or a reader goes straight to the Loader."
        )
    text = os.fsdecode(pattern)
    if not text:
        raise FileNotFoundError("the path is an empty string. Name a file, a folder or a glob.")
    if re.match(r"\w+://", text):
        raise ValueError(f"{text!r} is a URL, and only local paths can be read. Copy the data to a disk.")
    path = Path(text).expanduser()
    if path.exists():  # A name such as `scan[1].npy` is not a pattern.
        return [path]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob also matches hidden files)
    if not any(map(os.path.exists, matches)):
        where = "" if path.is_absolute() else f" in {quoted(Path.cwd())}"
        raise FileNotFoundError(f"no file or folder matches {text!r}{where}. Check the path.")
    return [Path(match) for match in sorted(matches, key=_natural)]


def _natural(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name
