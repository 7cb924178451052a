"""The table of formats. To add one, write its file and add its line."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .._data._reader import Reader
from ._files import head_of
from ._hdf5 import is_hdf5, open_hdf5
from ._idx import is_idx, open_idx
from ._image_files import (
    is_image,
    is_image_folder,
    is_image_list,
    open_image,
    open_image_folder,
    open_image_list,
)
from ._messages import listed, quoted
from ._named import Fields
from ._npy import is_npy, open_npy
from ._npz import is_npz, open_npz
from ._sample_lists import is_sample_list, open_sample_list
from ._tables import is_csv, is_parquet, open_csv, open_parquet
from ._tar import is_tar, open_tar
from ._zarr import is_zarr, open_zarr, open_zarr_url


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
    Format("WebDataset tar", is_tar, open_tar),
    Format("HDF5", is_hdf5, open_hdf5),
    Format("Parquet", is_parquet, open_parquet),
    Format("image", is_image, open_image),
    Format("IDX", is_idx, open_idx),
    Format("LBANN sample list", is_sample_list, open_sample_list),
    Format("image list", is_image_list, open_image_list),
    Format("CSV", is_csv, open_csv),
    Format("image folder", is_image_folder, open_image_folder),
]


#: Options for any format. One whose `open` takes such an option gets it; `open_data` applies it for the rest.
_COMMON = ("classes", "max_files")
_URL = Format("remote Zarr", lambda path, head: False, open_zarr_url)


def open_path(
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
    if unknown := [option for option in options if option not in (*known, *_COMMON)]:
        example = f" such as {quoted(path)}" if isinstance(path, Path) else ""  # A URL may hold a password.
        raise TypeError(
            f"open_data has no option {listed(unknown)} for {name} data{example}. "
            f"It takes {listed(dict.fromkeys(['fields', *known, *_COMMON]))}."
        )
    return open_(path, fields, **{option: options[option] for option in options if option in known})


def _format_of(path: Path) -> Format:
    head = b"" if path.is_dir() else _checked_head(path)
    for candidate in FORMATS:
        if candidate.matches(path, head):
            return candidate
    names = ", ".join(candidate.name for candidate in FORMATS)
    if path.is_dir():
        raise ValueError(
            f"the folder {quoted(path)} is not a data set in a known format ({names}). "
            f"Name a file in it, or join several with a glob such as {quoted(path / _commonest(path))}."
        )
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
