"""The folder that keeps records between launches: who may write to it, and what stays under its limit."""

import errno
import logging
import os
import re
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_log = logging.getLogger("headrace.store")

#: A source's key, the time at which the file was begun, and a random number. Other files are left alone.
_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{24}\.samples")
#: The limit has room for at least so many files, each of which is removed whole.
_PARTS = 32
_open: weakref.WeakValueDictionary[str, "CacheFolder"] = weakref.WeakValueDictionary()


class CacheFolder:
    """As the source with this `key` sees it.

    Records hold pickles, so they lie in a subfolder that only this user can write. It is reached through a
    descriptor, since someone else may be able to put another in its place.
    """

    def __init__(self, parent: Path, limit: int | None, key: str) -> None:
        self.key, self._limit, self._path = key, limit, parent / f"headrace-{os.geteuid()}"
        self.is_full, self._since, _open[key] = False, time.time_ns(), self
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(
                errno.EACCES, f"others can write to {self._path.name}, and so run code here"
            )
        for name, _ in self.own_files():
            with suppress(OSError):
                os.utime(name, ns=(self._since, self._since), dir_fd=self._descriptor)
        self._make_room(lambda name, used: True)

    @contextmanager
    def opened(self, name: str, flags: int) -> Iterator[int]:
        descriptor = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._descriptor)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def own_files(self) -> list[tuple[str, int]]:
        """The source's files with their sizes, the oldest first."""
        return sorted((name, size) for _, name, size in self._files() if name.startswith(self.key))

    def reserve(self, least: int, wanted: int) -> tuple[str, int]:
        """A new file's name and size, or ("", 0). Every writer counts that size before it is filled."""
        if self.is_full:
            return "", 0
        name = f"{self.key}-{time.time_ns():016x}{secrets.token_hex(4)}.samples"
        limit = self._limit_with(sum(size for _, _, size in self._files()))
        if (size := max(least, min(wanted, limit // _PARTS))) <= limit:
            try:
                with self.opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                    os.ftruncate(descriptor, size)
            except OSError as error:
                self.failed(name, error)
                return "", 0
            if self._make_room(self._is_idle):
                return name, size
        self._stop(name, f"has reached its limit of {limit:,} bytes", "Raise cache_size")
        return "", 0

    def failed(self, name: str, error: OSError) -> None:
        """A write to this file has failed. Removing it leaves a full disk some room for checkpoints."""
        self._stop(name, f"cannot be written ({error.strerror})", "Make room there")

    def _is_idle(self, name: str, used: int) -> bool:
        """Data that is larger than the limit would else push itself out, and never be found again."""
        key = name.partition("-")[0]
        return used < self._since and key != self.key and key not in _open

    def _stop(self, name: str, state: str, remedy: str) -> None:
        self._remove(name)
        self.is_full = True
        _log.warning(
            "The cache in %r %s, so later launches will read the rest from its source. %s, or choose "
            "another folder.",
            *(str(self._path), state, remedy),
        )

    def _make_room(self, may_go: Callable[[str, int], bool]) -> bool:
        """Remove files, the longest unused first, until the rest are within the limit. Whether they are."""
        files = sorted(self._files())
        total = sum(size for _, _, size in files)
        limit = self._limit_with(total)
        for used, name, size in files:
            if total > limit and may_go(name, used):
                self._remove(name)
                total -= size
        return total <= limit

    def _limit_with(self, total: int) -> int:
        disk = os.fstatvfs(self._descriptor)
        return (total + disk.f_bavail * disk.f_frsize) // 2 if self._limit is None else self._limit

    def _files(self) -> Iterator[tuple[int, str, int]]:
        """When each was last used, its name and its size."""
        for name in filter(_NAME.fullmatch, os.listdir(self._descriptor)):  # noqa: PTH208
            with suppress(OSError):
                status = os.stat(name, dir_fd=self._descriptor)
                yield status.st_mtime_ns, name, status.st_size

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self._descriptor)
