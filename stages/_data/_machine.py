"""Telling faults of the machine, and of a source as a whole, from bad data."""

import errno
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

#: The only numbers that are about one file. A damaged offset gives EINVAL.
_ABOUT_DATA = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)
#: Other numbers are a library's own, as are netCDF's and FFmpeg's for a damaged file.
_ABOUT_MACHINE = errno.errorcode.keys() - _ABOUT_DATA
_ABSENT_ON_SERVER = (404, 410)
#: Among the names of an error's classes. Network libraries have trees of their own.
_KINDS = re.compile(
    r"Memory|ImportError|Permission|BlockingIO|Time[dD]?[oO]ut|TooSlow|Connect|gaierror|MachineFault"
)
_NAMED = "MFILE NFILE NOMEM NOSPC DQUOT IO STALE NOTCONN TIMEDOUT AGAIN ACCES NODEV CONNRESET CONNREFUSED"
#: C libraries pass on only the system's words, or have their own.
_WORDS = re.compile(
    "|".join(re.escape(os.strerror(getattr(errno, f"E{name}"))) for name in _NAMED.split())
    + r"|(out of|insufficient|not enough) memory|allocation fail|(can't|unable to|failed to) allocate"
    r"|bad_alloc|(start new|create|launch) (worker )?thread|unable to lock|RESOURCE_EXHAUSTED"
    r"|UNAVAILABLE:|DEADLINE_EXCEEDED|decoder error -9",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?:errno|os error)[ =:]+([1-9][0-9]*)", re.IGNORECASE)
_MOST_BESIDE_MOUNT = 100
_SPARE_DESCRIPTORS, _SPARE_BYTES = 4, 2**26


class MachineFault(OSError):
    """Storage or the host has failed, and the data may well be sound."""


class SourceChanged(MachineFault):
    #: It is not tried again.
    lasting = True

    @classmethod
    def of(cls, source: str, how: str = "changed") -> "SourceChanged":
        return cls(
            f"{source} {how} after it was opened, so its samples cannot be trusted. Put the data back, or "
            "wait until it is complete, and open it again."
        )


def is_machine_fault(error: BaseException) -> bool:
    """Whether any sample might have met this error. Ask at once, in the process that raised it."""
    return any(map(_shows_machine, _chain(error, set()))) or _is_starved()


def raise_machine_fault(error: BaseException, what: str) -> None:
    """Call this before reporting a library's error as damage."""
    if isinstance(error, MachineFault | MemoryError):
        raise error
    if is_machine_fault(error):
        raise MachineFault(
            f"{what} could not be read, by a fault of this machine or its storage ({str(error)[:300]!r}). "
            "Check the mount, the permissions and the limits on memory, threads and open files."
        ) from error


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for inner in (error.__cause__, error.__context__, *members, *error.args):
            if isinstance(inner, BaseException):
                yield from _chain(inner, seen)


def _shows_machine(error: BaseException) -> bool:
    if any(_KINDS.search(kind.__name__) for kind in type(error).__mro__):
        return True
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno in errno.errorcode:
        return error.errno in _ABOUT_MACHINE or _is_unmounted(error.filename)
    if (status := _http_status(error)) is not None:
        return status not in _ABSENT_ON_SERVER
    said = str(error)
    return bool(_WORDS.search(said)) or any(int(x) in _ABOUT_MACHINE for x in _NUMBER.findall(said))


def _http_status(error: BaseException) -> int | None:
    """Where urllib and aiohttp, requests and httpx, and botocore keep it."""
    with suppress(Exception):  # These attributes may be anything.
        response = getattr(error, "response", None)
        status = getattr(error, "status", None) or getattr(response, "status_code", None)
        if isinstance(response, dict):
            status = response["ResponseMetadata"]["HTTPStatusCode"]
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _is_unmounted(missing: object) -> bool:
    """A lost mount leaves an empty folder on the way to the file. So may a sample, but among many."""
    if not isinstance(missing, str | bytes | os.PathLike):
        return False
    for folder in Path(os.fsdecode(missing)).parents:
        with suppress(OSError), os.scandir(folder) as entries:
            return next(entries, None) is None and not _is_crowded(folder.absolute().parent)
    return False


def _is_crowded(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return next(islice(entries, _MOST_BESIDE_MOUNT, None), None) is not None
    return False


def _is_starved() -> bool:
    """Some libraries say nothing of the cause: OpenCV gives None, and libwebp a general failure."""
    try:
        with ExitStack() as held:
            held.enter_context(mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE))
            for _ in range(_SPARE_DESCRIPTORS):
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except (OSError, MemoryError):
        return True
    return False
