"""NumPy's `.npy` files, memory-mapped."""

from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO

from numpy.lib import format as npy_format

from .._data._reader import Reader
from ._binary import Layout, MappedVariable
from ._messages import quoted
from ._named import Fields, NamedReader
from ._variable import lone

#: NumPy's own limit of 10,000 would refuse a table of some 500 columns.
_MOST_HEADER_BYTES = 2**20
#: What `parse_header` raises for a damaged header.
HEADER_FAULTS = (ValueError, SyntaxError, TypeError, TokenError)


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
        layout = parse_header(stream)
    except HEADER_FAULTS as error:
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


def parse_header(stream: IO[bytes]) -> Layout:
    version = npy_format.read_magic(stream)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"version {version} is not supported")
    length = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError(f"it claims {length:,} bytes, past the limit of {_MOST_HEADER_BYTES:,}")
    if len(text := stream.read(length)) < length:
        raise ValueError("the file ends inside it")
    if version == (3, 0):  # Version 2 in UTF-8. NumPy has no public reader for it, but reads escapes.
        text = text.decode().encode("ascii", "backslashreplace")
    header = BytesIO(len(text).to_bytes(4, "little") + text)
    shape, fortran, dtype = npy_format.read_array_header_2_0(header, max_header_size=len(text))
    if any(length < 0 for length in shape):
        raise ValueError(f"the shape {shape} has a negative length")
    return Layout(shape, dtype, "F" if fortran else "C")
