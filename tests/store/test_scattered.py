"""The compiled call that reads many records of a spill file."""

import errno
import mmap
import os

import numpy as np
import pytest

from headrace.store._samples import _scattered

PAGE = mmap.PAGESIZE
CONTENT = np.random.default_rng(0).integers(0, 256, 64 * PAGE, np.uint8)


@pytest.fixture
def file(tmp_path):
    with (tmp_path / "records").open("w+b", buffering=0) as opened:
        opened.write(CONTENT.data)
        os.fsync(opened)
        yield opened.fileno()


def cache_only(file, pages):
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
    for page in pages:
        os.pread(file, 1, page * PAGE)


@pytest.mark.parametrize("cached", range(7))
@pytest.mark.parametrize(("at", "span"), [(0, 0), (0, 2 * PAGE), (PAGE + 8, 2 * PAGE), (3 * PAGE, 100)])
def test_a_record_is_whole_wherever_the_page_cache_leaves_off(file, cached, at, span):
    offsets, rows, length = [40 * PAGE + 5, 0, 20 * PAGE - 1], [1, 2, 0], 3 * PAGE
    cache_only(file, [offset // PAGE + page for offset in offsets for page in range(cached)])
    reads = np.array([[offsets[n], n * length, length, rows[n], 0] for n in range(3)])
    data, spans = np.zeros((3, length), np.uint8), np.zeros((3, span), np.uint8)
    _scattered.read(file, reads, data, spans, at, span)
    for offset, row, rest in zip(offsets, rows, data, strict=True):
        record = np.concatenate([rest[:at], spans[row], rest[at:]])
        assert np.array_equal(record, CONTENT[offset:][: length + span])
    assert reads[:, -1].tolist() == [length + span] * 3


def test_a_file_that_ends_early_is_an_error(file):
    with pytest.raises(OSError, match=os.strerror(errno.ENODATA)):
        _scattered.read(file, np.array([[len(CONTENT) - 4, 0, 8, 0, 0]]), bytearray(8), bytearray(), 0, 0)


@pytest.mark.parametrize(
    "read",
    [[0, 1, 8, 0, 0], [0, -1, 8, 0, 0], [0, 0, 1, 0, 0], [0, 0, 8, 2, 0], [0, 0, 8, -1, 0], [0, 0, 8, 0, -1]],
)
def test_nothing_is_written_outside_the_buffers(file, read):
    with pytest.raises(ValueError, match="does not fit"):
        _scattered.read(file, np.array([read]), bytearray(8), bytearray(8), 2, 4)
