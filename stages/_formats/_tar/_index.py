"""One pass over an archive's headers, which finds where each member of each sample lies."""

import io
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from ..._data._columns import Array, Indices
from ..._data._reader import quoted
from .._files import Layout
from .._numpy import read_header
from ._archive import MOST_MEMBER_BYTES, Stream, unpacked
from ._keys import CLASS_EXTENSIONS, Name, with_dotted_keys

_HEAD_BYTES = 4096
#: WebDataset's own `__metadata__`, and what archivers, desktops and authors leave beside the samples.
_STRAY = re.compile(
    r"^__[^/]*__(/|$)|(^|/)(\.(?!\.?/)|__MACOSX/|thumbs\.db$|desktop\.ini$"
    r"|(readme|licen[cs]e)\.(md|txt|rst)$)",
    re.IGNORECASE,
)


class Members(NamedTuple):
    """The files with one extension. Each array has a row for each, and `samples` rises."""

    samples: Indices
    offsets: Indices
    sizes: Indices
    #: For classes, each file's text, so that labels cost no reading.
    texts: Array | None
    #: For arrays, the distinct shapes and types.
    layouts: frozenset[Layout]


@dataclass(frozen=True)
class Index:
    #: Each sample's name without its members' extensions, as bytes.
    keys: Array
    members: dict[str, Members]
    #: The size of the tar inside a compressed archive, and None for a plain one.
    unpacked_bytes: int | None
    has_dotted_keys: bool


class _File(NamedTuple):
    offset: int
    size: int
    note: str | Layout | None


def kind_of(extension: str) -> str:
    """What tells how to decode a member: `png` for both `seg.png` and `png.gz`."""
    return extension.removesuffix(".gz").rpartition(".")[2]


def build_index(path: Path, size: int, first_dot: bool) -> Index:
    """`size` is what the asking rank sees: on another host, the same path may be another file."""
    if path.stat().st_size != size:
        raise OSError(f"{quoted(path)} changed while it was being opened. Open it once it is complete.")
    keys: list[str] = []
    latest: dict[str, int] = {}
    found: defaultdict[str, dict[int, _File]] = defaultdict(dict)
    previous = None
    with unpacked(path) as stream:
        files = list(_files(path, stream))
        unpacked_bytes = stream.tell() if stream.compressed else None
    plain = [name for name, _ in files]
    names = plain if first_dot else with_dotted_keys(plain)
    for (key, ending), (_, file) in zip(names, files, strict=True):
        repeated = latest.get(key) in found[extension := ending.lower()]
        if repeated and key == previous:
            raise ValueError(
                f"{quoted(path)} holds {f'{key}.{extension}'!r} twice in one sample, so it is not clear "
                "which is meant. Write the archive again, with a key of its own for each sample."
            )
        if repeated or key not in latest:
            latest[key] = len(keys)
            keys.append(key)
        found[extension][latest[key]], previous = file, key
    return Index(
        np.array([key.encode(errors="surrogateescape") for key in keys], bytes),
        {extension: _as_arrays(extension, files) for extension, files in found.items()},
        unpacked_bytes,
        names != plain,
    )


def _files(path: Path, stream: Stream) -> Iterator[tuple[Name, _File]]:
    by_name: dict[str, _File] = {}
    with tarfile.TarFile(fileobj=cast(Any, stream), encoding="utf-8") as archive:
        while header := archive.next():
            getattr(archive, "members", []).clear()  # It would keep half a kilobyte for each.
            folder, slash, name = header.name.removeprefix("./").rpartition("/")
            stem, _, extension = name.lower().partition(".")
            if header.isreg():
                by_name[header.name] = file = _examine(path, stream, header, extension)
            elif header.islnk() and header.linkname in by_name:
                file = by_name[header.linkname]
            elif header.issym() and stem and extension:
                raise ValueError(
                    f"{header.name!r} in {quoted(path)} is a symbolic link, so the archive lacks its data. "
                    "Write the archive again with tar --dereference."
                )
            else:
                continue
            if extension and not _STRAY.search(folder + slash + name):
                yield (folder + slash + name.partition(".")[0], name.partition(".")[2]), file
    # tarfile also takes a damaged or missing header for the archive's end, and says nothing.
    if not stream.has_read_end_marker:
        raise tarfile.ReadError(f"there is neither a header nor an end marker before byte {stream.tell():,}")
    if any(piece.strip(b"\0") for piece in stream.rest()):
        raise ValueError(
            f"{quoted(path)} goes on after its end marker, so samples would be missed: it is damaged, or "
            "several archives were joined with cat. Open the originals with a glob."
        )


def _examine(path: Path, stream: Stream, header: tarfile.TarInfo, extension: str) -> _File:
    """The stream stands at the member's first byte."""
    if header.sparse is not None:
        raise ValueError(
            f"{header.name!r} in {quoted(path)} is stored sparse, so it cannot be read in place. "
            "Write the archive again without --sparse."
        )
    if not 0 <= header.size <= MOST_MEMBER_BYTES:
        raise ValueError(
            f"{header.name!r} in {quoted(path)} has {header.size:,} bytes, past the limit of "
            f"{MOST_MEMBER_BYTES:,} for a part of one sample. Unpack the archive, and open its files."
        )
    note: str | Layout | None = None
    if (kind := kind_of(extension)) in (*CLASS_EXTENSIONS, "npy"):
        zipped, size = extension.endswith(".gz"), header.size
        head = stream.read(size if zipped else min(size, _HEAD_BYTES))
        # A fault is reported when its sample is read, where `skip_bad` applies.
        with suppress(ValueError, zlib.error):
            if zipped:
                size = int.from_bytes(head[-4:], "little")  # gzip ends with the unpacked size
                head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
            note = (
                read_header("it", io.BytesIO(head), size)
                if kind == "npy"
                else head.decode("utf-8-sig").strip()
            )
    return _File(header.offset_data, header.size, note)


def _as_arrays(extension: str, by_sample: dict[int, _File]) -> Members:
    samples = sorted(by_sample)
    offsets, sizes, notes = zip(*(by_sample[sample] for sample in samples), strict=True)
    texts = None
    if kind_of(extension) in CLASS_EXTENSIONS:
        texts = np.array([note if isinstance(note, str) else "" for note in notes], np.dtypes.StringDType())
    layouts = frozenset(note for note in notes if isinstance(note, Layout))
    return Members(np.array(samples), np.array(offsets), np.array(sizes), texts, layouts)
