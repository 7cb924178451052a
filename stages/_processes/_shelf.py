"""Shared memory with no name, which therefore ends with the last process that has it open."""

import ctypes
import errno
import mmap
import os
import socket
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from enum import IntEnum
from typing import Any

import numpy as np

from ...pipeline._internal import allocate

_WORD, _ALIGNMENT = 8, 64
_MFD_CLOEXEC = 1
#: From this size on, fresh pages that are written once cost less than two copies through used ones.
_OWN_FILE, _MOST_FILES = 4 * 2**20, 16

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def new_memory_file() -> int:
    """A Python that was built for an old C library, as conda's are, has no `os.memfd_create`."""
    if (descriptor := int(_libc.memfd_create(b"headrace", _MFD_CLOEXEC))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


class Shelf:
    """Holds one message: a count, that many sizes, and pieces of those sizes. The next reuses its pages.

    A large piece goes in a file of its own, which the receiver maps, and has a negative size here.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def send(self, pieces: Sequence[memoryview], bell: socket.socket) -> None:
        """Lay a message down, and ring."""
        with ExitStack() as stack:
            files, sizes = list[int](), list[int]()
            for piece in pieces:
                apart = piece.nbytes >= _OWN_FILE and len(files) < _MOST_FILES
                sizes.append(-piece.nbytes if apart else piece.nbytes)
                if apart:
                    files.append(file := new_memory_file())
                    stack.callback(os.close, file)
                    _write(file, piece, 0)
            _write(self.descriptor, np.array([len(sizes), *sizes], np.int64).data.cast("B"), 0)
            for piece, size, offset in zip(pieces, sizes, _offsets(sizes), strict=True):
                if size > 0:
                    _write(self.descriptor, piece, offset)
            bell.sendmsg(
                [b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", files))], socket.MSG_NOSIGNAL
            )

    def receive(self, bell: socket.socket) -> list[Any] | None:
        """The pieces, each in memory of its own, so that keeping one keeps nothing else. None if hung up."""
        rung, files, *_ = socket.recv_fds(bell, 1, _MOST_FILES)
        with ExitStack() as stack:
            for file in files:
                stack.callback(os.close, file)
            if not rung:
                return None
            sizes, apart = self._sizes(), iter(files)
            if len(files) < sum(size < 0 for size in sizes):
                raise OSError(errno.EMFILE, "a batch could not be received. Raise the limit with ulimit -n")
            pairs = zip(sizes, _offsets(sizes), strict=True)
            return [_mapped(next(apart), -size) if size < 0 else self._copy(size, at) for size, at in pairs]

    def _copy(self, size: int, offset: int) -> Any:
        piece, done = allocate((size,), np.dtype(np.uint8)), 0
        while done < size:
            done += os.preadv(self.descriptor, [piece.data[done:]], offset + done)
        return piece

    def _sizes(self) -> list[int]:
        (count,) = memoryview(os.pread(self.descriptor, _WORD, 0)).cast("q")
        return list(memoryview(os.pread(self.descriptor, count * _WORD, _WORD)).cast("q"))


def _write(file: int, piece: memoryview, offset: int) -> None:
    done = 0
    while done < piece.nbytes:  # one call moves at most 2 GiB
        done += os.pwrite(file, piece[done:], offset + done)


def _mapped(file: int, size: int) -> Any:
    """Python's own map would hold a descriptor for as long as a batch is kept."""
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file, 0)
    if address == ctypes.c_void_p(-1).value:
        raise MemoryError(f"{size:,} bytes of a batch could not be mapped")
    owner = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(owner, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(owner), np.uint8)


def _offsets(sizes: Sequence[int]) -> Iterator[int]:
    end = (1 + len(sizes)) * _WORD
    for size in sizes:
        start = end + -end % _ALIGNMENT
        yield start
        end = start + max(0, size)


class Phase(IntEnum):
    OPENING = 0
    IDLE = 1
    WORKING = 2
    LEAVING = 3


class Status:
    """What a worker is doing, where its parent can see that even after its death."""

    #: `DEADLINE` is 0, or when to give up on it, in milliseconds of the monotonic clock.
    #: `SHELF` is the descriptor of the request that it took last, which need not be the oldest.
    PHASE, SAMPLE, STOP, DEADLINE, SHELF = range(5)
    #: In place of a sample's index.
    NO_SAMPLE = -1

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 5 * _WORD)
        self.words = memoryview(self._memory).cast("q")

    def close(self) -> None:
        self.words.release()
        self._memory.close()

    def enter(self, phase: Phase) -> None:
        self.words[self.PHASE], self.words[self.SAMPLE] = phase, self.NO_SAMPLE

    def begin(self, index: int) -> None:
        """Note the sample that is about to be read, unless the parent wants no more."""
        if self.words[self.STOP]:
            raise SystemExit
        self.words[self.SAMPLE] = index
