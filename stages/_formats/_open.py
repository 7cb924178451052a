"""From what a user names to a reader. To add a format, write its file and add its line to `FORMATS`."""

import glob
import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import whole_number
from ...store._internal import is_on_local_disk
from .._data._memory import arrays_reader, is_xarray
from .._data._named import Channels, Fields
from .._data._reader import Reader, listed, quoted
from .._views._view import leaves
from ._files import head_of, natural
from ._hdf5 import is_hdf5, open_hdf5
from ._held_out import with_real_labels, with_training_classes
from ._idx import is_idx, open_idx
from ._image_fields import checked_choice, with_images
from ._image_files import (
    is_image,
    is_image_folder,
    named_as_images,
    open_image,
    open_image_folder,
    open_images,
)
from ._labelled import is_netcdf3, lined_up, open_netcdf3, open_xarray
from ._many import join_files, with_classes
from ._matlab import is_matlab, open_matlab
from ._numpy import is_npy, is_npz, open_npy, open_npz
from ._sample_lists import first_trainers_list, is_sample_list, open_sample_list
from ._tables import is_csv, is_image_list, is_parquet, open_csv, open_parquet
from ._tar import is_tar, open_tar
from ._unread import refuse_by_signature
from ._versions import FileVersion
from ._zarr import is_zarr, open_zarr, open_zarr_url

#: What operating systems, office programs and Spark leave beside data. Wildcards already skip hidden files.
_STRAY = re.compile(
    r"\._.*|\.DS_Store|__MACOSX|Thumbs\.db|desktop\.ini|~\$.*|_SUCCESS|.*\.partial-\w{8}", re.I
)
_BRACES = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}")


class Format(NamedTuple):
    name: str
    #: Given a path and the file's first bytes (none for a folder). It imports no heavy library.
    matches: Callable[[Path, bytes], bool]
    #: Given the path and `fields`. Its keyword-only parameters are the format's options.
    open: Callable[..., Reader]


#: The first match wins, so formats told by their content come before those told by their name.
FORMATS = [
    Format("Zarr", is_zarr, open_zarr),
    Format(".npy", is_npy, open_npy),
    Format(".npz", is_npz, open_npz),
    Format("MATLAB", is_matlab, open_matlab),
    Format("WebDataset tar", is_tar, open_tar),
    Format("netCDF-3", is_netcdf3, open_netcdf3),
    Format("HDF5", is_hdf5, open_hdf5),
    Format("Parquet", is_parquet, open_parquet),
    Format("image", is_image, open_image),
    Format("IDX", is_idx, open_idx),
    Format("LBANN sample list", is_sample_list, open_sample_list),
    Format("image list", is_image_list, open_csv),
    Format("CSV", is_csv, open_csv),
    Format("image folder", is_image_folder, open_image_folder),
]


#: Options for any format. One whose `open` takes such an option gets it; `open_data` applies it for the rest.
_COMMON = ("classes", "max_files")
_URL = Format("remote Zarr", lambda path, head: False, open_zarr_url)


def open_data(path: Any, *, fields: Fields | None = None, stack: bool = False, **options: Any) -> Reader:
    """The reader for a file, folder, glob, Zarr URL or list of those, for arrays in memory, or xarray's.

    `fields` maps each field to an array's name, or to a list of names that are flattened and packed side by
    side. Without it, each array keeps its name, and a lone array is `samples`. With `stack=True`, the arrays
    of a list keep their shape and become channels, along a new first axis.

    Several files are joined: a list in its own order, and a glob's matches in natural order (2 before 10).
    Files that have times are joined in the order of those.
    `max_files=n` keeps the first n. `classes=[names]` sets the numbering of named classes, so that test data
    can share that of the training data. Image files that are targets or not 8-bit pictures keep their values;
    `images="rgb"` makes uint8 RGB of all, and `images="stored"` of none. Other options belong to the format.
    """
    if stack:
        fields = _as_channels(fields)
    if (most := options.get("max_files")) is not None:
        most = whole_number("max_files", most, 1)
    if (classes := _checked_classes(options.get("classes"))) is not None:
        options["classes"] = classes
    if is_xarray(path):
        _check_options(options, ["dimension", "coordinates", "classes"], "xarray's objects")
        options.pop("classes", None)
        return with_classes(open_xarray(path, fields, **options), classes)
    if (reader := arrays_reader(path, fields, options.get("dimension"))) is not None:
        _check_options(options, ["classes", "dimension"], "data in memory")
        return with_classes(reader, classes)
    images = checked_choice(options.pop("images", "auto"))
    patterns = path if isinstance(path, (list, tuple)) else [path]
    if not patterns:
        raise ValueError("open_data was given an empty list, so there is nothing to read. Give it a path.")
    paths = [match for pattern in patterns for match in expand(pattern)][:most]
    if len(paths) > 1 and options.keys() <= {"max_files"} and named_as_images(paths):
        reader = open_images(paths, fields)
        return _located(with_images(reader, [reader], fields, images), paths)
    alone = patterns is not path and paths == [Path(os.fsdecode(path)).expanduser()]
    parts = [_open_path(match, fields, options, alone=alone) for match in paths]
    if classes is None:
        parts = [with_real_labels(match, part, fields) for match, part in zip(paths, parts, strict=True)]
    ordered, lined = lined_up(paths, parts, partial(_open_path, fields=None, options=options))
    reader = join_files(ordered, [with_classes(part, classes) for part in lined])
    if classes is None:
        reader = with_training_classes(reader, patterns, paths, parts[0], fields, partial(_open_all, options))
    return _located(with_images(reader, parts, fields, images), paths)


def _located(reader: Reader, paths: Sequence[Path | str]) -> Reader:
    local = all(isinstance(path, Path) and is_on_local_disk(path) for path in (paths[0], paths[-1]))
    for leaf in leaves(reader):
        leaf.on_local_disk = local
    return reader


def _open_all(options: Mapping[str, Any], paths: Sequence[Path], fields: Fields) -> Reader:
    return join_files(paths, [_open_path(path, fields, options) for path in paths])


def _as_channels(fields: Fields | None) -> Fields:
    lists = {k: Channels(v) for k, v in dict(fields or {}).items() if isinstance(v, list | tuple)}
    if fields is None or not lists:
        raise ValueError("stack=True needs the arrays to stack, as in fields={'samples': ['wind', 'rain']}")
    return {**fields, **lists}


def _check_options(options: Mapping[str, Any], known: Sequence[str], what: str) -> None:
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"open_data has no option {listed(unknown)} for {what}. "
            f"It takes {listed(dict.fromkeys(['fields', *known]))}."
        )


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


def _open_path(
    path: Path | str, fields: Fields | None, options: Mapping[str, Any], *, alone: bool = False
) -> Reader:
    """The reader for a file or folder, or, given a string, a URL. `alone` is outside any glob or list."""
    name, _, open_ = _URL if isinstance(path, str) else _format_of(path)
    parameters = inspect.signature(open_).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if alone and options.get("max_files") and "max_files" not in known and Path(path).is_dir():
        raise TypeError(
            f"max_files counts the paths in a glob or a list, but {quoted(path)} is one {name} data set, so "
            "all of it would be read. Take a part of it with subset()."
        )
    example = f" such as {quoted(path)}" if isinstance(path, Path) else ""  # A URL may hold a password.
    _check_options(options, [*known, *_COMMON], f"{name} data{example}")
    with FileVersion.of(path) if isinstance(path, Path) and path.is_file() else nullcontext():
        return open_(path, fields, **{option: options[option] for option in options if option in known})


def _format_of(path: Path) -> Format:
    head = b"" if path.is_dir() else _checked_head(path)
    if head.startswith((b"II*\0", b"MM\0*")):  # A DICOM file may begin as a TIFF one.
        refuse_by_signature(path, head)
    for candidate in FORMATS:
        if candidate.matches(path, head):
            return candidate
    names = ", ".join(candidate.name for candidate in FORMATS)
    if path.is_dir():
        raise ValueError(
            f"the folder {quoted(path)} is not a data set in a known format ({names}). "
            f"Name a file in it, or join several with a glob such as {quoted(path / _commonest(path))}."
        )
    refuse_by_signature(path, head)
    raise ValueError(
        f"{quoted(path)} is in no known format ({names}): it starts with {head[:24]!r}. "
        "Save it in one of those, or give the loader a reader of your own."
    )


def _commonest(folder: Path) -> str:
    """A pattern for the kind of file that a folder has most of."""
    suffixes = Counter(file.suffix for file in islice(folder.iterdir(), 1000) if file.suffix)
    return f"*{max(suffixes, key=suffixes.__getitem__, default='.npy')}"


def _checked_head(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(
            f"{quoted(path)} is a pipe or a device, which cannot be read at random. Save the data to a file."
        )
    if not (head := head_of(path)):
        raise ValueError(f"{quoted(path)} is empty (0 bytes), so it has no samples. Copy or write it again.")
    return head


def expand(pattern: object) -> Sequence[Path | str]:
    """The paths that a pattern matches. A URL stays a string."""
    if not isinstance(pattern, (str, os.PathLike)):
        raise TypeError(
            "open_data takes paths, arrays, a dict or tuple of arrays, or one xarray object, not "
            f"{type(pattern).__name__}. A dataset or a reader goes straight to the Loader."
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
    if next(_expand_braces(text)) != text:
        return [match for each in _expand_braces(text) for match in expand(each)]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob also matches hidden files)
    spelled_out = set(path.parts)
    matches = [
        match for match in matches if not any(map(_STRAY.fullmatch, set(Path(match).parts) - spelled_out))
    ]
    if not any(map(os.path.exists, matches)):
        where = "" if path.is_absolute() else f" in {quoted(Path.cwd())}"
        raise FileNotFoundError(f"no file or folder matches {text!r}{where}. Check the path.")
    return [Path(match) for match in sorted(matches, key=natural)]


def _expand_braces(pattern: str) -> Iterator[str]:
    """`{000..009}` and `{train,extra}`, as in a shell. Lazily, so a mistyped range ends at a missing file."""
    if (group := _BRACES.search(pattern)) is None:
        yield pattern
        return
    first, last, words = group.groups()
    for choice in words.split(",") if words else _numbers(first, last):
        yield from _expand_braces(pattern[: group.start()] + choice + pattern[group.end() :])


def _numbers(first: str, last: str) -> Iterable[str]:
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    step = 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))
