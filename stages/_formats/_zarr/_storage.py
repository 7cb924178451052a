"""Where a store's keys are."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Protocol
from zipfile import ZIP_STORED, BadZipFile, ZipFile

from ..._data._machine import raise_machine_fault
from ..._data._reader import quoted
from .._numpy import data_offset
from .._stamps import Stamp, file_stamps
from .._versions import FileVersion, Opening

METADATA = ("zarr.json", ".zarray", ".zgroup")
_MOST_OPEN_ARCHIVES = 32
_MOST_UNZIPPED_SHARDS = 4


class Witness(Protocol):
    def check_unchanged(self) -> None: ...


class Storage(ABC):
    """Keys are relative and use `/`. A `prefix` is empty or ends with `/`. Each kind can be pickled."""

    @abstractmethod
    def name(self, prefix: str = "") -> str:
        """A node's place, quoted for a message."""

    @abstractmethod
    def get(self, key: str, part: slice = slice(None)) -> bytes | None:
        """That part of a value, or `None` if there is no such key."""

    @abstractmethod
    def children(self, prefix: str) -> list[str]:
        """Names under `prefix`, among which are all its arrays and groups."""

    def kvstore(self, prefix: str) -> Any:
        """What TensorStore needs to read the keys under `prefix`, or `None` if it must not."""
        return None

    def check_readable(self) -> None:
        """Raise if this process cannot reach the keys at all."""
        return

    @abstractmethod
    def witness(self, key: str, source: str) -> Witness:
        """What tells whether that key has changed since now. `source` is for its message."""

    @abstractmethod
    def absent(self, keys: Iterable[str], source: str) -> list[str]:
        """Those that are not there. Raises if it can tell that one has changed since the opening."""

    @abstractmethod
    def keys(self, prefix: str) -> Iterable[str] | None:
        """All those under `prefix`, without it, if they can be listed."""

    @abstractmethod
    def cache_facts(self) -> object:
        """What names it in any launch."""

    def stamps(self, keys: Sequence[str]) -> Iterable[Stamp]:
        """The versions of those keys, unless `cache_facts` tells them. The first is of the metadata."""
        return ()


class Folder(Storage):
    def __init__(self, path: Path) -> None:
        self._given, self.path, self._opening = path, path.resolve(), Opening()

    def name(self, prefix: str = "") -> str:
        return quoted(self._given / prefix)

    def get(self, key: str, part: slice = slice(None)) -> bytes | None:
        try:
            with (self.path / key).open("rb") as file:
                start, stop, _ = part.indices(os.fstat(file.fileno()).st_size)
                file.seek(start)
                return file.read(max(0, stop - start))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def children(self, prefix: str) -> list[str]:
        return [child.name for child in (self.path / prefix).iterdir()]

    def witness(self, key: str, source: str) -> Witness:
        return FileVersion.of(self.path / key, source)

    def absent(self, keys: Iterable[str], source: str) -> list[str]:
        root = str(self.path)
        return [key for key in keys if not self._opening.finds(f"{root}/{key}", source)]

    def keys(self, prefix: str) -> Iterator[str]:
        top = str(self.path / prefix)
        for folder, _, names in os.walk(top, followlinks=True):
            yield from (f"{folder}/{name}"[len(top) + 1 :] for name in names)

    def cache_facts(self) -> object:
        return self.path

    def stamps(self, keys: Sequence[str]) -> Iterable[Stamp]:
        return file_stamps(lambda at: f"{self.path}/{keys[at]}", len(keys))

    def kvstore(self, prefix: str) -> Any:
        import tensorstore

        return tensorstore.KvStore.Spec({"driver": "file", "path": f"{(self.path / prefix).resolve()}/"})


class Archive(Storage):
    """A zip file. zarr-python appends a key again when it changes, and `zipfile` gives the last one.

    TensorStore's zip driver refuses such a file, and `ZipStore` reads through a shard to reach each chunk.
    """

    def __init__(self, path: Path) -> None:
        self._given, self._file = path, FileVersion.of(path)
        self._nodes = {
            key.parent.parts
            for key in map(PurePosixPath, _opened(self._file).namelist())
            if key.name in METADATA and key.parts[0] != "__MACOSX"
        }
        # Zipping a store's folder puts that folder's name before each key.
        depth = min(map(len, self._nodes), default=0)
        tops = [node for node in self._nodes if len(node) == depth]
        if len(names := sorted(map("/".join, tops))) > 1:
            raise ValueError(
                f"{self.name()} holds {len(names)} Zarr stores side by side, such as {names[0]!r} and "
                f"{names[1]!r}. Unzip it and name one, or join them with a glob."
            )
        self._root = tops[0] if tops else ()

    @classmethod
    def holds_zarr(cls, path: Path) -> bool:
        try:
            with ZipFile(path) as archive:
                return any(name.rpartition("/")[2] in METADATA for name in archive.namelist())
        except (BadZipFile, OSError, RuntimeError, ValueError):
            return False

    def name(self, prefix: str = "") -> str:
        return quoted(self._given / prefix)

    def get(self, key: str, part: slice = slice(None)) -> bytes | None:
        self._file.check_unchanged()
        archive = _opened(self._file)
        try:
            member = archive.getinfo("/".join((*self._root, key)))
        except KeyError:
            return None
        try:
            if part == slice(None):
                return archive.read(member)
            if member.compress_type != ZIP_STORED:
                return _unzipped(self._file, member.filename)[part]
            start, stop, _ = part.indices(member.file_size)
            with self._file.path.open("rb") as file:
                file.seek(data_offset(self._file.path, member) + start)
                return file.read(stop - start)
        except Exception as error:  # Each of zipfile's decompressors has exceptions of its own.
            raise_machine_fault(error, self.name(key))
            raise OSError(
                f"{self.name(key)} cannot be unzipped ({error!r}). Copy or write the zip file again."
            ) from error

    def children(self, prefix: str) -> list[str]:
        parent = (*self._root, *PurePosixPath(prefix).parts)
        return [node[-1] for node in self._nodes if node and node[:-1] == parent]

    def witness(self, key: str, source: str) -> Witness:
        return self._file

    def absent(self, keys: Iterable[str], source: str) -> list[str]:
        members = _opened(self._file).NameToInfo
        return [key for key in keys if "/".join((*self._root, key)) not in members]

    def keys(self, prefix: str) -> Iterable[str]:
        top = "/".join((*self._root, prefix))
        return {name[len(top) :] for name in _opened(self._file).namelist() if name.startswith(top)}

    def cache_facts(self) -> object:
        return self._file


@lru_cache(_MOST_OPEN_ARCHIVES)
def _opened(file: FileVersion) -> ZipFile:
    """An archive that falls out of this cache closes itself once nothing reads from it."""
    with file:
        return ZipFile(file.path)


@lru_cache(_MOST_UNZIPPED_SHARDS)
def _unzipped(file: FileVersion, name: str) -> bytes:
    with file:
        return _opened(file).read(name)


# A child would share each file's position with its parent, whose thread may also hold the archive's lock.
os.register_at_fork(after_in_child=_opened.cache_clear)
