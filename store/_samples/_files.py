"""Files of records. They have no name, so nothing outlives the job."""

import mmap
import os
import tempfile
import weakref
from itertools import pairwise
from pathlib import Path

import numpy as np

from .._ranks._collectives import Collectives
from ._records import Bytes, Indices, Landing, Records

try:
    from . import _scattered
except ImportError:  # It is built only on Linux, and with a compiler.
    _scattered = None  # type: ignore[assignment]

#: A field of this size is worth a system call that puts it straight in its place.
READ_SINGLY = 2**12
#: A disk reads past a gap of this size sooner than it serves another request.
GAP = 2**14
#: Mapped pages count as resident memory, and may come as huge pages, so few of those are mapped at once.
_HUGE_PAGE_BITS, _PAGES_MAPPED = 21, 16
#: Fewer records than this in a huge page cost less to read one by one than it does to map.
_WORTH_A_PAGE = 64
#: For one piece of advice, Linux reads no more than a device takes in one request.
_ADVISED_AT_ONCE = 2**20


class File:
    """With `host`, all its ranks make one together, and have the same file open."""

    def __init__(self, folder: Path, host: Collectives | None = None) -> None:
        self.folder = folder
        if host is None or host.size == 1:
            self.descriptor, _ = _create(folder, named=False)
        else:
            self.descriptor = _open_together(folder, host)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def write(self, offset: int, data: Bytes) -> None:
        """Unlike a write to a mapping, this meets a full disk with an error and not with SIGBUS."""
        try:
            while len(data):
                written = os.pwrite(self.descriptor, data.data, offset)
                offset, data = offset + written, data[written:]
        except OSError as error:
            raise OSError(
                error.errno,
                f"the store could not write to {self.folder} ({error.strerror}). Free some space there, or "
                "give the DataStore less memory",
            ) from None

    def read(self, wanted: Records, landing: Landing | None = None) -> Records:
        """`wanted`, whose starts are offsets here, one after another. The disk is asked for many at once.

        With `landing`, they may be cut: its span then goes straight to its place.
        """
        pages = np.count_nonzero(np.diff(np.sort(wanted.starts) >> _HUGE_PAGE_BITS, prepend=-1))
        if _scattered is None or (landing is None and len(wanted.rows) >= _WORTH_A_PAGE * pages):
            return self._read_mapped(wanted)
        at, cut, spans = (*landing.span[1:], landing.target) if landing else (0, 0, np.empty(0, np.uint8))
        records = Records.blank(wanted.rows, wanted.lengths - cut)._replace(cut=cut > 0)
        reads = np.zeros((len(wanted.rows), 5), np.int64)
        reads.T[:4] = wanted.starts, records.starts, records.lengths, wanted.rows
        try:
            _scattered.read(self.descriptor, reads, records.data, spans, at, cut)
        except OSError as error:
            raise OSError(error.errno, f"the store could not read its file in {self.folder}") from error
        return records

    def _read_mapped(self, wanted: Records) -> Records:
        records = Records.blank(wanted.rows, wanted.lengths)
        order = np.argsort(wanted.starts, kind="stable")
        sources, targets = wanted.pick(order), records.pick(order)
        base = int(sources.starts[0]) // mmap.ALLOCATIONGRANULARITY * mmap.ALLOCATIONGRANULARITY
        size = int(sources.starts[-1] + sources.lengths[-1]) - base
        pages = mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ, offset=base)
        sources = sources._replace(data=np.frombuffer(pages, np.uint8), starts=sources.starts - base)
        _ask_disk_for(pages, sources)
        firsts = np.flatnonzero(np.diff((sources.starts + base) >> _HUGE_PAGE_BITS, prepend=-1))
        for first, end in pairwise([*firsts[::_PAGES_MAPPED].tolist(), len(order)]):
            _copy(sources.pick(slice(first, end)), targets.pick(slice(first, end)))
            pages.madvise(mmap.MADV_DONTNEED)
        return records


def _ask_disk_for(pages: mmap.mmap, records: Records) -> None:
    """Start reading these records, which are in the file's order."""
    ends = records.starts + records.lengths
    apart = (records.starts[1:] - ends[:-1] > 2 * GAP) | (np.diff(records.starts // _ADVISED_AT_ONCE) > 0)
    firsts: Indices = records.starts[np.append(True, apart)] // mmap.PAGESIZE * mmap.PAGESIZE
    for first, end in zip(firsts.tolist(), ends[np.append(apart, True)].tolist(), strict=True):
        pages.madvise(mmap.MADV_WILLNEED, first, end - first)


def _copy(sources: Records, targets: Records) -> None:
    if (sources.lengths == (size := int(sources.lengths[0]))).all():
        targets.items(size)[targets.starts] = sources.items(size)[sources.starts]
        return
    source, target = sources.data.data, targets.data.data
    spans = zip(sources.starts.tolist(), targets.starts.tolist(), targets.lengths.tolist(), strict=True)
    for start, place, size in spans:
        target[place : place + size] = source[start : start + size]


def _create(folder: Path, *, named: bool) -> tuple[int, str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if named:
            return tempfile.mkstemp(prefix="headrace-", dir=folder)
        with tempfile.TemporaryFile(prefix="headrace-", dir=folder) as file:
            return os.dup(file.fileno()), ""
    except OSError as error:
        raise OSError(
            error.errno,
            f"the store could not make its file in {folder} ({error.strerror}). Make that a folder that can "
            "be written, or give the DataStore another spill folder",
        ) from None


def _open_together(folder: Path, host: Collectives) -> int:
    descriptor, name, failure = -1, "", None
    if host.rank == 0:
        try:
            descriptor, name = _create(folder, named=True)
        except OSError as error:
            failure = error
    try:
        path, failure = host.meet("opening the store's file", (name, failure))[0]
        if failure is not None:
            raise failure
        descriptor = descriptor if name else os.open(path, os.O_RDWR)
        host.meet("having opened the store's file", None)
    finally:
        if name:
            Path(name).unlink()
    return descriptor
