"""From what a user names to a reader."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from .._data._memory import arrays_reader
from .._data._reader import Reader
from ._braces import expand_braces
from ._formats import open_path
from ._image_files import named_as_images, open_images
from ._many import join_files, with_classes
from ._messages import listed, quoted
from ._named import Channels, Fields
from ._natural import natural
from ._sample_lists import first_trainers_list

#: What operating systems, office programs and Spark leave beside data. Wildcards already skip hidden files.
_STRAY = re.compile(
    r"\._.*|\.DS_Store|__MACOSX|Thumbs\.db|desktop\.ini|~\$.*|_SUCCESS|.*\.partial-\w{8}", re.I
)


def open_data(path: Any, *, fields: Fields | None = None, stack: bool = False, **options: Any) -> Reader:
    """The reader for a file, folder, glob, Zarr URL or list of those, or for arrays in memory.

    `fields` maps each field to an array's name, or to a list of names that are flattened and packed side by
    side. Without it, each array keeps its name, and a lone array is `samples`. With `stack=True`, the arrays
    of a list keep their shape and become channels, along a new first axis.

    Several files are joined: a list in its own order, and a glob's matches in natural order (2 before 10).
    `max_files=n` keeps the first n. `classes=[names]` sets the numbering of named classes, so that test data
    can share that of the training data. Other options belong to the format.
    """
    if stack:
        fields = _as_channels(fields)
    most, classes = _checked_most(options.get("max_files")), _checked_classes(options.get("classes"))
    if classes is not None:
        options["classes"] = classes
    if (reader := arrays_reader(path, fields)) is not None:
        if unknown := [name for name in options if name != "classes"]:
            raise TypeError(
                f"open_data has no option {listed(unknown)} for data in memory. It takes 'fields', 'classes'."
            )
        return with_classes(reader, classes)
    patterns = path if isinstance(path, (list, tuple)) else [path]
    if not patterns:
        raise ValueError("open_data was given an empty list, so there is nothing to read. Give it a path.")
    paths = [match for pattern in patterns for match in _expand(pattern)][:most]
    if len(paths) > 1 and options.keys() <= {"max_files"} and named_as_images(paths):
        return open_images(paths, fields)
    alone = patterns is not path and paths == [Path(os.fsdecode(path)).expanduser()]
    readers = [with_classes(open_path(match, fields, options, alone=alone), classes) for match in paths]
    return join_files(paths, readers)


def _as_channels(fields: Fields | None) -> Fields:
    lists = {k: Channels(v) for k, v in dict(fields or {}).items() if isinstance(v, list | tuple)}
    if fields is None or not lists:
        raise ValueError("stack=True needs the arrays to stack, as in fields={'samples': ['wind', 'rain']}")
    return {**fields, **lists}


def _checked_most(most: Any) -> int | None:
    if most is not None and (isinstance(most, bool) or not isinstance(most, Integral) or int(most) < 1):
        raise ValueError(f"max_files is {most!r}, but must be a whole number of 1 or more, or None for all")
    return None if most is None else int(most)


def _checked_classes(classes: Any) -> tuple[str, ...] | None:
    if classes is None:
        return None
    # A set has no order, and so would number the classes differently in each process.
    names = () if isinstance(classes, (str, set, frozenset)) or not np.iterable(classes) else tuple(classes)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be a list of names, such as ['cat', 'owl'], not {classes!r:.200}")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes names {listed(twice)} more than once, so it has no one number")
    return tuple(map(str, names))


def _expand(pattern: object) -> Sequence[Path | str]:
    """The paths that a pattern matches. A URL stays a string."""
    if not isinstance(pattern, (str, os.PathLike)):
        raise TypeError(
            f"open_data takes paths, arrays, or a dict or tuple of arrays, not {type(pattern).__name__}. "
            "A dataset or a reader goes straight to the Loader."
        )
    text = os.fsdecode(pattern)
    if not text:
        raise FileNotFoundError("the path is an empty string. Name a file, a folder or a glob.")
    if re.match(r"\w+://", text):
        return [text]
    path = Path(text).expanduser()
    if path.exists():  # A name such as `scan[1].npy` is not a pattern.
        return [path]
    if own := first_trainers_list(path):
        return [own]
    if next(expand_braces(text)) != text:
        return [match for each in expand_braces(text) for match in _expand(each)]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob also matches hidden files)
    spelled_out = set(path.parts)
    matches = [
        match for match in matches if not any(map(_STRAY.fullmatch, set(Path(match).parts) - spelled_out))
    ]
    if not any(map(os.path.exists, matches)):
        where = "" if path.is_absolute() else f" in {quoted(Path.cwd())}"
        raise FileNotFoundError(f"no file or folder matches {text!r}{where}. Check the path.")
    return [Path(match) for match in sorted(matches, key=natural)]
