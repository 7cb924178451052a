"""One model's TensorBoard events, in a file that can be rewound to a checkpoint.

TensorBoard's own writer only appends. It leaves hiding repeated steps to the reader, and not all readers do.
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ...store._internal import explained, make_folder, sync_folder

#: A record's length and two checksums.
_FRAME_BYTES = 16


class EventFile:
    """Of its files in `folder`, the newest holds all events. Other writers' files are left alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._events: list[Any] = []
        self._written: set[tuple[int, bytes]] = set()
        self._path: Path | None = None
        self._size = 0

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        """Append them, unless the same are there: a script that is run again repeats its evaluations."""
        if self._path is None:
            self.drop(lambda *_: False)
        assert self._path is not None
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        if values and _content(event) not in self._written:
            self._size = _append(self._path, [event])
            self._events.append(event)
            self._written.add(_content(event))

    def drop(self, unwanted: Callable[[str, int], bool]) -> None:
        """Remove the events for whose first tag and step `unwanted` holds, and one that a kill cut off."""
        files = sorted(self._folder.glob("events.out.tfevents.*.headrace"))
        if not files:
            self._path, self._events = None, []
        elif files[-1] != self._path or files[-1].stat().st_size != self._size:
            self._read(files[-1])
        kept = [each for each in self._events if not unwanted(each.summary.value[0].tag, each.step)]
        if self._path is None or len(kept) < len(self._events) or self._path.stat().st_size != self._size:
            self._rewrite(kept)
        self._events, self._written = kept, set(map(_content, kept))
        for file in files:
            if file != self._path:
                file.unlink()

    def sync(self) -> None:
        if self._path is not None:
            _sync(self._path)

    def _read(self, path: Path) -> None:
        records = list(RawEventFileLoader(str(path)).Load())
        self._path, self._size = path, sum(len(record) + _FRAME_BYTES for record in records)
        self._events = [event for event in map(Event.FromString, records) if event.summary.value]

    def _rewrite(self, events: list[Any]) -> None:
        """Under a later name, since a running TensorBoard reads files once, in the order of their names."""
        before = 0 if self._path is None else int(self._path.name.split(".")[3])
        draft = self._folder / ".partial"
        with _explained(draft):
            make_folder(self._folder)
            draft.unlink(missing_ok=True)
        self._size = _append(draft, [Event(wall_time=time.time(), file_version="brain.Event:2"), *events])
        _sync(draft)
        stamp = max(int(time.time()), before + 1)
        self._path = draft.rename(self._folder / f"events.out.tfevents.{stamp:010}.headrace")
        _sync(self._path)  # its new name, before the older files go


def _content(event: Any) -> tuple[int, bytes]:
    return event.step, event.summary.SerializeToString()


def _append(path: Path, events: Iterable[Any]) -> int:
    """The file's new size."""
    with _explained(path), path.open("ab") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())
        return file.tell()


def _sync(path: Path) -> None:
    with _explained(path), path.open("ab") as file:
        os.fsync(file.fileno())
        sync_folder(path.parent)


def _explained(path: Path) -> AbstractContextManager[None]:
    return explained(f"writing TensorBoard's events in {path.parent}", "The checkpoints are intact.")
