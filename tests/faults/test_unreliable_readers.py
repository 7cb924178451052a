"""Readers that hang, or fail now and then."""

import itertools
import random
import signal
import threading
import time
from collections import Counter

import numpy as np
import pytest
import trio
from trio.testing import MockClock

from headrace.pipeline import Pipeline, Stage, _stalls
from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.store._internal import group_of
from support.loading import AsyncByBatch, AsyncBySample, ByBatch, BySample, plain
from support.scenarios import check_scenarios

FAULTY = (5, 22)


class Faults:
    """Sample 5 fails and sample 22 hangs, each the first `times` that it is asked for."""

    thread_safe = True

    def __init__(self, size, times=1):
        super().__init__(size)
        self.times, self.counts, self.released = times, Counter(), threading.Event()

    def hangs(self, indices):
        for index in set(FAULTY).intersection(np.ravel(indices).tolist()):
            self.counts[index] += 1
            if self.counts[index] <= self.times:
                if index == 5:
                    raise ConnectionResetError("not now")
                return True
        return False


class FaultyBySample(Faults, BySample):
    def __getitem__(self, index):
        if self.hangs(index):
            self.released.wait()
        return super().__getitem__(index)


class FaultyByBatch(Faults, ByBatch):
    def read(self, indices):
        if self.hangs(indices):
            self.released.wait()
        return super().read(indices)


class FaultyAsyncBySample(Faults, AsyncBySample):
    async def __getitem__(self, index):
        if self.hangs(index):
            await trio.sleep_forever()
        return await super().__getitem__(index)


class FaultyAsyncByBatch(Faults, AsyncByBatch):
    async def read(self, indices):
        if self.hangs(indices):
            await trio.sleep_forever()
        return await super().read(indices)


READERS = [FaultyBySample, FaultyByBatch, FaultyAsyncBySample, FaultyAsyncByBatch]


def epoch(reader, **options):
    with Loader(reader, 8, shuffle=False, **options) as loader:
        batches = list(map(plain, loader))
        getattr(reader, "released", threading.Event()).set()
    return batches


def on_virtual_clock(main):
    return trio.run(main, clock=MockClock(autojump_threshold=0.05))


def retried_batches_are_unbroken(_folder):
    unbroken = epoch(BySample(32))
    settings = [{}, {"store": DataStore()}, {"store": DataStore("preload")}, {"skip_bad": 2}]
    for kind, options in itertools.product(READERS, settings):
        reader = kind(32)
        assert epoch(reader, timeout=0.25, retries=6, **options) == unbroken
        met = group_of(world()).meetings.meet("counting", reader.counts)
        assert all(max(counts[index] for counts in met) >= 2 for index in FAULTY)


@pytest.mark.parametrize("ranks", [1, 2])
def test_retried_batches_are_those_of_an_unbroken_reader(tmp_path, ranks):
    check_scenarios(ranks, tmp_path, retried_batches_are_unbroken)


def test_pauses_double_and_the_last_failure_names_the_sample(caplog):
    class Hanging(AsyncBySample):
        async def __getitem__(self, index):
            if index == 22:
                times.append(trio.current_time())
                await trio.sleep_forever()
            return await super().__getitem__(index)

    async def main():
        async with Loader(Hanging(32), 32, timeout=10, retries=3).open() as batches:
            await anext(aiter(batches))

    times = []
    with pytest.raises(TimeoutError, match="Hanging did not return sample 22 within timeout=10 s"):
        on_virtual_clock(main)
    assert np.diff(list(dict.fromkeys(times))[:4]) == pytest.approx([10.1, 10.2, 10.4])
    assert "on sample 22; trying again in 0.4 s" in caplog.text


@pytest.mark.parametrize("kind", [FaultyBySample, FaultyAsyncByBatch])
def test_skip_bad_blames_no_sample_for_a_lost_connection_or_a_time_out(kind):
    for spared, error in [(22, ConnectionResetError), (5, TimeoutError)]:
        reader = kind(32, times=10**9)
        reader.counts[spared] = 10**9
        with pytest.raises(error):
            epoch(reader, timeout=0.25, retries=1, skip_bad=2)
        reader.released.set()


def test_a_reader_that_is_not_thread_safe_is_never_called_beside_a_late_call():
    class Unsafe(FaultyByBatch):
        thread_safe = False

        def read(self, indices):
            threads.add(threading.get_ident())
            return super().read(indices)

    threads, reader = set(), Unsafe(32)
    with pytest.raises(TimeoutError, match="still in an earlier call"):
        epoch(reader, timeout=0.2, retries=1, skip_bad=32)
    reader.released.set()
    assert len(threads) == 1 and reader.counts[22] == 1


class Drawing:
    """Draws before it fails or hangs, once per sample. Sample 40 ignores the timer's signal."""

    def __init__(self, faulty, size=32):
        self.faulty, self.size = set(faulty), size

    def __len__(self):
        return self.size

    def __getitem__(self, index):

        drawn = random.random()
        if index in self.faulty:
            self.faulty.remove(index)
            if index == 40:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            time.sleep(1 / (index - 5) * 10**6)
        return np.float64([drawn])


def test_a_worker_process_retries_with_the_same_random_numbers(long, caplog, monkeypatch):
    monkeypatch.setattr(_stalls, "STALL_SECONDS", 0.2)
    with Loader(Drawing(FAULTY), 8, processes=1, timeout=1, retries=1, shuffle=False) as loader:
        retried = list(map(plain, loader))
        loader.set_epoch(0)
        assert list(map(plain, loader)) == retried
    assert "worker process 1 (pid" in caplog.text and "in reading sample 22" in caplog.text
    if long:
        with pytest.raises(RuntimeError, match=r"killed after its timeout .* reading sample 40"):
            epoch(Drawing([40], 48), processes=1, timeout=0.2)


@pytest.mark.parametrize(
    ("reader", "options", "message"),
    [
        (iter([]), {"retries": 1}, "a stream cannot be asked for a sample again"),
        (BySample(1), {"timeout": 0}, "timeout must be a positive number"),
        (BySample(1), {"timeout": "9"}, "timeout must be a positive number"),
        (BySample(1), {"retries": -1}, "retries must be at least 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(reader, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(reader, 1, **options)


def stalls(caplog, opened, seconds, *, taking=True):
    async def main():
        with trio.move_on_after(seconds):
            async with opened.open() as results:
                async for _ in results:
                    if not taking:
                        await trio.sleep_forever()

    on_virtual_clock(main)
    return [message for message in caplog.messages if "stalled" in message]


async def sticking(item):
    await trio.sleep(10**6 if item == "c" else 50)
    return item


def test_a_stall_is_logged_once_and_then_ever_less_often(caplog):
    assert stalls(caplog, Pipeline(list("abcd"), sticking, Stage(sticking, name="next")), 700) == [
        f"The stage 'sticking' has stalled for {age} s on item 2 ('c')." for age in (60, 120, 240, 480)
    ]


def test_a_suspended_process_is_no_stall(caplog):
    async def suspended(item):
        trio.lowlevel.current_clock().jump(600)
        await trio.sleep(0.5)

    assert stalls(caplog, Pipeline(["a"], suspended), 1000) == []


def test_a_consumer_that_is_idle_is_no_stall(caplog):
    assert stalls(caplog, Pipeline(["a"] * 99, sticking), 1000, taking=False) == []


def test_a_source_and_a_start_can_stall(caplog):
    async def source():
        yield await trio.sleep_forever()

    class Opening:
        async def __aenter__(self):
            await trio.sleep(100)

        async def __aexit__(self, *error):
            pass

        async def __call__(self, item):
            return item

    assert sorted(stalls(caplog, Pipeline(source(), Opening()), 110)) == [
        "The stage 'Opening' has stalled for 60 s starting.",
        "The stage 'source' has stalled for 60 s on item 0.",
    ]


def test_a_stalled_read_names_the_very_sample(caplog):
    reader = FaultyAsyncBySample(32, times=10**9)
    reader.counts[5] = 10**9
    [message] = stalls(caplog, Loader(reader, 8, shuffle=False, stages=[]), 100)
    assert message.startswith("The stage 'read' has stalled for 60 s on epoch 0, step")
    assert "FaultyAsyncBySample is reading sample 22" in message
