"""Files that hold one sample as arrays: `.npy`, `.npz`, and NIfTI through nibabel."""

import gzip
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, cast
from zipfile import ZipFile

import numpy as np

from ....store._internal import usable_memory
from ..._data._columns import Array
from ..._data._extras import require
from ..._data._machine import raise_machine_fault
from ..._data._reader import quoted
from .._files import Layout, load
from .._numpy import read_header

NIFTI_SUFFIXES = (".nii", ".nii.gz")
ARRAY_SUFFIXES = (".npy", ".npz", *NIFTI_SUFFIXES)
#: A NIfTI-2 header starts with its own length, in either byte order.
_NIFTI_2 = ((540).to_bytes(4, "little"), (540).to_bytes(4, "big"))


class Common(NamedTuple):
    """What holds the arrays of one name in all the files. `None` marks a length that differs."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    #: Over the distinct shapes.
    mean_bytes: int


def survey(paths: Iterable[Path]) -> dict[str, Common]:
    """From every header. A file's only array is `samples`. A damaged file is reported when it is read."""
    seen: defaultdict[str, dict[Layout, Path]] = defaultdict(dict)
    fault = None
    for path in paths:
        try:
            with _reporting(path), path.open("rb") as file:
                for name, layout, _ in _arrays(path, file):
                    seen[name].setdefault(layout, path)
        except ValueError as error:
            fault = fault or error
    if fault and not seen:
        raise fault
    return {name: _common(layouts) for name, layouts in seen.items()}


def _common(layouts: dict[Layout, Path]) -> Common:
    (first, path), *_ = layouts.items()
    for other, other_path in layouts.items():
        if len(other.shape) != len(first.shape) or len({x.dtype.kind in "biufc" for x in (first, other)}) > 1:
            raise ValueError(
                f"{quoted(path)} holds {first.dtype} of shape {first.shape} and {quoted(other_path)} "
                f"{other.dtype} of shape {other.shape}, so they are not samples of one kind. Save them alike."
            )
    axes = map(set, zip(*(layout.shape for layout in layouts), strict=True))
    dtype = np.result_type(*{layout.dtype for layout in layouts}).newbyteorder("=")
    shape = tuple(lengths.pop() if len(lengths) == 1 else None for lengths in axes)
    return Common(shape, dtype, sum(Layout(x.shape, dtype).nbytes for x in layouts) // len(layouts))


def array_in(path: Path, data: bytes, name: str) -> Array:
    """The array that `survey` calls `name`, from the file's bytes."""
    with _reporting(path):
        for found, _, read in _arrays(path, io.BytesIO(data)):
            if found == name:
                array: Array = read()
                return array
        raise ValueError(f"it has no array for {name!r}, as other files do")


def axes_of(path: Path) -> str | None:
    """Where a NIfTI file's axes point, such as RAS, if it says so."""
    if path.name.lower().endswith(NIFTI_SUFFIXES):
        with suppress(ValueError), _reporting(path), path.open("rb") as file:
            image, _ = _nifti(path, file)
            if image.header["sform_code"] or image.header["qform_code"]:
                return "".join(require("nibabel", extra="nifti").aff2axcodes(image.affine))
    return None


def _arrays(path: Path, file: IO[bytes]) -> Iterator[tuple[str, Layout, Any]]:
    """Each array's name, its layout, and a function that reads it, until the next is asked for."""

    def npy(name: str, stream: Any, size: int) -> tuple[str, Layout, Any]:
        layout = read_header("it", stream, size)
        return name, layout, lambda: load("it", stream, layout)

    if path.name.lower().endswith(NIFTI_SUFFIXES):
        image, stream = _nifti(path, file)
        proxy = image.dataobj
        dtype = proxy.dtype if (proxy.slope, proxy.inter) == (1, 0) else np.result_type(proxy.dtype, float)
        yield "samples", Layout(proxy.shape, dtype), lambda: _volume(proxy, stream)
    elif path.suffix.lower() == ".npy":
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        yield npy("samples", file, size)
    else:
        with ZipFile(file) as archive:
            members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
            for member in members:
                with archive.open(member) as stream:
                    name = member.filename.removesuffix(".npy") if len(members) > 1 else "samples"
                    yield npy(name, stream, member.file_size)


def _nifti(path: Path, file: IO[bytes]) -> tuple[Any, IO[bytes]]:
    nibabel = require("nibabel", extra="nifti", needed_by=quoted(path))
    stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if path.suffix.lower() == ".gz" else file
    kind = nibabel.Nifti2Image if stream.read(4) in _NIFTI_2 else nibabel.Nifti1Image
    stream.seek(0)
    return kind.from_stream(stream), stream


def _volume(proxy: Any, stream: IO[bytes]) -> Array:
    if (size := Layout(proxy.shape, proxy.dtype).nbytes) > usable_memory():
        raise ValueError(f"its header claims {size:,} bytes, more than this machine's memory")
    volume = np.asarray(proxy)
    stream.read(1)  # Reaching the end has gzip's checksum verified.
    return volume


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:  # zipfile, gzip and nibabel raise many types.
        raise_machine_fault(error, quoted(path))
        raise ValueError(f"{quoted(path)} could not be decoded: {error}") from None
