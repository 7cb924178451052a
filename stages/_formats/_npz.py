"""NumPy's `.npz` archives. Large uncompressed arrays are memory-mapped, and the rest are loaded."""

import struct
import zlib
from collections.abc import Callable
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any, cast
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo, is_zipfile

import numpy as np

from .._data._reader import Reader
from ._binary import MappedVariable, load
from ._messages import quoted
from ._named import Fields, NamedReader, wanted_names
from ._npy import HEADER_FAULTS, parse_header, read_header
from ._variable import ArrayVariable, Variable, Variables, lone, members

#: Loading verifies the checksum, so it is preferred while it is cheap.
_MOST_BYTES_LOADED = 2**24
#: A zip member's local header, of which only the lengths of the name and the extra data matter here.
_LOCAL_HEADER = struct.Struct("<26xHH")


def is_npz(path: Path, head: bytes) -> bool:
    if not head.startswith(b"PK"):
        return False
    if path.suffix.lower() == ".npz":
        return True
    if not is_zipfile(path):
        return False
    with ZipFile(path) as archive:
        return bool(_members(archive))


def open_npz(path: Path, fields: Fields | None) -> Reader:
    try:
        with ZipFile(path) as archive:
            return NamedReader(quoted(path), _variables(path, archive, fields), fields)
    # zipfile raises RuntimeError for unknown versions and flags, and OSError for offsets outside the file.
    except (BadZipFile, EOFError, OSError, RuntimeError, zlib.error) as error:
        raise ValueError(
            f"{quoted(path)} cannot be read, and may be cut off or damaged ({error}). Copy or write it again."
        ) from error


def _variables(path: Path, archive: ZipFile, fields: Fields | None) -> Variables:
    stored = _members(archive)
    wanted = [] if fields is None else wanted_names(fields)
    # `arr_0` is what np.savez calls a nameless array.
    if list(stored) == ["arr_0"] and "arr_0" not in wanted:
        return lone(_open_member(path, archive, stored["arr_0"]))
    variables: dict[str, Callable[[], Variable]] = {}
    for name, member in stored.items():
        open_ = partial(_open_member, path, archive, member)
        used = not wanted or any(each == name or each.startswith(f"{name}/") for each in wanted)
        records = _record_type(archive, member) if used else None
        variables |= {name: open_} if records is None else members(open_, records, f"{name}/")
    return variables


def _record_type(archive: ZipFile, member: ZipInfo) -> np.dtype[Any] | None:
    """The type of a structured array. What is wrong with a header is said only if a field uses the array."""
    try:
        with archive.open(member) as stream:
            dtype = parse_header(stream).dtype
    except HEADER_FAULTS:
        return None
    return dtype if dtype.names else None


def _members(archive: ZipFile) -> dict[str, ZipInfo]:
    return {
        member.filename.removesuffix(".npy"): member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    }


def _open_member(path: Path, archive: ZipFile, member: ZipInfo) -> Variable:
    source = f"{member.filename.removesuffix('.npy')!r} in {quoted(path)}"
    with archive.open(member) as stream:
        layout = read_header(source, stream, member.file_size)
        if member.compress_type != ZIP_STORED or layout.nbytes <= _MOST_BYTES_LOADED:
            return ArrayVariable(load(source, cast(BufferedIOBase, stream), layout))
        offset = data_offset(path, member) + stream.tell()
    if offset + layout.nbytes > path.stat().st_size:
        raise layout.mismatch(source, "the archive ends before that")
    return MappedVariable(path, offset, layout)


def data_offset(path: Path, member: ZipInfo) -> int:
    """Where a member's bytes begin in the archive."""
    with path.open("rb") as file:
        file.seek(member.header_offset)
        name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        return file.tell() + int(name_length + extra_length)
