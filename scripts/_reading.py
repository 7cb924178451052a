"""Opening data for the command, reading it past bad samples, and the layout of its images."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.stages import open_data

Array: TypeAlias = NDArray[Any]
#: Whatever `open_data` returns.
Reader: TypeAlias = Any
Names: TypeAlias = Mapping[str, str | list[str]]
F = TypeVar("F")
BatchFunction: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]

_CHANNEL_COUNTS = (1, 3, 4)
_BLOCK_VALUES = 2**22
#: The guess for a length that differs between samples, which makes a block a few photographs.
_UNKNOWN_LENGTH = 512


class Source(NamedTuple):
    """DATA, as the user gave it."""

    #: Its path or URL, or a name for `arrays`.
    title: str
    #: The format's options.
    options: Mapping[str, Any]
    arrays: Mapping[str, Array] | None = None
    #: Further options, which are left out if the format lacks them.
    hints: Mapping[str, Any] = {}

    def with_text(self, names: Sequence[str]) -> "Source":
        """The same, with these columns of a text file read as they are written, also if they are digits."""
        options = dict(self.options)
        given = options.pop("text", self.hints.get("text", []))
        if not names or not isinstance(given, list):  # the format will refuse the latter
            return self
        return self._replace(options=options, hints={**self.hints, "text": [*given, *names]})

    def open(self, names: Names | None = None) -> Reader:
        """`open_data`, with its advice put in the command's terms."""
        options = {**self.hints, **self.options}
        if names and all(field == "values" or field.startswith("column ") for field in names):
            options.pop("classes", None)  # a look at some columns, without the labels
        try:
            return open_data(self.arrays or self.title, fields=names, **options)
        except (TypeError, ValueError) as error:  # TypeError is for an unknown option, or text among numbers
            message = str(error)
            lacking = re.match("open_data has no option (.*?) for ", message)
            hints = {name: x for name, x in self.hints.items() if not lacking or repr(name) not in lacking[1]}
            if len(hints) < len(self.hints):
                return self._replace(hints=hints).open(names)
            if "field" in message and "no option" not in message:
                message += " On the command line, name them with --samples and --labels or --responses."
            if re.search(r"\b(?!fields=|skip_bad=)[a-z_]+=", message):
                message += " On the command line, write an option as --option NAME=VALUE."
            raise ValueError(message) from error


def in_blocks(reader: Reader) -> Iterator[Array]:
    """All row numbers, in runs of a bounded size."""
    shapes = [field.shape for field in reader.fields.values()]
    values = sum(math.prod(_UNKNOWN_LENGTH if n is None else n for n in shape) for shape in shapes)
    size = min(2**16, max(1, _BLOCK_VALUES // max(1, values)))
    for start in range(0, len(reader), size):
        yield np.arange(start, min(start + size, len(reader)))


def readable(
    reader: Reader, rows: Array, failed: Callable[[int, Exception], None]
) -> Iterator[tuple[Array, dict[str, Any]]]:
    """The rows that can be read, with their columns, in order. `failed` hears of each of the others."""
    try:
        columns = reader.read(rows)
    except (ImportError, MemoryError):  # no fault of a sample
        raise
    except Exception as error:
        if len(rows) == 1:
            failed(int(rows[0]), error)
            return
    else:
        yield rows, columns
        return
    for half in np.array_split(rows, 2):
        yield from readable(reader, half, failed)


def type_name(field: Any) -> str:
    return "text" if field.dtype.kind in "SUT" else str(field.dtype)


def is_pixels(field: Any) -> bool:
    return bool(field.dtype == np.uint8) and len(field.shape) in (2, 3)


def channels_last(shape: tuple[int | None, ...]) -> bool:
    """Whether an image of this shape is evidently (height, width, channels)."""
    return (
        len(shape) == 3
        and shape[2] in _CHANNEL_COUNTS
        and (shape[0] is None or shape[0] > max(_CHANNEL_COUNTS))
    )


def planar(stored: tuple[Any, ...]) -> tuple[Any, ...]:
    """The channels, height and width of an image that is stored with this shape."""
    if len(stored) == 2:
        return (1, *stored)
    return (stored[2], *stored[:2]) if channels_last(stored) else stored


def channels_first(images: Any, stored: tuple[Any, ...]) -> Any:
    """An array or a list of such images, each in its `planar` shape."""
    if isinstance(images, list):
        return [channels_first(image[None], stored)[0] for image in images]
    if len(stored) == 2:
        return images[:, None]
    return np.moveaxis(images, -1, 1) if channels_last(stored) else images


def to_channels_first(stored: tuple[Any, ...]) -> BatchFunction:
    return thread_safe(lambda batch: {**batch, "samples": channels_first(batch["samples"], stored)})


def thread_safe(function: F) -> F:
    """Let a loader call `function` on several threads at once."""
    vars(function)["thread_safe"] = True
    return function
