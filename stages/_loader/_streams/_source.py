"""The source of a loader over a stream, and the cursor that remembers each rank's place in it."""

import itertools
import logging
import reprlib
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import trio

from ....pipeline._internal import Cargo, EndOfItems
from ....store import DataStore
from ....store._internal import group_of
from ..._data._batch import Delivery
from ..._data._parcel import Form, Parcel
from ..._data._permutation import Permutation
from ..._data._random import Purpose, derive_key
from ..._fetching._services import sweep
from .._cursor import Cursor
from .._options import Options, require_mpi
from .._schedule import Position
from ._drawing import drawing, has_one_place, has_state, state_of
from ._tally import Tally

_log = logging.getLogger("headrace.loader")

_USED_UP = (
    "The stream has no samples for this loop, since a generator can be read only once. "
    "To loop again, pass an object whose __iter__ or __aiter__ starts anew."
)

#: A rank's place: its source's `state` before the block of samples in use, the batches `taken` from that
#: block, the position at which it `began`, which keys its shuffle, and whether the source has run `dry`.
Bookmark = dict[str, Any]


@dataclass
class _Share(Cargo):
    """This rank's part of a batch, whose size over all ranks is not known yet."""

    parcel: Parcel
    loop: int
    bookmark: Bookmark
    counted: trio.Event = field(default_factory=trio.Event)

    def measure(self) -> tuple[int, int]:
        return self.parcel.measure()

    def describe(self) -> str:
        return self.parcel.describe()


class StreamCursor(Cursor):
    def __init__(
        self, identity: Mapping[str, Any], first: list[Bookmark], stateful: bool, rank: int, most_taken: int
    ) -> None:
        super().__init__(None, identity, 0, speaks=False)
        self._first, self._stateful, self._rank = first, stateful, rank
        self._most_taken = most_taken
        #: Every rank's place after the last batch handed out, and after the latest pass's end.
        self.bookmarks = self.at_end = first
        #: Whether the source may have run ahead of its bookmark.
        self.ahead = False

    def advance(self, loop: object, position: Position, delivery: Delivery | None) -> None:
        ended = delivery is None or delivery.last
        if loop is self._loop:
            self.bookmarks = self.at_end if delivery is None or ended else delivery.bookmarks
            self.ahead = not (ended and self.bookmarks[self._rank]["dry"])
        super().advance(loop, position, delivery)

    def end_at(self, bookmarks: list[Bookmark]) -> None:
        """A stream that was cut short has no end of its own to start over from, so it goes to its first."""
        pairs = zip(bookmarks, self._first, strict=True)
        self.at_end = [place if place["dry"] else first for place, first in pairs]

    def state(self) -> dict[str, Any]:
        return super().state() | ({"sources": deepcopy(self.bookmarks)} if self._stateful else {})

    def load(self, state: Mapping[str, Any]) -> None:
        before = self.state()
        super().load(state)
        if self._stateful:
            self.bookmarks = self._first if self.next_start == (0, 0) else deepcopy(list(state["sources"]))
            self.ahead = True
        elif self.next_start.step and before != state:
            _log.warning("The stream has no state_dict, so it goes on from wherever it now stands.")

    def _checked(self, state: Mapping[str, Any]) -> tuple[Position, set[int]]:
        checked = super()._checked(state)
        if not self._stateful:
            return checked
        if len(sources := state.get("sources", ())) != len(self._first):
            raise ValueError(
                f"the state holds the places of {len(sources)} streams, and there are {len(self._first)} "
                "now, one per rank. Resume on as many ranks as before."
            )
        for place in sources:
            whole = isinstance(place, Mapping) and place.keys() == self._first[0].keys()
            if not (whole and isinstance(place["taken"], int) and 0 <= place["taken"] <= self._most_taken):
                raise ValueError(
                    f"the state's sources hold {reprlib.repr(place)}, which is no place in this stream. Pass "
                    "what Loader.state_dict() returned, unchanged."
                )
        return checked


class StreamSource:
    name = "read"

    def __init__(self, source: Any, options: Options) -> None:
        _check(options)
        self._source, self._options = source, options
        ranks = options.ranks
        self._places = np.arange(ranks.rank, options.batch_size, ranks.size)
        self._block_size = max(1, -(-options.shuffle_buffer // len(self._places))) * len(self._places)
        #: Whether only one run may draw from it, and whether what a run prefetched can be had again.
        self.exclusive, self.rewinds = has_one_place(source), has_state(source)
        self._turn = threading.Lock() if self.exclusive else nullcontext()
        self._loops = itertools.count()
        #: The latest loop that has ended, and its first step with too few samples.
        self._ended: tuple[int, int] | None = None
        identity = options.identity(None, f"a stream with shuffle_buffer={options.shuffle_buffer}")
        meetings = group_of(ranks).meetings
        meetings.agree("making a Loader", {**identity, "having a state_dict": has_state(source)})
        first = meetings.meet("making a Loader", _bookmark(state_of(source)))
        self.cursor = StreamCursor(identity, first, has_state(source), ranks.rank, options.shuffle_buffer)
        sweep(ranks)
        self.exchanges = ranks.size > 1
        self._tally = Tally(ranks, self) if self.exchanges else None

    def parcels(self, start: Position) -> AsyncIterator[Parcel | _Share]:
        own = self.cursor.bookmarks[self._options.ranks.rank]
        rewinding = self.cursor.ahead and has_state(self._source)
        self.cursor.ahead = True
        # A new epoch after a break goes on within the block, so that none of it is lost or repeated.
        place = own | {"dry": own["dry"] and start.step > 0} if rewinding else _bookmark(own["state"])
        shares = self._pass(loop := next(self._loops), start, place, rewinding)
        return shares if self._tally is None else self._leaving(self._tally, loop, shares)

    async def _pass(
        self, loop: int, start: Position, place: Bookmark, rewinding: bool
    ) -> AsyncGenerator[Any, None]:
        """Parcels, or on several ranks the shares that `counted` makes parcels of."""
        async with drawing(self._source, [place["state"]] * rewinding, self._turn) as (begin, state):
            draw = await begin()
            # The state may be from the end of the epoch before, and some sources start over only in __iter__.
            may_be_spent = has_state(self._source) and (place["taken"] or not start.step)
            step, dry = start.step - place["taken"], place["dry"]
            began = Position(*place["began"]) if place["taken"] else start
            stand_in: list[Any] = []
            while True:
                # An iterator that has ended is not asked again: some would start over.
                samples, after = ([], state) if dry else await draw(self._block_size)
                if may_be_spent and not samples:
                    samples, after = await (draw := await begin())(self._block_size)
                if loop and not (samples or step) and isinstance(self._source, Iterator | AsyncIterator):
                    _log.warning(_USED_UP)
                may_be_spent, dry = False, len(samples) < self._block_size
                batches = self._in_batches(samples, began)
                for number, batch in enumerate(batches, 1):
                    stand_in = batch[:1] or stand_in
                    used_up = number == len(batches)
                    bookmark = _bookmark(after, dry=dry) if used_up else _bookmark(state, number, began)
                    if step >= start.step:
                        share = self._share(loop, Position(start.epoch, step), batch, stand_in, bookmark)
                        if self._tally is None and not self._settle(share, {0: (len(batch), bookmark)}):
                            return
                        yield share if self._tally else share.parcel
                    step += 1
                del samples, batches  # or two blocks would be held while the next is drawn
                state, began = after, Position(start.epoch, step)

    def _in_batches(self, samples: list[Any], start: Position) -> list[list[Any]]:
        """A block's batches, shuffled together. An empty block is one empty batch."""
        share, options = len(self._places), self._options
        if options.shuffle_buffer:
            key = derive_key(Purpose.STREAM, options.seed, *start, options.ranks.rank)
            samples = [
                samples[row] for row in Permutation(len(samples), key)(np.arange(len(samples))).tolist()
            ]
        return [samples[first : first + share] for first in range(0, max(1, len(samples)), share)]

    def _share(
        self, loop: int, at: Position, samples: list[Any], stand_in: list[Any], bookmark: Bookmark
    ) -> _Share:
        rows, size = samples or stand_in, self._options.batch_size
        positions = at.step * size + self._places[: len(rows)]
        parcel = Parcel(*at, [0, len(rows)], [0], [not samples], positions, positions.copy(), batch_size=size)
        if rows:
            parcel.columns, parcel.form = {"samples": rows}, Form.WHOLE
        return _Share(parcel, loop, bookmark)

    async def counted(self, share: _Share) -> Parcel:
        """The exchange stage's work."""
        assert self._tally is not None
        parcel = share.parcel
        report = (0 if parcel.stand_ins[0] else len(parcel.indices), share.bookmark)
        reports = await self._tally.share(share.loop, parcel.step, report)
        share.counted.set()
        if not self._settle(share, reports):
            raise EndOfItems
        return parcel

    def _settle(self, share: _Share, reports: Mapping[int, tuple[int, Bookmark]]) -> bool:
        """Give a batch its global size and every rank's bookmark. False if the stream has ended."""
        total, parcel = sum(count for count, _ in reports.values()), share.parcel
        known = self.cursor.bookmarks
        parcel.bookmarks = [
            reports[rank][1] if rank in reports else known[rank] for rank in range(len(known))
        ]
        parcel.global_sizes = [total]
        if total >= (self._options.batch_size if self._options.drop_last else 1):
            return True
        # Later steps may have been asked for already, and they end too.
        if self._ended is None or self._ended[0] != share.loop or parcel.step < self._ended[1]:
            self._ended = (share.loop, parcel.step)
            self.cursor.end_at(parcel.bookmarks)
        return False

    async def _leaving(
        self, tally: Tally, loop: int, shares: AsyncGenerator[_Share, None]
    ) -> AsyncIterator[_Share]:
        """The shares, after which the other ranks are told not to wait for this one.

        A method, so that the source lives, and the tally is offered, until they have been told.
        """
        uncounted: list[trio.Event] = []
        try:
            async with aclosing(shares):
                async for share in shares:
                    uncounted = [event for event in (*uncounted, share.counted) if not event.is_set()]
                    yield share
        except Exception:
            # Reports that come after leaving count as the stream's end, which would hide this error.
            for event in uncounted:
                await event.wait()
            raise
        finally:
            await tally.leave(loop)


def _bookmark(state: Any, taken: int = 0, began: tuple[int, int] = (0, 0), *, dry: bool = False) -> Bookmark:
    return {"state": state, "taken": taken, "began": list(began), "dry": dry}


def _check(options: Options) -> None:
    require_mpi(options.ranks, "agreeing on a stream's end", "pass ranks=world().alone")
    given = {
        "order": options.order is not None,
        "store": isinstance(options.store, DataStore),
        "skip_bad": options.skip_bad,
    }
    for name in (name for name, used in given.items() if used):
        raise ValueError(f"{name} needs a reader with a length, and this is a stream; leave out {name}=")
    if options.batch_size < options.ranks.size:
        raise ValueError(
            f"batch_size={options.batch_size} would leave some of the {options.ranks.size} ranks' streams "
            "unread; use a batch_size of at least the number of ranks"
        )
