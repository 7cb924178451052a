"""An indexed archive that is read at random. A compressed one is first unpacked to a file with no name."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from ....store._internal import once_per_job
from ..._data._columns import Indices
from ..._data._lock import ProcessLock
from ..._data._machine import MachineFault
from ..._data._reader import quoted
from .._versions import FileVersion
from ._archive import unpacked
from ._index import build_index


class _Scratch:
    """One file for all of a process's unpacked shards, so that thousands take one descriptor.

    It has no name, so the system frees it however the process ends.
    """

    def __init__(self) -> None:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with the last shard that uses it)
        weakref.finalize(self, file.close)
        self.descriptor = file.fileno()
        self._end, self._lock = 0, ProcessLock()

    def add(self, path: Path, size: int) -> int:
        """Unpack an archive, and return where it starts."""
        folder = tempfile.gettempdir()
        if size > (free := shutil.disk_usage(folder).free):
            raise MachineFault(
                f"{quoted(path)} unpacks to {size:,} bytes, but {quoted(folder)} has {free:,} free. Set "
                "TMPDIR to a larger disk, or decompress the shards to plain .tar files, which need no room."
            )
        with self._lock():
            start = position = self._end
            self._end += size
        with unpacked(path) as stream:
            for piece in stream.rest():
                # A shard that has grown meanwhile must not run into the next one.
                piece = piece[: start + size - position]
                while piece:
                    written = os.pwrite(self.descriptor, piece, position)
                    piece, position = piece[written:], position + written
        return start


#: By process id, since a forked child must not write into its parent's file.
_scratches: weakref.WeakValueDictionary[int, _Scratch] = weakref.WeakValueDictionary()
_shards: "weakref.WeakValueDictionary[tuple[FileVersion, bool], Shard]" = weakref.WeakValueDictionary()


class Shard:
    def __init__(self, file: FileVersion, first_dot: bool) -> None:
        self._file = file
        self.index = once_per_job(build_index, file.path, file.size, first_dot)
        self._copy: tuple[_Scratch, int] | None = None
        self._lock = ProcessLock()
        if self.index.unpacked_bytes is not None:
            tempfile.gettempdir()  # Its first call holds a lock, which a fork during a read would leave held.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": None}

    def key(self, sample: int) -> str:
        return bytes(self.index.keys[sample]).decode(errors="surrogateescape")

    def read(self, offsets: Indices, sizes: Indices) -> list[bytes]:
        if self.index.unpacked_bytes is not None:
            scratch, start = self._unpacked(self.index.unpacked_bytes)
            return _read_at(scratch.descriptor, offsets + start, sizes)
        # Opened for each call, so that no number of shards can use up the descriptors.
        with self._file, self._file.path.open("rb", buffering=0) as file:
            return _read_at(file.fileno(), offsets, sizes)

    def glance(self, offsets: Indices, sizes: Indices) -> list[bytes]:
        """As `read`, for a few members near the start. It makes no unpacked copy."""
        if self.index.unpacked_bytes is None:
            return self.read(offsets, sizes)
        places = tuple(zip(offsets.tolist(), sizes.tolist(), strict=True))
        with self._file:
            return once_per_job(_read_through, self._file.path, places)

    def _unpacked(self, size: int) -> tuple[_Scratch, int]:
        with self._lock():
            if self._copy is None:
                self._file.check_unchanged()
                scratch = _scratches.get(os.getpid()) or _scratches.setdefault(os.getpid(), _Scratch())
                with self._file:
                    start = scratch.add(self._file.path, size)
                self._copy = scratch, start
            return self._copy


def open_shard(path: Path, first_dot: bool) -> Shard:
    """Readers of the same file, such as one for each choice of fields, share its index and unpacked copy."""
    key = FileVersion.of(path), first_dot
    return _shards.get(key) or _shards.setdefault(key, Shard(*key))


def _read_through(path: Path, places: tuple[tuple[int, int], ...]) -> list[bytes]:
    found = {}
    with unpacked(path) as stream:
        for offset, size in sorted(places):
            stream.seek(offset)
            found[offset] = stream.read(size)
    return [found[offset] for offset, _ in places]


def _read_at(descriptor: int, offsets: Indices, sizes: Indices) -> list[bytes]:
    places = zip(offsets.tolist(), sizes.tolist(), strict=True)
    return [os.pread(descriptor, size, offset) for offset, size in places]
