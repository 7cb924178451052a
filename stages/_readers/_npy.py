"""NumPy's `.npy` files, memory-mapped."""

from pathlib import Path
from tokenize import TokenError
from typing import IO

from numpy.lib import format as npy_format

from .._reader import Reader
from ._binary import Layout, MappedVariable, quoted
from ._named import Fields, NamedReader
from ._variable import lone


def is_npy(path: Path, head: bytes) -> bool:
    return head.startswith(npy_format.MAGIC_PREFIX)


def open_npy(path: Path, fields: Fields | None) -> Reader:
    with path.open("rb") as file:
        layout = read_header(quoted(path), file, path.stat().st_size)
        variable = MappedVariable(path, file.tell(), layout)
    return NamedReader(quoted(path), lone(variable), fields)


def read_header(source: str, stream: IO[bytes], size: int) -> Layout:
    """The layout of the array in a stream of `size` bytes, which is left at the array's first byte."""
    try:
        layout = _parse_header(stream)
    except (ValueError, SyntaxError, TypeError, TokenError) as error:
        raise ValueError(
            f"{source} has no readable .npy header ({str(error)[:200]!r}). Copy or write it again."
        ) from error
    if layout.dtype.hasobject:
        raise ValueError(
            f"{source} holds pickled Python objects, which are refused: loading them can run any code. "
            "Save numbers or text instead, as with array.astype('float32') or array.astype(str)."
        )
    found = size - stream.tell()
    if found > layout.nbytes:
        raise ValueError(
            f"{source} has {found - layout.nbytes:,} bytes after its array, which would go unread. "
            "If np.save wrote to it several times, save each array to a file of its own."
        )
    if found < layout.nbytes:
        raise layout.mismatch(source, f"it holds {found:,}")
    return layout


def _parse_header(stream: IO[bytes]) -> Layout:
    version = npy_format.read_magic(stream)
    readers = {(1, 0): npy_format.read_array_header_1_0, (2, 0): npy_format.read_array_header_2_0}
    if version not in readers:
        raise ValueError(f"version {version} is not supported; it is written for column names beyond Latin-1")
    shape, fortran, dtype = readers[version](stream)
    if any(length < 0 for length in shape):
        raise ValueError(f"the shape {shape} has a negative length")
    return Layout(shape, dtype, "F" if fortran else "C")
