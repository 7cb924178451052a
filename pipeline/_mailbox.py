"""The channel between two actors: ordered, and bounded in items and in bytes."""

from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import trio

from ._measuring._meters import Meter

Lack = Literal["places", "bytes"]


@dataclass(slots=True)
class Slot:
    """The place of one result. It is taken before the work starts, which is what keeps results in order."""

    nbytes: int
    ready: bool = False
    item: Any = None
    error: BaseException | None = None
    #: Whether the channel ends here, though later slots were taken.
    end: bool = False


class Mailbox:
    """Slots from one sender to one receiver.

    A slot whose work is under way counts with the size that recent results had. An empty mailbox always has
    room, so an item larger than `max_bytes` passes, alone.
    """

    def __init__(self, places: int, max_bytes: int, meter: Meter) -> None:
        #: The sender may change this at any time.
        self.places = places
        #: How often the receiver has had to wait.
        self.waits = 0
        self._full_of: Lack | None = None
        self._lack: Lack | None = None
        self._max_bytes = max_bytes
        self._meter = meter
        self._slots: deque[Slot] = deque()
        self._bytes = 0
        self._ready = self._metered = 0
        self._expected_bytes = 0
        self._closed = False
        self._sender = trio.lowlevel.ParkingLot()
        self._receiver = trio.lowlevel.ParkingLot()

    @property
    def awaited(self) -> bool:
        return bool(self._receiver)

    def take_lack(self) -> Lack | None:
        """What held the sender up, if the receiver then had to wait: more of it would have spared that."""
        lack, self._lack = self._lack, None
        return lack

    @property
    def full(self) -> bool:
        return bool(self._slots) and (
            len(self._slots) >= self.places or self._bytes + self._expected_bytes > self._max_bytes
        )

    async def wait_for_room(self) -> None:
        while self.full:
            self._full_of = "places" if len(self._slots) >= self.places else "bytes"
            await self._sender.park()

    def reserve(self, input_bytes: int = 0) -> Slot:
        slot = Slot(max(input_bytes, self._expected_bytes))
        self._slots.append(slot)
        self._bytes += slot.nbytes
        return slot

    def fill(self, slot: Slot, item: object, nbytes: int) -> None:
        # One large result is remembered for a while, in case more follow.
        self._expected_bytes = max(nbytes, self._expected_bytes * 7 // 8)
        self._bytes += nbytes - slot.nbytes
        slot.item, slot.nbytes = item, nbytes
        self._mark_ready(slot)

    def fail(self, slot: Slot, error: BaseException) -> None:
        slot.error = error
        self._mark_ready(slot)

    def end_at(self, slot: Slot) -> None:
        slot.end = True
        self._mark_ready(slot)

    def close(self, error: BaseException | None = None) -> None:
        """End the channel after the results that are ready in order: with `error`, if there is one."""
        self._closed = True
        unfinished = next((slot for slot in self._slots if not slot.ready), None)
        if error is not None:
            self.fail(unfinished or self.reserve(), error)
        self._receiver.unpark()

    async def receive(self) -> Slot | None:
        """The next slot once it is ready, or None at the end."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while not (self._slots and self._slots[0].ready):
            if self._closed and not self._slots:
                return None
            self.waits += 1
            self._lack, self._full_of = self._full_of or self._lack, None
            await self._receiver.park()
        if self._slots[0].end:
            return None
        slot = self._slots.popleft()
        self._bytes -= slot.nbytes
        self._ready -= 1
        self._meter_fill()
        self._sender.unpark()
        return slot

    def _mark_ready(self, slot: Slot) -> None:
        slot.ready = True
        self._ready += 1
        # A result that the receiver is waiting for spends no time here.
        if not (self._slots[0].ready and self._receiver.unpark()):
            self._meter_fill()
        self._sender.unpark()

    def _meter_fill(self) -> None:
        if self._ready != self._metered:
            self._metered = self._ready
            self._meter.set_fill(min(1.0, self._ready / self.places))
