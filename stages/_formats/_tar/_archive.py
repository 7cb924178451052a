"""A tar archive's bytes, plain or compressed, within limits."""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..._data._reader import quoted

MOST_MEMBER_BYTES = 2**30
#: A compressed archive may unpack to this many times its size, or to `_ALWAYS_ALLOWED` if that is more.
_MOST_RATIO = 200
_ALWAYS_ALLOWED = 2**28
_PIECE_BYTES = 2**20
_END_MARKER = bytes(tarfile.BLOCKSIZE)

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz", ".tar.zst")


def is_tar(path: Path, head: bytes) -> bool:
    if _has_magic(head) or (head and path.name.lower().endswith(_ENDINGS)):
        return True
    with suppress(zlib.error):
        return _has_magic(zlib.decompressobj(wbits=31).decompress(head, tarfile.BLOCKSIZE))
    return False


def _has_magic(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ")


class Stream:
    """The unpacked bytes. It refuses a step past its limit before doing the work."""

    def __init__(self, path: Path, file: Any, compressed: bool) -> None:
        self.compressed, self._path, self._file = compressed, path, file
        self._stored = path.stat().st_size
        #: Whether the latest `read` gave one block of zeros.
        self.has_read_end_marker = False

    def tell(self) -> int:
        return int(self._file.tell())

    def seek(self, position: int) -> None:
        self._check(position)
        self._file.seek(position)

    def read(self, count: int) -> bytes:
        if not 0 <= count <= MOST_MEMBER_BYTES:
            raise tarfile.ReadError(f"a header claims {count:,} bytes")
        self._check(self.tell() + count - _PIECE_BYTES)
        data = bytes(self._file.read(count))
        self.has_read_end_marker = data == _END_MARKER
        return data

    def rest(self) -> Iterator[bytes]:
        """Reaching the end also has a compressed archive's checksum verified."""
        while piece := self.read(_PIECE_BYTES):
            yield piece

    def _check(self, position: int) -> None:
        if self.compressed and position > max(_ALWAYS_ALLOWED, _MOST_RATIO * self._stored):
            raise ValueError(
                f"{quoted(self._path)} has {self._stored:,} bytes and unpacks to {position:,} or more, past "
                f"the limit of {_MOST_RATIO} times its size. If it is whole and you trust it, decompress it "
                "to a plain .tar, which is read in place."
            )


@contextmanager
def unpacked(path: Path) -> Iterator[Stream]:
    """The archive's stream. Whatever the libraries raise for damage becomes one error that names the file."""
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    if head.startswith(_ZSTANDARD):
        raise ValueError(
            f"{quoted(path)} is compressed with Zstandard; only gzip, bzip2 and xz archives can be read. "
            "Decompress it to a plain .tar with unzstd."
        )
    opener = next(
        (x for magic, x in _OPENERS.items() if head.startswith(magic) and not _has_magic(head)), open
    )
    try:
        with opener(path, "rb") as file:
            yield Stream(path, file, compressed=opener is not open)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):  # The disk's fault. gzip and bz2 report damage with no number.
            raise
        raise ValueError(
            f"{quoted(path)} is cut off or damaged ({error}), so samples would be missing. "
            "Copy or write it again."
        ) from error
