"""The reader of one sample a file, which leaves images encoded, and the listing that readers share."""

import contextlib
import os
import stat
import time
import weakref
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from ....store._internal import once_per_job
from ..._data._columns import Column, Indices
from ..._data._images import HEAD_BYTES, SUFFIXES, EncodedImage, image_kind, require_decoders
from ..._data._machine import raise_machine_fault
from ..._data._named import Fields, NamedReader
from ..._data._reader import quoted
from ..._data._variable import ArrayVariable, Variable
from .._stamps import Survey, file_stamps, state_without
from .._versions import FileVersion, Opening
from ._arrays import ARRAY_SUFFIXES, NIFTI_SUFFIXES, array_in, survey

#: More than the largest image allowed takes uncompressed, with four channels of 16 bits.
_MOST_BYTES = 2**30
_FILES_MEASURED = 64
#: A time stamp this recent may not move at the next change: some file systems count in steps of 2 seconds.
_SETTLED_SECONDS = 2


class Paths:
    """Paths under `root` in two buffers, since a million strings would take several times the memory."""

    def __init__(self, root: Path, relative: Iterable[str] = ()) -> None:
        self.root = root
        self._text = bytearray()
        self._bounds = array("q", [0])
        for each in relative:
            self.append(each)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Path:
        return Path(self.text_of(index))

    def __iter__(self) -> Iterator[Path]:
        return (self[index] for index in range(len(self)))

    def text_of(self, index: int) -> str:
        relative = os.fsdecode(bytes(self._text[self._bounds[index] : self._bounds[index + 1]]))
        return os.path.join(self.root, relative)  # noqa: PTH118

    def relative(self) -> Iterator[str]:
        return (os.fsdecode(bytes(self._text[start:end])) for start, end in pairwise(self._bounds))

    def append(self, relative: str) -> None:
        self._text += os.fsencode(relative)
        self._bounds.append(len(self._text))

    def some_files(self) -> Iterator[FileVersion]:
        """A few that are evenly spread."""
        for index in range(0, len(self), -(-len(self) // _FILES_MEASURED)):
            with contextlib.suppress(OSError):  # Reading that sample will say what is wrong.
                yield FileVersion.of(self[index])

    def not_in_root(self) -> frozenset[int]:
        """Those whose first step is missing. Other files may come and go there, as when it holds a run."""
        try:
            names = {b"", b".", b"..", *os.listdir(os.fsencode(self.root))}  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return frozenset()
        text, spans = bytes(self._text), enumerate(pairwise(self._bounds))
        return frozenset(at for at, (start, end) in spans if text[start:end].partition(b"/")[0] not in names)


class Listing:
    """What one rank finds out for all. `absent` are samples that are known to have no file.

    `targets` has further files for each sample, such as its mask, by the name of their variable.
    """

    def __init__(
        self,
        paths: Paths,
        labels: Indices | None = None,
        classes: Sequence[str] | None = None,
        *,
        absent: frozenset[int] = frozenset(),
        targets: Mapping[str, "Listing"] | None = None,
    ) -> None:
        self.targets = targets or {}
        #: The arrays in each file, unless the files are images.
        self.arrays = survey(paths) if paths.text_of(0).lower().endswith(ARRAY_SUFFIXES) else None
        self.paths, self.labels, self.absent = paths, labels, absent
        self.classes = None if classes is None else tuple(classes)
        sizes = [file.size for file in paths.some_files()]
        self.mean_bytes = max(1, sum(sizes) // max(1, len(sizes)))
        if self.arrays:  # The store keeps these unpacked.
            self.mean_bytes = max(self.mean_bytes, sum(x.mean_bytes for x in self.arrays.values()))


class ImageReader(NamedReader):
    def __init__(self, path: Path, listing: Listing, fields: Fields | None) -> None:
        variables = _variables(listing)
        if listing.labels is not None:
            name = "class" if "labels" in variables else "labels"
            variables[name] = partial(ArrayVariable, listing.labels, listing.classes)
        for name, target in listing.targets.items():
            variables |= {name if x == "samples" else f"{name}/{x}": y for x, y in _variables(target).items()}
        super().__init__(quoted(path), variables, fields)
        self._listing = listing
        self.sample_bytes = sum(x.mean_bytes for x in (listing, *listing.targets.values()))

    def locate(self, index: int) -> str:
        return _printable(self._listing.paths.text_of(index))


def _variables(listing: Listing) -> dict[str, Callable[[], Variable]]:
    if listing.arrays is None:
        return {"samples": partial(ImageFiles, listing)}
    return {name: partial(_ArrayFiles, listing, name) for name in listing.arrays}


class _Files(Variable):
    def __init__(self, listing: Listing) -> None:
        self._paths, self._absent, self._opening = listing.paths, listing.absent, Opening()
        # A lost mount, or an older folder that is moved into place, shows in no time stamp.
        self._witness = next(listing.paths.some_files(), None)

    def cache_facts(self) -> object:
        paths, rest = self._paths, state_without(self, "_opening", "_paths")
        return rest, Survey(os.path.realpath(paths.root), partial(file_stamps, paths.text_of, len(paths)))

    def _read(self, indices: Indices) -> list[tuple[str, bytes]]:
        with self._witness or contextlib.nullcontext():
            return [self._file(index) for index in indices.tolist()]

    def _file(self, index: int) -> tuple[str, bytes]:
        path = self._paths.text_of(index)
        try:
            return path, _load(path, self._opening)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            if index not in self._absent:
                self._opening.finds(path)
            raise


class ImageFiles(_Files):
    encodes = True

    def __init__(self, listing: Listing) -> None:
        require_decoders()
        super().__init__(listing)
        self.shape, self.dtype = (len(listing.paths), 3, None, None), np.dtype(np.uint8)

    def take(self, indices: Indices) -> Column:
        return [EncodedImage(data, _printable(path)) for path, data in self._read(indices)]


class _ArrayFiles(_Files):
    def __init__(self, listing: Listing, name: str) -> None:
        super().__init__(listing)
        assert listing.arrays is not None
        shape, self.dtype, _ = listing.arrays[name]
        self.shape, self._name = (len(listing.paths), *shape), name

    def take(self, indices: Indices) -> Column:
        rows = [array_in(Path(path), data, self._name) for path, data in self._read(indices)]
        if None in self.shape:
            return [np.array(row, self.dtype, order="C") for row in rows]
        return np.array(rows, self.dtype, order="C").reshape(len(rows), *self.shape[1:])


def _load(path: str, opening: Opening) -> bytes:
    """With the system's own calls, since a file object and a `Path` would hold the GIL twice as long."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for a writer
    try:
        if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            raise ValueError(f"{path!r} is a pipe, a device or a folder, and not an image's file")
        if (size := status.st_size) > _MOST_BYTES:
            raise ValueError(f"{path!r} has {size:,} bytes, and an image may have {_MOST_BYTES:,}")
        data = os.read(descriptor, size + 1)
        while len(data) != size and (more := os.read(descriptor, 2**20)):
            data += more
        opening.check(path, os.fstat(descriptor))
    finally:
        os.close(descriptor)
    return data


def _printable(path: str) -> str:
    return path if path.isprintable() else repr(path)


def is_image(path: Path, head: bytes) -> bool:
    """A broken file that is named as an image fails when it is read, where `skip_bad` applies."""
    return image_kind(head) is not None or (
        bool(head) and path.name.lower().endswith(SUFFIXES + NIFTI_SUFFIXES)
    )


def starts_as_image(path: Path) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            return image_kind(file.read(HEAD_BYTES)) is not None
    except PermissionError:
        return False
    except OSError as error:
        raise_machine_fault(error, quoted(path))
        return False


def open_image(path: Path, fields: Fields | None) -> ImageReader:
    """One image as one sample, so that a glob or a list of them is a data set."""
    return ImageReader(path, Listing(Paths(path.absolute().parent, [path.name])), fields)


def named_as_images(paths: Sequence[Path | str]) -> bool:
    return any(
        all(isinstance(path, Path) and path.name.lower().endswith(suffixes) for path in paths)
        for suffixes in (SUFFIXES, NIFTI_SUFFIXES)
    )


def open_images(files: Sequence[Path | str], fields: Fields | None) -> ImageReader:
    """Many images as one reader, without opening any."""
    absolute = [os.fspath(Path(file).absolute()) for file in files]
    root = Path(os.path.commonpath(absolute)).parent
    paths = Paths(root, (file[len(os.fspath(root)) :].lstrip(os.sep) for file in absolute))
    return ImageReader(root, Listing(paths), fields)


class Sources:
    """The folders and files that a listing was made from, each noted before it was read."""

    def __init__(self) -> None:
        self._versions: dict[Path, FileVersion] = {}
        self._settled = True

    def note(self, path: str | Path) -> None:
        version = FileVersion.of(Path(path))
        self._versions.setdefault(version.path, version)
        self._settled &= version.modified / 10**9 < time.time() - _SETTLED_SECONDS

    def unchanged(self) -> bool:
        try:
            return self._settled and all(FileVersion.of(x) == was for x, was in self._versions.items())
        except OSError:
            return False


_listings: weakref.WeakValueDictionary[Hashable, Listing] = weakref.WeakValueDictionary()
_sources: weakref.WeakKeyDictionary[Listing, Sources] = weakref.WeakKeyDictionary()


def listing_of(make: Callable[..., Listing], *arguments: Hashable) -> Listing:
    """`make(sources, *arguments)` on one rank, unless a reader there holds a listing that is still true."""
    return once_per_job(_kept_or_made, make, arguments)


def _kept_or_made(make: Callable[..., Listing], arguments: tuple[Hashable, ...]) -> Listing:
    listing = _listings.get((make, arguments))
    if listing is None or not _sources[listing].unchanged():
        sources = Sources()
        listing = make(sources, *arguments)
        _sources[listing] = sources
        _listings[make, arguments] = listing
    return listing
