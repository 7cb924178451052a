"""One pass over a stream, a block of samples at a time. Its beginning settles what only samples can show."""

import itertools
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from .._options import Options
from .._schedule import Position
from ._drawing import Drawer
from ._kinds import has_epochs, has_state
from ._leftovers import Beginning, goes_on
from ._places import Backlog, Block, Bookmark, StreamCursor
from ._prints import COMPARED, Prints, prints_of
from ._sharing import found
from ._surroundings import Surroundings
from ._tally import Tally
from ._traces import Traces

#: A block's samples, and the stream's state after them.
Drawn = tuple[list[Any], Any]


@dataclass
class Blocks:
    source: Any
    options: Options
    cursor: StreamCursor
    on_demand: bool
    drawer: Drawer
    backlog: Backlog | None
    start: Position
    #: Where the pass begins, and whether the source must be sent there.
    place: Bookmark
    rewinding: bool

    @property
    def per_batch(self) -> int:
        """The samples that this rank draws for a batch."""
        ranks, size = self.options.ranks, self.options.batch_size
        return size if self.cursor.shared == "samples" else len(range(ranks.rank, size, ranks.size))

    @property
    def size(self) -> int:
        return max(1, -(-self.options.shuffle_buffer // self.per_batch)) * self.per_batch

    @property
    def began(self) -> Position:
        """The position that keys the first block."""
        return Position(*self.place["began"]) if self.place["taken"] else self.start

    @property
    def begins_dry(self) -> bool:
        return bool(self.place["dry"] and self.start.step)

    async def settle_leftovers(self) -> None:
        """Find out whether the stream goes on after what the backlog holds, and empty that if not."""
        backlog, drawer = self.backlog, self.drawer
        assert backlog is not None
        assert backlog.beginning is not None
        before = backlog.beginning
        await drawer.begin([], before.at)
        await drawer.fill(block := Block(), len(before.prints) or 1, before.at)
        backlog.goes_on = await drawer.call(lambda: goes_on(self.source, before, prints_of(block.samples)))
        if backlog.goes_on:
            backlog.extend(block.samples, self.size)
        else:
            backlog.forget()
        self.place, backlog.beginning = backlog.place, None

    async def first(self, *, on_trial: bool = False) -> tuple[Any, Drawn]:
        """The state that the pass begins at, and its first block. One drawn `on_trial` is not kept."""
        backlog, drawer, at, beginning = self.backlog, self.drawer, self.began, None
        if backlog and backlog.goes_on is None and not (on_trial or backlog.begun):
            beginning = backlog.beginning = Beginning(at, (await drawer.call(Traces, self.source)).uses_up)
        state = await drawer.begin([self.place["state"]] * self.rewinding, at)
        state = self.place["state"] if backlog else state
        if self.begins_dry:
            return state, ([], state)
        fresh_starts = self._fresh_starts()
        while True:
            drawn = await (self._fresh(COMPARED, at) if on_trial else self.following(state, at, ahead=False))
            if drawn[0] or not fresh_starts:
                break
            await drawer.begin(fresh_starts.pop(0), at)
        if beginning:
            beginning.prints = await drawer.call(prints_of, drawn[0])
        return state, drawn

    async def first_as_found(self, around: Surroundings, tally: Tally, loop: int) -> tuple[Any, Drawn]:
        """`first` for a torch dataset, in the way of sharing it that its samples call for."""
        source, drawer, rounds, tried = self.source, self.drawer, itertools.count(1), False
        traces, habits = await drawer.call(lambda: (Traces(source), around.habits))
        alike = around.alike = habits.asks_worker and not habits.names_rank
        state, (samples, after) = await self.first()
        slight, full = await drawer.call(traces.are_slight), len(samples) == self.size

        async def take_back() -> None:
            await drawer.let_go()
            await drawer.call(traces.take_back)
            if not slight:
                await drawer.call(source.load_state_dict, deepcopy(state))

        async def try_again() -> Prints:
            nonlocal tried
            tried = around.alike = True
            await take_back()
            return prints_of((await self.first(on_trial=True))[1][0])

        async def tell(report: Any) -> list[Any] | None:
            return tally.of_all(await tally.share(loop, -next(rounds), report))

        shared = self.cursor.shared = await found(
            source,
            prints_of(samples),
            asks=around.asked or alike,
            names_rank=habits.names_rank,
            try_again=try_again if slight or has_state(source) else None,
            tell=tell,
        )
        around.shared, around.alike = shared or "own", False
        if tried:
            await take_back()
            if self.backlog:
                self.backlog.forget()
            return await self.first()
        if shared == "samples" and self.backlog:
            self.backlog.block(state).whole = not full
            return state, await self.following(state, self.began, ahead=False)
        if alike:
            await drawer.call(around.seed_apart, self.began)
        return state, (samples, after)

    def _fresh_starts(self) -> list[list[Any]]:
        """The states to try if an epoch seems empty, as it does from the end of the one before.

        Some sources start over only in `__iter__`, and some only when they are given their first state.
        """
        if not has_state(self.source) or (self.start.step and not self.place["taken"]):
            return []
        return [[], [self.cursor.first[self.options.ranks.rank]["state"]]][: 1 + has_epochs(self.source)]

    async def following(self, state: Any, at: Position, *, ahead: bool) -> Drawn:
        if self.backlog is None:
            return await self._fresh(self.size, at)
        block = self.backlog.block(state)
        try:
            if block.error is not None:
                raise block.error
            if not block.whole:
                await self.drawer.fill(block, self.size, at)
        except Exception:
            # With no batch ahead of it, it is sure to reach the loop.
            if self.on_demand or not ahead:
                block.error = None
            raise
        return block.samples, state + 1

    async def _fresh(self, count: int, at: Position) -> Drawn:
        after = await self.drawer.fill(block := Block(), count, at)
        return block.samples, after
