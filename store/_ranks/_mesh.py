"""Messages between two ranks through one gloo group, which connects each rank to every other.

Gloo cannot probe for a message, and tells that one has gone or come only to a thread that waits for it. So
receives for notes stand ready, and threads do the waiting.
"""

import os
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ._comm import Bytes, Done, Engine, RankLost, flush_output

#: Gloo's tags: for a note's start, for its rest, and for what is never sent. Those of channels follow.
_NOTE, _REST, _NEVER, _TAGS = 0, 1, 2, 2**31 - 3
#: A note's channel and length. A negative channel ends the job, and the length is then its status.
_HEADER = struct.Struct("<qq")
_FRAME_BYTES, _FRAMES = 2**14, 32
_FOR_EVER = timedelta(days=10_000)


def as_tensor(array: Bytes) -> torch.Tensor:
    """Torch warns of an array that is read-only, although sending only reads it."""
    if not array.flags.writeable:
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


@dataclass(eq=False)
class _Transfer:
    works: list[Any] = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)
    failure: str | None = None

    def has_come(self) -> bool:
        if (ended := self.ended.is_set()) and self.failure:
            raise RankLost(self.failure)
        return ended


class Mesh:
    def __init__(self, group: Any, engine: Engine) -> None:
        self._group, self._engine = group, engine
        self._notes: defaultdict[int, deque[tuple[int, bytearray]]] = defaultdict(deque)
        #: Transfers that wait in turn. Sends and receives are apart, and so are channels.
        self._lines: dict[tuple[int, object], SimpleQueue[_Transfer | None]] = {}
        self._waiters: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._closed = False
        self._listener = _started(self._listen)
        # This fails when the rank before this one is gone, whatever this one is doing.
        self._start(-1, group.recv, [(np.empty(1, np.uint8), _NEVER)], (group.rank() - 1) % group.size())

    def send(self, channel: int, arrays: Sequence[Bytes], rank: int) -> Done:
        return self._start(channel, self._group.send, _tagged(arrays, channel), rank).ended.is_set

    def receive(self, channel: int, arrays: Sequence[Bytes], rank: int) -> Done:
        return self._start(channel, self._group.recv, _tagged(arrays, channel), rank).has_come

    def send_note(self, channel: int, note: bytes, rank: int) -> Done:
        whole = np.frombuffer(bytearray(_HEADER.pack(channel, len(note))) + note, np.uint8)
        if rank == self._group.rank():  # gloo has no connection for that
            self._notes[channel].append((rank, bytearray(note)))
            return lambda: True
        parts = [(whole[:_FRAME_BYTES], _NOTE), (whole[_FRAME_BYTES:], _REST)]
        return self._start(channel, self._group.send, parts[: 1 + bool(len(parts[1][0]))], rank).ended.is_set

    def take_notes(self, channel: int) -> list[tuple[int, bytearray]]:
        notes = self._notes[channel]
        return [notes.popleft() for _ in range(len(notes))]

    def end_all(self, status: int) -> None:
        note = [(np.frombuffer(_HEADER.pack(-1, status), np.uint8), _NOTE)]
        others = set(range(self._group.size())) - {self._group.rank()}
        sent = [self._start(-1, self._group.send, note, rank) for rank in others]
        sent[-1].ended.wait(1)

    def close(self) -> None:
        """A thread that came back from gloo while Python shuts down would crash the process."""
        with self._lock:
            self._closed = True
        with suppress(RuntimeError):  # a wait that times out is the one way to close all connections
            other = (self._group.rank() + 1) % self._group.size()
            self._group.recv([torch.empty(1, device="cpu")], other, _NEVER).wait(timedelta(milliseconds=1))
        for line in self._lines.values():
            line.put(None)
        for waiter in self._waiters:
            waiter.join(1)
        self._listener.join(0.01)  # it wakes only if a note was on its way

    def _start(self, channel: int, begin: Any, parts: list[tuple[Bytes, int]], rank: int) -> _Transfer:
        transfer = _Transfer()
        with self._lock:
            try:
                if self._closed:
                    raise RuntimeError("this rank has left the job")
                for array, tag in parts:
                    transfer.works.append(begin([as_tensor(array)], rank, tag))
            except RuntimeError as error:
                self._fail(transfer, error)
                transfer.ended.set()
                return transfer
            if (line := self._lines.get(key := (channel, begin.__name__))) is None:
                line = self._lines[key] = SimpleQueue()
                self._waiters.append(_started(self._wait_in_turn, line))
            line.put(transfer)
        return transfer

    def _wait_in_turn(self, line: SimpleQueue[_Transfer | None]) -> None:
        while transfer := line.get():
            for work in transfer.works:
                try:
                    work.wait(_FOR_EVER)
                except RuntimeError as error:
                    self._fail(transfer, error)
            work = transfer.works = None  # type: ignore[assignment]  # which lets go of the arrays
            transfer.ended.set()

    def _fail(self, transfer: _Transfer, error: Exception) -> None:
        transfer.failure = str(error)
        self._engine.lost_at = self._engine.lost_at or time.monotonic()

    def _listen(self) -> None:
        def expect(frame: Bytes) -> tuple[Bytes, Any]:
            return frame, self._group.recv_anysource([torch.from_numpy(frame)], _NOTE)

        ready = deque(map(expect, np.empty((_FRAMES, _FRAME_BYTES), np.uint8)))
        while ready and not self._closed:
            frame, work = ready.popleft()
            with suppress(RuntimeError):  # its sender has gone, which the rank after that one notices
                work.wait(_FOR_EVER)
                self._take(frame, work._source_rank())
            with suppress(RuntimeError):
                ready.append(expect(frame))

    def _take(self, frame: Bytes, sender: int) -> None:
        channel, length = _HEADER.unpack_from(frame.data)
        if channel < 0:
            flush_output()
            os._exit(length)
        note, first = bytearray(length), frame[_HEADER.size :][:length]
        note[: len(first)] = first.data
        if length > len(first):
            rest = torch.frombuffer(note, dtype=torch.uint8, offset=len(first))
            self._group.recv([rest], sender, _REST).wait(_FOR_EVER)
        self._notes[channel].append((sender, note))


def _tagged(arrays: Sequence[Bytes], channel: int) -> list[tuple[Bytes, int]]:
    return [(array, _NEVER + 1 + channel % _TAGS) for array in arrays]


def _started(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="gloo-wait", daemon=True)
    thread.start()
    return thread
