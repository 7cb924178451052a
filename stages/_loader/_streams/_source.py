"""The source of a loader over a stream, which cuts it into parcels."""

import itertools
import logging
import math
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, field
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
from ._blocks import Blocks
from ._drawing import drawing, kept
from ._habits import Habits
from ._hugging_face import chance_seed, hides_samples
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
from ._places import Backlog, Bookmark, StreamCursor, bookmark
from ._prints import Prints, prints_of
from ._sharing import chosen, refuse_duplicates, refuse_parting, steady_fields
from ._surroundings import Surroundings
from ._tally import Tally

_log = logging.getLogger("headrace.loader")

_USED_UP = (
    "The stream has no samples for this loop, since a generator can be read only once. "
    "To loop again, pass an object whose __iter__ or __aiter__ starts anew."
)
_REPLAYING = (
    "Reading %d batches of the stream again, since its state leaves out Hugging Face's shuffle buffer. With "
    "shuffle(buffer_size=1) and the loader's shuffle_buffer, it would go on at once."
)


@dataclass
class _Share(Cargo):
    """This rank's part of a batch, whose size over all ranks is not known yet."""

    parcel: Parcel
    loop: int
    bookmark: Bookmark
    #: Of the samples that a pass began with, and of the whole batch's last one, if the ranks compare those.
    firsts: Prints | None = None
    last: Prints | None = None
    counted: trio.Event = field(default_factory=trio.Event)
    #: Those of earlier shares, as far as they were not set yet.
    earlier: list[trio.Event] = field(default_factory=list)

    def measure(self) -> tuple[int, int]:
        return self.parcel.measure()

    def describe(self) -> str:
        return self.parcel.describe()


class StreamSource:
    name = "read"

    def __init__(self, source: Any, options: Options) -> None:
        _check(options)
        self._options = options
        ranks = options.ranks
        self._places = np.arange(ranks.rank, options.batch_size, ranks.size)
        #: Whether only one run may draw from it, and whether what a run prefetched can be had again.
        self.exclusive, self.rewinds = has_one_place(source), has_state(source)
        self._turn = threading.Lock()
        self._loops = itertools.count()
        #: The latest loop that has ended, and its first step with too few samples.
        self._ended: tuple[int, int] | None = None
        #: Whether the latest state that it was given is from within an epoch.
        self._sent_midway = False
        identity = options.identity(None, f"a stream with shuffle_buffer={options.shuffle_buffer}")
        meetings = group_of(ranks).meetings
        facts = {"having a state_dict": self.rewinds, "same_stream": options.same_stream}
        meetings.agree("making a Loader", identity | facts)
        self._source, shared = chosen(source, options)
        #: Whether it is drawn on the loop's own thread, as it must be to get an answer as a worker.
        self._here = expects_loops_thread(source) or (shared == "workers" and is_torchs(source))
        if shared is None and is_torchs(source) and not self._here:
            self._here = (habits := Habits(source)).asks_worker and not habits.names_rank
        #: Whether only its state at an epoch's start is whole, so that a resume must read from there.
        self._replays = self.rewinds and hides_samples(source)
        own = bookmark(state_of(self._source)), self._here
        first, here = zip(*meetings.meet("making a Loader", own), strict=True)
        most_taken = math.inf if self._replays else options.shuffle_buffer
        self.cursor = StreamCursor(identity, list(first), self.rewinds, ranks.rank, most_taken)
        self.cursor.shared = shared or (None if all(here) else "own")
        self.cursor.chance = chance_seed(source) if self.rewinds and ranks.size == 1 else None
        #: Whether the ranks have yet to see that their streams differ.
        self._may_be_same = ranks.size > 1 and options.same_stream != "accept"
        #: Where ranks keep their shares of one stream, the fields which show that they are in step.
        self._steady: list[str] = []
        in_workers = options.processes not in ("auto", 0) and not options.batching.only_cuts
        #: Whether nothing is drawn before the loop asks for it. Worker processes need batches to share.
        self.on_demand = options.workers.inline or not (
            in_workers or (may_run_ahead(source) and not self._here)
        )
        sweep(ranks)
        self.exchanges = ranks.size > 1
        self._tally = Tally(ranks, self) if self.exchanges else None

    def parcels(self, start: Position) -> AsyncIterator[Parcel | _Share]:
        backlog, in_doubt = self._backlog_at(start)
        place, rewinding = (backlog.place, False) if backlog else self._place_at(start)
        shares = self._pass(loop := next(self._loops), start, place, rewinding, backlog, in_doubt)
        return shares if self._tally is None else self._leaving(self._tally, loop, shares)

    def _backlog_at(self, start: Position) -> tuple[Backlog | None, bool]:
        """What earlier loops have left is kept unless the stream starts over, which may be in doubt."""
        source, backlog, one_shot = self._source, self.cursor.backlog, is_one_shot(self._source)
        if self.rewinds:
            return None, False
        # A draw that has outlasted its loop will leave a sample too.
        left_over = backlog is not None and backlog.left_over(drawing=self._turn.locked())
        same_pass = backlog is not None and (one_shot or bool(start.step and backlog.begun))
        if backlog is None or not (same_pass or (left_over and backlog.goes_on is not False)):
            known = True if one_shot else False if has_epochs(source) else None
            if backlog:
                known = backlog.goes_on
                backlog.abandon()
            left_over, backlog = False, Backlog(known)
            self.cursor.backlog = backlog
            self._turn = self._turn if self.exclusive else threading.Lock()
        backlog.epoch = start.epoch
        return backlog, left_over and backlog.goes_on is None and not same_pass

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
        self,
        loop: int,
        start: Position,
        place: Bookmark,
        rewinding: bool,
        backlog: Backlog | None,
        in_doubt: bool,
    ) -> AsyncGenerator[Any, None]:
        """Parcels, or on several ranks the shares that `counted` makes parcels of."""
        source, options, cursor, around = self._source, self._options, self.cursor, None
        if self._here:
            around = Surroundings(source, options.seed, options.ranks, cursor.shared)
        async with drawing(source, self._turn, around) as drawer:
            blocks = Blocks(source, options, cursor, self.on_demand, drawer, backlog, start, place, rewinding)
            with backlog.used() if backlog else nullcontext():
                if in_doubt:
                    await blocks.settle_leftovers()
                if around and self._tally and cursor.shared is None:
                    state, (samples, after) = await blocks.first_as_found(around, self._tally, loop)
                else:
                    state, (samples, after) = await blocks.first()
                self._warn_of_beginning(blocks, used_up=bool(loop) and not samples)
                step, dry = start.step - blocks.place["taken"], blocks.begins_dry
                firsts, stand_in = self._to_compare(samples, start), list[Any]()
                # The position of `state`, and the batches that have been taken after it.
                since, taken = blocks.began, 0
                while True:
                    dry, began = dry or len(samples) < blocks.size, Position(since.epoch, since.step + taken)
                    batches = self._in_batches(samples, began, blocks.per_batch)
                    for number, batch in enumerate(batches, 1):
                        stand_in, taken = batch[:1] or stand_in, taken + 1
                        if number < len(batches) or (self._replays and not dry):
                            mark = bookmark(state, taken, since)
                        else:
                            mark, state = bookmark(after, dry=dry), after
                            since, taken = Position(start.epoch, step + 1), 0
                        if step >= start.step:
                            share = self._share(loop, Position(start.epoch, step), batch, stand_in, mark)
                            share.firsts, firsts = firsts, None
                            if self._tally is None and not self._settle(share, {0: (len(batch), mark)}):
                                return
                            yield share if self._tally else share.parcel
                        step += 1
                    del batches
                    samples, at = [], Position(since.epoch, since.step + taken)  # or two blocks would be held
                    if not dry:  # an iterator that has ended is not asked again: some would start over
                        samples, after = await blocks.following(state, at, ahead=step > start.step)

    def _warn_of_beginning(self, blocks: Blocks, *, used_up: bool) -> None:
        taken = blocks.place["taken"]
        if used_up and blocks.start.step == taken and isinstance(self._source, Iterator | AsyncIterator):
            _log.warning(_USED_UP)
        if taken * blocks.per_batch > blocks.size and not self._options.ranks.rank:
            _log.warning(_REPLAYING, taken)

    def _to_compare(self, samples: list[Any], start: Position) -> Prints | None:
        if self.cursor.shared == "samples":
            return prints_of(samples) if self._tally else None
        return prints_of(samples) if self._may_be_same and not (self.rewinds and start.step) else None

    def _in_batches(self, samples: list[Any], start: Position, size: int) -> list[list[Any]]:
        """A block's batches, shuffled together. An empty block is one empty batch."""
        if (options := self._options).shuffle_buffer:
            rank = 0 if self.cursor.shared == "samples" else options.ranks.rank
            order = Permutation(len(samples), derive_key(Purpose.STREAM, options.seed, *start, rank))
            samples = [samples[row] for row in order(np.arange(len(samples))).tolist()]
        return [samples[first : first + size] for first in range(0, max(1, len(samples)), size)]

    def _share(
        self, loop: int, at: Position, samples: list[Any], stand_in: list[Any], mark: Bookmark
    ) -> _Share:
        last, ranks = None, self._options.ranks
        if self._tally and self.cursor.shared == "samples":
            last, samples = prints_of(samples[-1:]), samples[ranks.rank :: ranks.size]
        rows, size = samples or stand_in, self._options.batch_size
        if self.cursor.backlog and self._options.batching.runs_users_code:
            rows = kept(rows)  # it may change them, and a later loop may need them again
        positions = at.step * size + self._places[: len(rows)]
        parcel = Parcel(*at, [0, len(rows)], [0], [not samples], positions, positions.copy(), batch_size=size)
        if rows:
            parcel.columns, parcel.form = {"samples": rows}, Form.WHOLE
        return _Share(parcel, loop, mark, last=last)

    async def counted(self, share: _Share) -> Parcel:
        """The exchange stage's work."""
        assert self._tally is not None
        parcel = share.parcel
        report = (0 if parcel.stand_ins[0] else len(parcel.indices), share.bookmark)
        reports = await self._tally.share(share.loop, parcel.step, (report, share.firsts, share.last))
        share.counted.set()
        # A refusal makes this rank leave, and the reports that it then still owed would count as its end.
        for event in share.earlier:
            await event.wait()
        if (share.firsts is not None or share.last is not None) and (told := self._tally.of_all(reports)):
            self._compare([x[1] for x in told], [x[2] for x in told], parcel.step)
        if not self._settle(share, {rank: x[0] for rank, x in reports.items()}):
            raise EndOfItems
        return parcel

    def _compare(self, firsts: list[Any], lasts: list[Any], step: int) -> None:
        """All ranks have the same prints, so all raise."""
        if (shared := self.cursor.shared or "own") == "samples":
            if None not in firsts:
                self._steady = steady_fields(self._source, firsts)
            refuse_parting(self._source, lasts, self._steady, step)
        elif None not in firsts:
            refuse_duplicates(self._source, firsts, self._options, shared)
            self._may_be_same = not any(firsts)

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
                    share.earlier = [event for event in uncounted if not event.is_set()]
                    uncounted = [*share.earlier, share.counted]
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
