"""`workers="auto"` in a loader. Async readers run on a virtual clock, so no figure depends on the machine."""

import itertools
import threading
import time
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import trio

from headrace.pipeline import Stage
from headrace.stages import Loader
from headrace.stages import transforms as T
from headrace.stages._fetching._pace import Pace
from headrace.stages._internal import core_of
from headrace.store import DataStore
from support.loading import plain


@pytest.fixture
def virtual_time(monkeypatch, autojump_clock):
    """Nothing takes real time: the clock would jump ahead of a thread, and collections come at any moment."""
    monkeypatch.setattr("headrace.pipeline._threads.Threads._start", lambda self, call: call())
    monkeypatch.setattr("headrace.pipeline._tuning._knobs._full_collections", lambda: 0)
    monkeypatch.setattr("headrace.stages._fetching._pace._MOST_BATCHES", 1)  # parcels grow by real time
    return autojump_clock


class Counted:
    """Keeps the most calls that were ever under way at once."""

    def __init__(self, size=10**6, latency=0.1):
        self.size, self.latency = size, latency
        self.now = self.peak = self.calls = 0
        self._lock = threading.Lock()

    def __len__(self):
        return self.size

    @contextmanager
    def call(self):
        with self._lock:
            self.now, self.calls = self.now + 1, self.calls + 1
            self.peak = max(self.peak, self.now)
        try:
            yield
        finally:
            with self._lock:
                self.now -= 1


class Remote(Counted):
    """Storage that serves `connections` calls at once, while the others queue."""

    def __init__(self, connections=None, width=1, **options):
        super().__init__(**options)
        self.turn = trio.Semaphore(connections) if connections else nullcontext()
        self.width = width

    async def wait(self):
        with self.call():
            async with self.turn:
                await trio.sleep(self.latency)


class RemoteSamples(Remote):
    async def __getitem__(self, index):
        await self.wait()
        return np.full(self.width, index, "f4")


class RemoteBatches(Remote):
    async def read(self, indices):
        await self.wait()
        return {"samples": np.repeat(indices[:, None].astype("f4"), self.width, 1)}


class Sleeping(Counted):
    thread_safe = True

    def __getitem__(self, index):
        with self.call():
            time.sleep(self.latency)
        return np.full(1, index, "f4")


async def consume(batches, seconds, step=0.0, warm_up=0.0):
    """The samples per second that a loop over epochs gets in that time, after `warm_up`."""
    samples, start = 0, trio.current_time() + warm_up
    while True:
        async for batch in batches:
            samples += len(batch.indices) * (trio.current_time() >= start)
            await trio.sleep(step)
            if trio.current_time() - start >= seconds:
                return samples / (trio.current_time() - start)


def calls_allowed(loader):
    (knob,) = core_of(loader).source.knobs
    return knob.value


async def test_an_async_reader_gets_the_calls_it_needs_and_a_later_loop_starts_with_them(virtual_time):
    reader = RemoteSamples(connections=512, latency=0.4)
    loader = Loader(reader, 64)
    async with loader.open() as batches:
        await consume(batches, 5)
    assert reader.peak >= 512
    async with loader.open() as batches:
        assert await consume(batches, 3) > 0.75 * 512 / 0.4  # the first batch is read alone


async def test_storage_that_gains_nothing_is_left_with_few_calls(virtual_time):
    reader = RemoteBatches(connections=2)
    loader = Loader(reader, 2)
    async with loader.open() as batches:
        assert await consume(batches, 30) > 0.9 * 2 * 2 / 0.1
    assert reader.peak <= 32
    assert calls_allowed(loader) <= 6


async def test_calls_are_given_back_when_compute_is_the_limit_and_compute_never_waits(virtual_time):
    loader = Loader(RemoteSamples(), 4)
    async with loader.open() as batches:
        assert await consume(batches, 15, step=0.1) > 0.98 * 40
    assert 4 <= calls_allowed(loader) <= 16
    assert loader.statistics().stages["transform"].workers == 1


async def test_settings_by_hand_and_the_users_own_stage_stay_as_they_are(virtual_time):
    reader, own = RemoteSamples(), Remote()

    async def slow(batch):
        await own.wait()
        return batch

    async with Loader(reader, 4, workers={"read": 6}).open() as batches:
        await consume(batches, 5)
    async with Loader(RemoteBatches(), 4, stages=[Stage(slow, workers=3)]).open() as batches:
        await consume(batches, 5)
    assert (reader.peak, own.peak) == (6, 3)


async def test_tuning_keeps_within_the_memory_limit(virtual_time):
    reader = RemoteBatches(width=2**14)
    loader = Loader(reader, 4, memory=4 * 2**20)
    async with loader.open() as batches:
        taken = 0
        async for _ in batches:
            taken += 1
            assert (reader.calls - taken) * 4 * 4 * 2**14 <= 4 * 2**20
            if taken == 150:
                break
    assert reader.peak > 1


async def test_the_prefetch_grows_past_a_slow_call_that_holds_up_the_rest(virtual_time):
    class Uneven(RemoteBatches):
        async def read(self, indices):
            await trio.sleep(1.0 if indices[0] % 32 == 0 else 0)
            return await super().read(indices)

    def loader(workers):
        # With a stage of the user's own, each batch travels alone.
        return Loader(Uneven(), 1, shuffle=False, workers=workers, stages=[as_it_is])

    async def as_it_is(batch):
        return batch

    async with loader({"read": 16}).open() as batches:
        by_hand = await consume(batches, 4, step=0.02, warm_up=2)
    async with loader("auto").open() as batches:
        assert await consume(batches, 4, step=0.02, warm_up=5) > 1.3 * by_hand


async def test_pauses_between_epochs_do_not_count_as_slack(virtual_time):
    loader = Loader(RemoteBatches(connections=16, size=200), 1)
    async with loader.open() as batches:
        for _ in range(3):
            async for _ in batches:
                pass
            await trio.sleep(100)
        # Nothing is waiting to happen, and so nothing runs.
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")
    assert calls_allowed(loader) >= 16


async def test_batches_are_those_of_a_loader_set_by_hand(virtual_time):
    def jitter(sample, rng):
        return {"samples": sample["samples"] + rng.random()}

    async def epoch(reader, workers):
        async with Loader(reader, 50, transforms=[T.PerSample(jitter)], workers=workers).open() as batches:
            return [plain(batch) async for batch in batches]

    reader = RemoteSamples(size=1500)
    assert await epoch(reader, "auto") == await epoch(RemoteSamples(size=1500), 50)
    assert reader.peak > 128


@pytest.mark.parametrize("store", [None, DataStore()], ids=["direct", "behind a store"])
def test_a_reader_that_sleeps_gets_more_threads(store):
    reader = Sleeping(latency=0.05)
    with Loader(reader, 16, store=store) as loader:
        for batch in itertools.islice(loader, 200):
            assert batch["samples"][:, 0].tolist() == batch.indices.tolist()
            if reader.peak > 16:
                break
    assert reader.peak > 16


def test_a_reader_that_is_not_thread_safe_is_never_called_twice_at_once():
    class Serial(Counted):
        def read(self, indices):
            with self.call():
                time.sleep(self.latency)
            return {"samples": indices}

    reader = Serial(size=120, latency=0.012)
    with Loader(reader, 4) as tuned, Loader(reader, 4, workers=16) as by_hand:
        for _ in tuned:
            next(iter(by_hand))  # a loop that is left while its calls are under way
    assert reader.peak == 1


def test_a_short_last_batch_does_not_make_full_ones_travel_in_larger_groups():
    pace = Pace(grouping=True, memory=2**31)
    pace.consumed = 10_000
    for nbytes in (2**22, 100):
        pace.observe("read", 1, 1e-4, nbytes)
        pace.observe("transform", 1, 1e-4, nbytes)
        assert pace.batches_per_parcel() == 2
