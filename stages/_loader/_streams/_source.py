"""The source of a loader over a stream, which cuts it into parcels."""

import itertools
import logging
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import trio

from ....pipeline._internal import Cargo, EndOfItems
from ....store import DataStore
from ....store._internal import group_of
from ..._data._parcel import Form, Parcel
from ..._data._permutation import Permutation
from ..._data._random import Purpose, derive_key
from ..._fetching._services import sweep
from .._options import Options
from .._schedule import Position
from ._drawing import Drawer, drawing, kept
from ._habits import Habits, part_of
from ._kinds import (
    expects_loops_thread,
    has_epochs,
    has_one_place,
    has_state,
    is_one_shot,
    is_torchs,
    may_run_ahead,
    state_of,
)
from ._places import Backlog, Block, Bookmark, StreamCursor, bookmark
from ._surroundings import Surroundings
from ._tally import Tally

_log = logging.getLogger("headrace.loader")

_USED_UP = (
    "The stream has no samples for this loop, since a generator can be read only once. "
    "To loop again, pass an object whose __iter__ or __aiter__ starts anew."
)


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
        self._turn: AbstractContextManager[Any] = threading.Lock() if self.exclusive else nullcontext()
        self._loops = itertools.count()
        #: The latest loop that has ended, and its first step with too few samples.
        self._ended: tuple[int, int] | None = None
        #: Whether the latest state that it was given is from within an epoch.
        self._sent_midway = False
        identity = options.identity(None, f"a stream with shuffle_buffer={options.shuffle_buffer}")
        meetings = group_of(ranks).meetings
        meetings.agree("making a Loader", {**identity, "having a state_dict": has_state(source)})
        #: Whether it is drawn on the loop's own thread.
        self._here, shared = expects_loops_thread(source), False
        if ranks.size > 1 and all(meetings.meet("making a Loader", is_torchs(source))):
            shared = (habits := Habits(source)).leaves_dividing_to_workers(ranks)
            if shared and (part := part_of(source, ranks)) is not None:
                self._source, shared = part, False
            else:
                self._here |= habits.asks_worker  # all threads would get its answer
        first = meetings.meet("making a Loader", bookmark(state_of(self._source)))
        self.cursor = StreamCursor(identity, first, self.rewinds, ranks.rank, options.shuffle_buffer)
        self.cursor.shared = shared
        in_workers = options.processes not in ("auto", 0) and not options.batching.only_cuts
        #: Whether nothing is drawn before the loop asks for it. Worker processes need batches to share.
        self.on_demand = options.workers.inline or not (
            in_workers or (may_run_ahead(source) and not self._here)
        )
        sweep(ranks)
        self.exchanges = ranks.size > 1
        self._tally = Tally(ranks, self) if self.exchanges else None

    def parcels(self, start: Position) -> AsyncIterator[Parcel | _Share]:
        backlog = self._backlog_at(start)
        place, rewinding = (backlog.place, False) if backlog else self._place_at(start)
        place = place | {"dry": place["dry"] and start.step > 0}
        shares = self._pass(loop := next(self._loops), start, place, rewinding, backlog)
        return shares if self._tally is None else self._leaving(self._tally, loop, shares)

    def _backlog_at(self, start: Position) -> Backlog | None:
        """What earlier loops have left is kept, unless the stream may be starting over."""
        backlog, one_shot = self.cursor.backlog, is_one_shot(self._source)
        if self.rewinds or not (one_shot or self.on_demand):
            return None
        if backlog is None or not (one_shot or (start.step and backlog.begun)):
            if backlog:
                backlog.abandon()
            backlog = self.cursor.backlog = Backlog()
            self._turn = self._turn if self.exclusive else threading.Lock()
        backlog.epoch = start.epoch
        return backlog

    def _place_at(self, start: Position) -> tuple[Bookmark, bool]:
        """Where to begin, and whether the source must be sent there."""
        cursor, rank, epochs = self.cursor, self._options.ranks.rank, has_epochs(self._source)
        own = cursor.bookmarks[rank]
        # Hugging Face's keep a loaded state, and may begin every later epoch there.
        rewinding = self.rewinds and (cursor.ahead or (epochs and self._sent_midway))
        cursor.ahead = True
        self._sent_midway = rewinding and not (own["dry"] or own is cursor.first[rank])
        # A new epoch after a break goes on within the block, so that none of it is lost or repeated,
        # unless `set_epoch` may give the stream another order.
        goes_on = rewinding and (start.step or not epochs)
        return own if goes_on else bookmark(own["state"]), rewinding

    async def _pass(
        self, loop: int, start: Position, place: Bookmark, rewinding: bool, backlog: Backlog | None
    ) -> AsyncGenerator[Any, None]:
        """Parcels, or on several ranks the shares that `counted` makes parcels of."""
        options, surroundings = self._options, None
        if self._here:
            shared = self.cursor.shared
            surroundings = Surroundings(self._source, options.seed, start.epoch, options.ranks, shared=shared)
        async with drawing(self._source, self._turn, surroundings) as drawer:
            step, dry = start.step - place["taken"], place["dry"]
            began = Position(*place["began"]) if place["taken"] else start
            state = await drawer.begin([place["state"]] * rewinding, began)
            state = place["state"] if backlog else state
            fresh_starts = self._fresh_starts() if place["taken"] or not start.step else []
            stand_in: list[Any] = []
            while True:
                draw = partial(self._draw, drawer, backlog, state, began, ahead=step > start.step)
                # An iterator that has ended is not asked again: some would start over.
                samples, after = ([], state) if dry else await draw()
                while fresh_starts and not samples:
                    await drawer.begin(fresh_starts.pop(0), began)
                    samples, after = await draw()
                if loop and not (samples or step) and isinstance(self._source, Iterator | AsyncIterator):
                    _log.warning(_USED_UP)
                fresh_starts, dry = [], len(samples) < self._block_size
                batches = self._in_batches(samples, began)
                for number, batch in enumerate(batches, 1):
                    stand_in = batch[:1] or stand_in
                    used_up = number == len(batches)
                    mark = bookmark(after, dry=dry) if used_up else bookmark(state, number, began)
                    if step >= start.step:
                        share = self._share(loop, Position(start.epoch, step), batch, stand_in, mark)
                        if self._tally is None and not self._settle(share, {0: (len(batch), mark)}):
                            return
                        yield share if self._tally else share.parcel
                    step += 1
                del samples, batches  # or two blocks would be held while the next is drawn
                state, began = after, Position(start.epoch, step)

    def _fresh_starts(self) -> list[list[Any]]:
        """The states to try if an epoch seems empty, as it does from the end of the one before.

        Some sources start over only in `__iter__`, and some only when they are given their first state.
        """
        first = self.cursor.first[self._options.ranks.rank]["state"]
        return [[], [first]][: 1 + has_epochs(self._source)] if self.rewinds else []

    async def _draw(
        self, drawer: Drawer, backlog: Backlog | None, state: Any, at: Position, *, ahead: bool
    ) -> tuple[list[Any], Any]:
        """The block of samples that follows `state`, and the state after it."""
        if backlog is None:
            after = await drawer.fill(block := Block(), self._block_size, at)
            return block.samples, after
        block = backlog.block(state)
        try:
            if block.error is not None:
                raise block.error
            if not block.whole:
                await drawer.fill(block, self._block_size, at)
        except Exception:
            # With no batch ahead of it, it is sure to reach the loop.
            if self.on_demand or not ahead:
                block.error = None
            raise
        return block.samples, state + 1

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
        self, loop: int, at: Position, samples: list[Any], stand_in: list[Any], mark: Bookmark
    ) -> _Share:
        rows, size = samples or stand_in, self._options.batch_size
        if self.cursor.backlog and self._options.batching.runs_users_code:
            rows = kept(rows)  # it may change them, and a later loop may need them again
        positions = at.step * size + self._places[: len(rows)]
        parcel = Parcel(*at, [0, len(rows)], [0], [not samples], positions, positions.copy(), batch_size=size)
        if rows:
            parcel.columns, parcel.form = {"samples": rows}, Form.WHOLE
        return _Share(parcel, loop, mark)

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


def _check(options: Options) -> None:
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
