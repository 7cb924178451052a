"""Each rank's place in its stream. For a stream without a state, the samples that it drew stand in."""

import logging
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..._data._batch import Delivery
from .._cursor import Cursor
from .._schedule import Position
from ._leftovers import Beginning

_log = logging.getLogger("headrace.loader")

#: A rank's place: its source's `state` before the block of samples in use, the batches `taken` from that
#: block, the position at which it `began`, which keys its shuffle, and whether the source has run `dry`.
Bookmark = dict[str, Any]
#: Each rank has its own stream, is one of a torch dataset's workers, or keeps its share of the samples.
Shared = Literal["own", "workers", "samples"]

_WAYS: dict[Shared | None, str] = {
    "own": "each rank has its own stream",
    "workers": "the ranks are the dataset's workers",
    "samples": "each rank keeps its share of one stream",
}


def bookmark(state: Any, taken: int = 0, began: tuple[int, int] = (0, 0), *, dry: bool = False) -> Bookmark:
    return {"state": state, "taken": taken, "began": list(began), "dry": dry}


@dataclass
class Block:
    """Samples that are drawn and shuffled together."""

    samples: list[Any] = field(default_factory=list)
    #: Whether it is full, or the stream has ended in it.
    whole: bool = False
    #: What the stream raised ahead of a loop, which may have been left before it got there.
    error: Exception | None = None


class Backlog:
    """The blocks that have been drawn and not yet handed out. A block's number serves as a state."""

    def __init__(self, goes_on: bool | None) -> None:
        #: Whether a new pass goes on where the last stopped, if that is known, and else how the last began.
        self.goes_on = goes_on
        self.beginning: Beginning | None = None
        self.place = bookmark(0)
        #: That of the loop which moves it.
        self.epoch = 0
        self._blocks: dict[int, Block] = {}
        self._keeps = True
        #: Whether a pass is drawing into it, and whether the latest loop has come to its end.
        self.in_use = self.ended = False

    def left_over(self, *, drawing: bool) -> bool:
        """Whether a loop that was left has drawn samples that it did not hand out, or still draws one."""
        drawn = drawing or any(x.samples for x in self._blocks.copy().values())
        return drawn and not (self.in_use or self.ended)

    @property
    def begun(self) -> bool:
        return bool(self.place["state"] or self.place["taken"])

    def block(self, number: int) -> Block:
        return self._blocks.setdefault(number, Block()) if self._keeps else Block()

    def extend(self, samples: list[Any], size: int) -> None:
        """Add what was drawn elsewhere, to blocks of `size`."""
        number = max(self._blocks, default=self.place["state"])
        for sample in samples:
            number += len(self.block(number).samples) >= size
            (block := self.block(number)).samples.append(sample)
            block.whole = len(block.samples) >= size

    def forget(self) -> None:
        self._blocks, self.place = {}, bookmark(0)

    @contextmanager
    def used(self) -> Iterator[None]:
        self.in_use, self.ended = True, False
        try:
            yield
        finally:
            self.in_use = False

    def move_to(self, place: Bookmark) -> None:
        for number in range(self.place["state"], place["state"]):
            self._blocks.pop(number, None)
        self.place = place

    def abandon(self) -> None:
        """Its loop may go on, but no other will take it up."""
        self._keeps, self._blocks = False, {}

    def __getstate__(self) -> dict[str, Any]:
        blocks = self._blocks.copy().items()
        copied = {number: replace(x, samples=x.samples[:]) for number, x in blocks}
        return vars(self) | {"_blocks": copied, "in_use": False}


class StreamCursor(Cursor):
    def __init__(
        self, identity: Mapping[str, Any], first: list[Bookmark], stateful: bool, rank: int, most_taken: float
    ) -> None:
        super().__init__(identity, 0, speaks=False)
        self.first, self._stateful, self._rank = first, stateful, rank
        self._most_taken = most_taken
        #: Every rank's place after the last batch handed out, and after the latest pass's end.
        self.bookmarks = self.at_end = first
        #: Whether the source may have run ahead of its bookmark.
        self.ahead = False
        self.backlog: Backlog | None = None
        #: What a rank's place is a place of. None until the first samples have shown it.
        self.shared: Shared | None = None
        #: The seed of an order that was left to chance, in which a place means nothing to another process.
        self.chance: str | None = None

    def advance(self, loop: object, position: Position, delivery: Delivery | None) -> None:
        ended = delivery is None or delivery.last
        if loop is self._loop:
            self.bookmarks = self.at_end if delivery is None or ended else delivery.bookmarks
            self.ahead = not (ended and self.bookmarks[self._rank]["dry"])
            if self.backlog and self.backlog.epoch == self._position.epoch:
                self.backlog.move_to(self.bookmarks[self._rank])
                self.backlog.ended = ended
        super().advance(loop, position, delivery)

    def end_at(self, bookmarks: list[Bookmark]) -> None:
        """A stream that was cut short has no end of its own to start over from, so it goes to its first."""
        pairs = zip(bookmarks, self.first, strict=True)
        self.at_end = [place if place["dry"] or not self._stateful else first for place, first in pairs]

    def seek(self, position: Position) -> None:
        """An epoch begins at the stream's first state, unless the one before has just ended."""
        if position.step and position == self.next_start:
            return
        follows = position == self.next_start and all(place["dry"] for place in self.bookmarks)
        super().seek(position)
        if self._stateful and not follows and self.bookmarks is not self.first:
            self.bookmarks, self.ahead = self.first, True

    def state(self) -> dict[str, Any]:
        if not self._stateful:
            return super().state()
        marks = {"shared": None if self.shared == "own" else self.shared, "chance": self.chance}
        return super().state() | {"sources": deepcopy(self.bookmarks)} | {k: x for k, x in marks.items() if x}

    def state_for_copy(self) -> dict[str, Any]:
        """The copy's source has been read from, so it cannot show how it was at first."""
        return super().state_for_copy() | {"original": (self.first, deepcopy(self.backlog), self.shared)}

    def load(self, state: Mapping[str, Any]) -> None:
        before = self.state()
        super().load(state)
        if "original" in state:
            self.first, self.backlog, self.shared = state["original"]
        if self._stateful:
            self.bookmarks = self.first if self.next_start == (0, 0) else deepcopy(self._places_in(state))
            self.shared = self.shared or _shared_in(state)
            self.ahead = True
        elif self.next_start.step and before != state:
            _log.warning("The stream has no state_dict, so it goes on from wherever it now stands.")

    def _places_in(self, state: Mapping[str, Any]) -> list[Bookmark]:
        """Ranks that keep their shares of one stream all stand at the same place, however many they are."""
        places = list(state.get("sources", ()))
        alike = state.get("shared") == "samples" and len(places) != len(self.first)
        return places[:1] * len(self.first) if alike else places

    def _checked(self, state: Mapping[str, Any]) -> tuple[Position, set[int]]:
        checked = super()._checked(state)
        if not self._stateful:
            return checked
        if checked[0] != (0, 0) and len({_shared_in(state), self.shared} - {None}) > 1:
            raise ValueError(
                f"in the state, {_WAYS[_shared_in(state)]}, and now {_WAYS[self.shared]}. Resuming would "
                "repeat some samples and miss others. Restore same_stream=, or start afresh."
            )
        if checked[0].step and state.get("chance") != self.chance:
            raise ValueError(
                "the Hugging Face stream is shuffled or interleaved with no seed, so the state's place is in "
                "another order. Resuming would repeat some samples and miss others. Pass seed= to that call, "
                "and start afresh."
            )
        if len(sources := self._places_in(state)) != len(self.first):
            raise ValueError(
                f"the state holds the places of {len(sources)} streams, and there are {len(self.first)} "
                "now, one per rank. Resume on as many ranks as before."
            )
        for place in sources:
            whole = isinstance(place, Mapping) and place.keys() == self.first[0].keys()
            if not (whole and isinstance(place["taken"], int) and 0 <= place["taken"] <= self._most_taken):
                raise ValueError(
                    f"the state's sources hold {reprlib.repr(place)}, which is no place in this stream. Pass "
                    "what Loader.state_dict() returned, unchanged."
                )
        return checked


def _shared_in(state: Mapping[str, Any]) -> Shared | None:
    """At an epoch's start, nothing need have been drawn yet."""
    shared: Shared | None = state.get("shared", "own" if state["step"] else None)
    return shared
