"""Any sequence of a loader's calls, beside a plain model of the order."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from headrace.stages import Loader
from support.loading import Guarded, GuardedDataset, GuardedStage

SAMPLES, BATCH, STEPS = 11, 3, 4
CASES = [*((Guarded, {"workers": n}) for n in ("auto", 0, 2)), (GuardedDataset, {"processes": 0})]


@functools.cache
def order(epoch):
    """An epoch's batches, from a loader that has done nothing else."""
    with Loader(np.zeros(SAMPLES), BATCH, workers=0) as fresh:
        fresh.set_epoch(epoch)
        return [batch.indices.tolist() for batch in fresh]


@dataclass(eq=False)
class Loop:
    iterator: Any = None
    #: The epoch and step of its next batch, once it has begun.
    at: tuple[int, int] | None = None
    cut_short: bool = False


class Calls(RuleBasedStateMachine):
    @initialize(case=st.sampled_from(CASES), staged=st.booleans())
    def make(self, case, staged):
        kind, options = case
        self.reader, self.stage = kind(SAMPLES), GuardedStage(0)
        self.loader = Loader(self.reader, BATCH, stages=[self.stage] * staged, **options)
        #: What the state says, and the loop that moves it, if one is in the middle of that epoch.
        self.position, self.leader = (0, 0), None
        #: Whether a state has just been loaded, and whether `set_epoch` has named the epoch that it finished.
        self.loaded = self.empty = False
        self.loops, self.states = [], [self.loader.state_dict()]

    @property
    def next_start(self):
        return self.position if self.leader is None else (self.position[0] + 1, 0)

    def check(self, batch, epoch, step):
        assert (batch.epoch, batch.step) == (epoch, step)
        assert batch.indices.tolist() == batch["samples"].tolist() == order(epoch)[step]

    def hand_out(self, loop, batch):
        if loop.at is None:
            loop.at, self.leader = self.next_start, loop
        epoch, step = loop.at
        self.check(batch, epoch, step)
        loop.at = (epoch, step + 1)
        if loop is self.leader:
            self.position, self.leader = ((epoch + 1, 0), None) if step + 1 == STEPS else (loop.at, loop)
        self.states.append(self.loader.state_dict())

    def begins_empty(self):
        empty, self.loaded, self.empty = self.empty, False, False
        return empty

    def cut_loops_short(self):
        for loop in self.loops:
            loop.cut_short = loop.at is not None

    @precondition(lambda self: len(self.loops) < 3)
    @rule()
    def iter(self):
        self.loops.append(Loop(iter(self.loader)))

    @precondition(lambda self: self.loops)
    @rule(which=st.integers(0, 2), count=st.integers(1, STEPS + 1))
    def next(self, which, count):
        loop = self.loops[which % len(self.loops)]
        for _ in range(count):
            over = self.begins_empty() if loop.at is None else loop.at[1] == STEPS
            if over or loop.cut_short:
                with pytest.raises(StopIteration if over else RuntimeError):
                    next(loop.iterator)
                self.loops.remove(loop)
                return
            self.hand_out(loop, next(loop.iterator))

    @precondition(lambda self: self.loops)
    @rule(which=st.integers(0, 2))
    def break_off(self, which):
        self.loops.pop(which % len(self.loops)).iterator = None

    @rule()
    def peek(self):
        self.check(self.loader.peek(), *self.next_start)

    @rule(counts=st.lists(st.integers(1, STEPS + 1), max_size=2), peek=st.booleans())
    def open(self, counts, peek):
        async def block():
            async with self.loader.open() as batches:
                for count in counts:
                    loop, left, empty = Loop(), count, self.begins_empty()
                    async for batch in batches:
                        self.hand_out(loop, batch)
                        if peek:
                            self.peek()
                        if not (left := left - 1):
                            break
                    assert loop.at is None if empty else not left or loop.at[1] == STEPS

        trio.run(block)

    @rule()
    def close(self):
        self.loader.close()
        self.cut_loops_short()
        assert not (self.reader.is_open or self.stage.is_open)

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        self.loader.set_epoch(epoch)
        self.empty = self.loaded and self.position == (epoch + 1, 0)
        if not self.empty and (self.leader is not None or epoch != self.position[0]):
            self.position, self.leader, self.loaded = (epoch, 0), None, False

    @rule(epoch=st.integers(0, 3), step=st.integers(0, STEPS - 1))
    def seek(self, epoch, step):
        self.loader.seek(epoch, step)
        self.position, self.leader, self.loaded, self.empty = (epoch, step), None, False, False
        self.cut_loops_short()

    @rule(which=st.integers(0, 99))
    def load_state_dict(self, which):
        state = self.states[which % len(self.states)]
        self.loader.load_state_dict(state)
        self.position, self.leader = (state["epoch"], state["step"]), None
        self.loaded, self.empty = True, False
        self.cut_loops_short()

    @rule()
    def load_another_loaders_state(self):
        with pytest.raises(ValueError, match="another loader"):
            self.loader.load_state_dict(self.states[0] | {"epoch": 9, "seed": 1})

    @invariant()
    def the_state_counts_what_was_handed_out(self):
        state = self.loader.state_dict()
        assert (state["epoch"], state["step"]) == self.position
        assert (self.loader.epoch, self.loader.step) == self.next_start

    @invariant()
    def a_live_loop_has_its_reader_open_and_on_one_thread(self):
        if any(loop.at and not loop.cut_short and loop.at[1] < STEPS for loop in self.loops):
            assert self.reader.is_open
        assert len(self.reader.threads) <= 1

    def teardown(self):
        if hasattr(self, "loader"):
            self.close()


TestCalls = Calls.TestCase
TestCalls.settings = settings(max_examples=60, stateful_step_count=25)
