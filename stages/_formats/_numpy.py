"""NumPy's files. A `.npy` and the large uncompressed arrays of a `.npz` are mapped; the rest are loaded."""

import struct
import zlib
from collections.abc import Callable
from functools import partial
from io import BufferedIOBase, BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, cast
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo, is_zipfile

import numpy as np
from numpy.lib import format as npy_format

from .._data._axes import Dimension, axis_of
from .._data._named import Fields, NamedReader, wanted_names
from .._data._reader import Reader, quoted
from .._data._variable import ArrayVariable, Variable, Variables, lone, members
from ._files import Layout, as_damage, load
from ._mapped import MappedVariable
from ._versions import FileVersion

#: NumPy's own limit of 10,000 would refuse a table of some 500 columns.
_MOST_HEADER_BYTES = 2**20
#: What `_parse_header` raises for a damaged header.
_HEADER_FAULTS = (ValueError, SyntaxError, TypeError, TokenError)
#: zipfile raises RuntimeError for unknown versions and flags, and OSError for offsets outside the file.
_ZIP_FAULTS = (BadZipFile, EOFError, OSError, RuntimeError, zlib.error)
#: Loading verifies the checksum, so it is preferred while it is cheap.
_MOST_BYTES_LOADED = 2**24
#: A zip member's local header, of which only the lengths of the name and the extra data matter here.
_LOCAL_HEADER = struct.Struct("<26xHH")


def is_npy(path: Path, head: bytes) -> bool:
    return head.startswith(npy_format.MAGIC_PREFIX)


def open_npy(path: Path, fields: Fields | None, *, dimension: Dimension = None) -> Reader:
    version = FileVersion.of(path)
    with path.open("rb") as file:
        layout = read_header(quoted(path), file, version.size)
        axis = axis_of(quoted(path), dimension, len(layout.shape))
        variable = MappedVariable(version, file.tell(), layout, axis)
    return NamedReader(quoted(path), lone(variable), fields)


def read_header(source: str, stream: IO[bytes], size: int) -> Layout:
    """The layout of the array in a stream of `size` bytes, which is left at the array's first byte."""
    try:
        layout = _parse_header(stream)
    except _HEADER_FAULTS as error:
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


def is_npz(path: Path, head: bytes) -> bool:
    if not head.startswith(b"PK"):
        return False
    if path.suffix.lower() == ".npz":
        return True
    if not is_zipfile(path):
        return False
    with ZipFile(path) as archive:
        return bool(_members(archive))


def open_npz(path: Path, fields: Fields | None, *, dimension: Dimension = None) -> Reader:
    with as_damage(quoted(path), *_ZIP_FAULTS), ZipFile(path) as archive:
        return NamedReader(quoted(path), _variables(path, archive, fields, dimension), fields)


def _variables(path: Path, archive: ZipFile, fields: Fields | None, dimension: Dimension) -> Variables:
    stored = _members(archive)
    wanted = [] if fields is None else wanted_names(fields)
    # `arr_0` is what np.savez calls a nameless array.
    if list(stored) == ["arr_0"] and "arr_0" not in wanted:
        return lone(_open_member(path, archive, stored["arr_0"], dimension))
    variables: dict[str, Callable[[], Variable]] = {}
    for name, member in stored.items():
        open_ = partial(_open_member, path, archive, member, dimension)
        used = not wanted or any(each == name or each.startswith(f"{name}/") for each in wanted)
        records = _record_type(archive, member) if used else None
        variables |= {name: open_} if records is None else members(open_, records, f"{name}/")
    return variables


def _record_type(archive: ZipFile, member: ZipInfo) -> np.dtype[Any] | None:
    """The type of a structured array. What is wrong with a header is said only if a field uses the array."""
    try:
        with archive.open(member) as stream:
            dtype = _parse_header(stream).dtype
    except _HEADER_FAULTS:
        return None
    return dtype if dtype.names else None


def _members(archive: ZipFile) -> dict[str, ZipInfo]:
    return {
        member.filename.removesuffix(".npy"): member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    }


def _open_member(path: Path, archive: ZipFile, member: ZipInfo, dimension: Dimension) -> Variable:
    source = f"{member.filename.removesuffix('.npy')!r} in {quoted(path)}"
    with archive.open(member) as stream:
        layout = read_header(source, stream, member.file_size)
        axis = axis_of(source, dimension, len(layout.shape))
        if member.compress_type != ZIP_STORED or layout.nbytes <= _MOST_BYTES_LOADED:
            return ArrayVariable(load(source, cast(BufferedIOBase, stream), layout), axis=axis)
        offset = data_offset(path, member) + stream.tell()
    if offset + layout.nbytes > path.stat().st_size:
        raise layout.mismatch(source, "the archive ends before that")
    return MappedVariable(FileVersion.of(path), offset, layout, axis)


def data_offset(path: Path, member: ZipInfo) -> int:
    """Where a member's bytes begin in the archive."""
    with path.open("rb") as file:
        file.seek(member.header_offset)
        name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        return file.tell() + int(name_length + extra_length)
