"""The reader of image files, which leaves them encoded."""

import contextlib
import os
import stat
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from ..._data._columns import Column, Indices
from ..._data._images import SUFFIXES, EncodedImage, image_kind, require_decoders
from .._messages import quoted
from .._named import Fields, NamedReader
from .._variable import ArrayVariable, Variable

#: More than the largest image allowed takes uncompressed, with four channels of 16 bits.
_MOST_BYTES = 2**30
_FILES_MEASURED = 64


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
        return self.root / os.fsdecode(bytes(self._text[self._bounds[index] : self._bounds[index + 1]]))

    def append(self, relative: str) -> None:
        self._text += os.fsencode(relative)
        self._bounds.append(len(self._text))

    def mean_bytes(self) -> int:
        """An estimate of a file's size, from a few that are evenly spread."""
        sizes = []
        for index in range(0, len(self), -(-len(self) // _FILES_MEASURED)):
            with contextlib.suppress(OSError):  # Reading that sample will say what is wrong.
                sizes.append(self[index].stat().st_size)
        return max(1, sum(sizes) // max(1, len(sizes)))


class Listing:
    """What one rank finds out for all."""

    def __init__(
        self, paths: Paths, labels: Indices | None = None, classes: Sequence[str] | None = None
    ) -> None:
        self.paths, self.labels = paths, labels
        self.classes = None if classes is None else tuple(classes)
        self.mean_bytes = paths.mean_bytes()


class ImageReader(NamedReader):
    encodes = True

    def __init__(self, path: Path, listing: Listing, fields: Fields | None) -> None:
        require_decoders()
        variables: dict[str, Variable] = {"samples": _Files(listing.paths)}
        if listing.labels is not None:
            variables["labels"] = ArrayVariable(listing.labels)
            variables["labels"].classes = listing.classes
        super().__init__(quoted(path), {name: _given(each) for name, each in variables.items()}, fields)
        self._listing, self.sample_bytes = listing, listing.mean_bytes

    def locate(self, index: int) -> str:
        return _printable(self._listing.paths[index])


def _given(variable: Variable) -> Callable[[], Variable]:
    return lambda: variable


class _Files(Variable):
    on_storage = True

    def __init__(self, paths: Paths) -> None:
        self.shape, self.dtype = (len(paths), 3, None, None), np.dtype(np.uint8)
        self._paths = paths

    def take(self, indices: Indices) -> Column:
        return [_load(self._paths[index]) for index in indices.tolist()]


def _load(path: Path) -> EncodedImage:
    with open(path, "rb", buffering=0, opener=_without_waiting) as file:
        if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            raise ValueError(f"{quoted(path)} is a pipe or a device, and not an image's file")
        if (size := status.st_size) > _MOST_BYTES:
            raise ValueError(f"{quoted(path)} has {size:,} bytes, and an image may have {_MOST_BYTES:,}")
        return EncodedImage(file.readall(), _printable(path))


def _without_waiting(path: str, flags: int) -> int:
    """Opening a pipe would otherwise wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


def _printable(path: Path) -> str:
    return str(path) if str(path).isprintable() else quoted(path)


def is_image(path: Path, head: bytes) -> bool:
    """A broken file that is named as an image fails when it is read, where `skip_bad` applies."""
    return image_kind(head) is not None or (bool(head) and path.name.lower().endswith(SUFFIXES))


def open_image(path: Path, fields: Fields | None) -> ImageReader:
    """One image as one sample, so that a glob or a list of them is a data set."""
    return ImageReader(path, Listing(Paths(path.absolute().parent, [path.name])), fields)


def named_as_images(paths: Sequence[Path | str]) -> bool:
    return all(isinstance(path, Path) and path.name.lower().endswith(SUFFIXES) for path in paths)


def open_images(files: Sequence[Path | str], fields: Fields | None) -> ImageReader:
    """Many images as one reader, without opening any."""
    absolute = [os.fspath(Path(file).absolute()) for file in files]
    root = Path(os.path.commonpath(absolute)).parent
    paths = Paths(root, (file[len(os.fspath(root)) :].lstrip(os.sep) for file in absolute))
    return ImageReader(root, Listing(paths), fields)
