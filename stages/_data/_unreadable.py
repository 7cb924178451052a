"""Errors that are the fault of one sample, and that `skip_bad` may therefore pass over."""

from typing import NamedTuple

from ._columns import Columns, Indices
from ._encoded import Undecodable
from ._machine import is_machine_fault

REMEDY = "Repair or remove it, or pass skip_bad=N to leave out up to N such samples."
_WRONG_LOOP = (
    'Coroutines run on Trio, not asyncio, unless the reader has the attribute async_library = "asyncio". '
    "Make that match the library that they are written for."
)
#: What asyncio, Trio and aiohttp say when their coroutines run on another library's loop.
_SIGNS_OF_WRONG_LOOP = (
    "no running event loop",
    "no current event loop",
    "unrecognized yield message",
    "should be used inside a task",
    "must be called from async context",
)
_READING = "while reading sample "


class Skipped(NamedTuple):
    sample: int
    reason: str


class UndecodableSample(ValueError):
    def __init__(self, index: int, place: str, reason: str) -> None:
        super().__init__(index, place, reason)
        self.index = index
        self.fault = f"({place}) could not be decoded: {reason}"

    def __str__(self) -> str:
        return f"sample {self.index} {self.fault}. {REMEDY}"


def with_its_sample(error: Undecodable, columns: Columns, indices: Indices) -> Exception:
    """The same error, naming the row of `columns` that holds the value."""
    for column in columns.values():
        for index, row in zip(indices.tolist(), column if isinstance(column, list) else (), strict=False):
            if row is error.value:
                return UndecodableSample(index, error.value.place, error.reason)
    return error


def loop_remedy(error: BaseException) -> str:
    """A sentence to append to a note, if the error comes of running on the wrong kind of event loop."""
    text = str(error) if isinstance(error, RuntimeError | TypeError) else ""
    return f". {_WRONG_LOOP}" if any(sign in text for sign in _SIGNS_OF_WRONG_LOOP) else ""


def blame(error: BaseException, index: int, place: str) -> None:
    """Say on a reader's own exception which sample it is about. A note survives the way to another rank."""
    remedy = loop_remedy(error) or ("" if is_machine_fault(error) else f". {REMEDY}")
    error.add_note(f"{_READING}{index} ({place}){remedy}")


def fault_of(error: BaseException) -> str | None:
    """What is wrong with the sample, to follow "sample 7"; or None if the error is not about one."""
    if isinstance(error, UndecodableSample):
        return error.fault
    for note in getattr(error, "__notes__", ()):
        if note.startswith(_READING) and note.endswith(REMEDY):
            place = note.removesuffix(f". {REMEDY}").removeprefix(_READING).partition(" ")[2]
            # A file's name may hold control characters, and a message several lines.
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            return f"{place} could not be read: {cause if cause.isprintable() else repr(cause)}"
    return None
