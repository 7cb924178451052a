"""Shared memory with no name, which therefore ends with the last process that has it open."""

import mmap
import os
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, Self

import numpy as np

from ...pipeline._internal import allocate

_WORD, _ALIGNMENT = 8, 64


class Shelf:
    """Holds one message: a count, that many sizes, and pieces of those sizes. The next reuses its pages."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def put(self, pieces: Sequence[memoryview]) -> None:
        sizes = [piece.nbytes for piece in pieces]
        header = np.array([len(sizes), *sizes], np.int64).data.cast("B")
        for piece, offset in zip([header, *pieces], [0, *_offsets(sizes)], strict=True):
            done = 0
            while done < piece.nbytes:  # one call moves at most 2 GiB
                done += os.pwrite(self.descriptor, piece[done:], offset + done)

    def take(self) -> list[Any]:
        """Copies of the pieces, each in memory of its own, so that keeping one keeps nothing else."""
        sizes = self._sizes()
        pieces = [allocate((size,), np.dtype(np.uint8)) for size in sizes]
        for piece, offset in zip(pieces, _offsets(sizes), strict=True):
            done = 0
            while done < piece.nbytes:
                done += os.preadv(self.descriptor, [piece.data[done:]], offset + done)
        return pieces

    def _sizes(self) -> list[int]:
        (count,) = memoryview(os.pread(self.descriptor, _WORD, 0)).cast("q")
        return list(memoryview(os.pread(self.descriptor, count * _WORD, _WORD)).cast("q"))


def _offsets(sizes: Sequence[int]) -> Iterator[int]:
    end = (1 + len(sizes)) * _WORD
    for size in sizes:
        start = end + -end % _ALIGNMENT
        yield start
        end = start + size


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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.words.release()
        self._memory.close()

    def enter(self, phase: Phase) -> None:
        self.words[self.PHASE], self.words[self.SAMPLE] = phase, self.NO_SAMPLE

    def begin(self, index: int) -> None:
        """Note the sample that is about to be read, unless the parent wants no more."""
        if self.words[self.STOP]:
            raise SystemExit
        self.words[self.SAMPLE] = index
