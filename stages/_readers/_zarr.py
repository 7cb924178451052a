"""Zarr v2 and v3 arrays and groups.

zarr-python reads the metadata. TensorStore reads the chunks, many times faster and without the GIL, except
those of arrays that it does not know: text, and some codecs. Both decode a chunk once per call.
"""

import json
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .._columns import Array, Indices
from .._reader import Reader
from ._binary import quoted
from ._named import Fields, NamedReader
from ._variable import Variable, lone

if TYPE_CHECKING:
    import tensorstore
    import zarr

_METADATA = ("zarr.json", ".zarray", ".zgroup")


def is_zarr(path: Path, head: bytes) -> bool:
    return any((path / name).is_file() for name in _METADATA)


def open_zarr(path: Path, fields: Fields | None) -> Reader:
    if _is_array(path):
        return NamedReader(quoted(path), lone(_ZarrVariable(path)), fields)
    variables = {array.relative_to(path).as_posix(): partial(_ZarrVariable, array) for array in _arrays(path)}
    return NamedReader(quoted(path), variables, fields)


class _ZarrVariable(Variable):
    whole_chunks = True

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        version: Literal[2, 3] = 3 if (path / "zarr.json").is_file() else 2
        self._array = _open_array(self._path, version)
        self.shape, self.dtype = self._array.shape, self._array.dtype
        # In a sharded array these are the inner chunks, which can be read one by one.
        self.chunk_rows = self._array.chunks[0] if self.shape else None
        self._engine = _open_engine(self._path, version) if self.dtype.kind in "biufc" else None

    def take(self, indices: Indices) -> Array:
        if not len(indices):
            return np.empty((0, *self._array.shape[1:]), self.dtype)
        consecutive = (np.diff(indices) == 1).all()
        rows = slice(int(indices[0]), int(indices[-1]) + 1) if consecutive else indices
        try:
            if self._engine is not None:
                return self._engine[rows].read(order="C").result()
            return np.ascontiguousarray(self._array.oindex[rows])
        except (OSError, MemoryError):
            raise
        except Exception as error:  # Each codec has exceptions of its own.
            reason = str(error).partition(" [source locations")[0]
            raise ValueError(
                f"a chunk of {quoted(self._path)} could not be read ({reason!r}). Copy or write it again."
            ) from error


def _is_array(path: Path) -> bool:
    metadata = path / "zarr.json"
    if not metadata.is_file():
        return (path / ".zarray").is_file()
    try:
        return bool(json.loads(metadata.read_bytes())["node_type"] == "array")
    except (ValueError, KeyError, TypeError):
        return True  # Opening it says what is wrong, and only if a field uses it.


def _arrays(group: Path) -> Iterator[Path]:
    """zarr-python's own listing opens every array, and fails if it does not know one of them."""
    for child in sorted(group.iterdir()):
        if _is_array(child):
            yield child
        elif is_zarr(child, b""):
            yield from _arrays(child)


def _open_array(path: Path, version: Literal[2, 3]) -> "zarr.Array[Any]":
    import zarr

    try:
        with warnings.catch_warnings():
            # Advice for whoever writes such an array.
            warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3")
            return zarr.open_array(path, mode="r", zarr_format=version)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{quoted(path)} has Zarr metadata that is damaged or not supported ({error!r}). "
            "Write it again, or choose other arrays with fields=."
        ) from error


def _open_engine(path: Path, version: Literal[2, 3]) -> "tensorstore.TensorStore | None":
    import tensorstore

    spec = {
        "driver": "zarr3" if version == 3 else "zarr",
        "kvstore": {"driver": "file", "path": f"{path.resolve()}/"},
    }
    try:
        return tensorstore.open(spec, read=True).result()
    except ValueError:
        return None
