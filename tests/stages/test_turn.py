"""Calls to the user's code do not overlap, unless it says that it is thread-safe."""

import io
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import trio

from headrace.pipeline import _turn
from headrace.pipeline._interruption import while_waiting
from headrace.stages import Loader
from headrace.stages.transforms import PerSample
from headrace.store import DataStore
from support.loading import ByBatch, BySample

ROWS = np.arange(64.0)


def count(loader):
    with loader:
        return sum(batch.global_size for batch in loader)


class Library:
    """It notices a second caller, and lets other threads run during each call."""

    def __init__(self):
        self._calling = threading.Lock()

    def __call__(self, value, *_):
        assert self._calling.acquire(blocking=False), "called twice at once"
        time.sleep(1e-4)
        self._calling.release()
        return value


class Held:
    """A transform whose calls last until it is released."""

    def __init__(self):
        self.begun, self.released, self.calls = threading.Event(), threading.Event(), 0

    def __call__(self, batch, *_):
        self.calls += 1
        self.begun.set()
        assert self.released.wait(60)
        return batch


@contextmanager
def turn_taken():
    """Another loader is in a call, until the `Held` that this gives is released."""
    with ThreadPoolExecutor() as pool:
        other = pool.submit(count, Loader(ROWS, 64, transforms=[held := Held()]))
        try:
            assert held.begun.wait(60)
            yield held
        finally:
            held.released.set()
        assert other.result() == 64


def test_no_calls_overlap_among_loaders_that_share_a_library():
    library = Library()

    class Batches(ByBatch):
        def __enter__(self):
            library(None)

        def __exit__(self, *error):
            library(None)

        def read(self, indices):
            return library(super().read(indices))

    class Samples(BySample):
        def __getitem__(self, index):
            return library(super().__getitem__(index))

    loaders = [
        Loader(Batches(64), 2, workers=4, transforms=[lambda batch: library(batch)]),
        Loader(Batches(64), 2, timeout=60, collate_fn=lambda samples: library(samples)),
        Loader(Samples(64), 2, store=DataStore()),
        Loader(Samples(64), 2, processes=0),
        Loader(ROWS, 2, workers=4, transforms=[PerSample(library)]),
        Loader(Batches(64), 2, workers=0),
    ]
    with ThreadPoolExecutor(len(loaders)) as pool:
        assert list(pool.map(count, loaders)) == [64] * len(loaders)


@pytest.mark.parametrize("place", ["function", "PerSample", "collate_fn"])
def test_what_is_thread_safe_is_called_side_by_side_and_needs_no_turn(place):
    barrier, meetings = threading.Barrier(2, timeout=60), iter([False, True, True, False])

    def meet(value, *_):
        if next(meetings):
            barrier.wait()
        return value

    class Safe(ByBatch):
        thread_safe = True

    meet.thread_safe = True
    options = {"transforms": [PerSample(meet) if place == "PerSample" else meet]}
    options = {"collate_fn": meet} if place == "collate_fn" else options
    with turn_taken():
        assert count(Loader(Safe(4), 1, workers=2, stages=[lambda batch: batch], **options)) == 4


def test_waiting_for_the_turn_does_not_count_against_the_timeout():
    with turn_taken() as held:
        threading.Timer(1.2, held.released.set).start()
        assert count(Loader(ByBatch(8), 8, timeout=0.4)) == 8
        assert held.released.is_set()


class Stuck(ByBatch):
    """Its first batch comes, and its second does not."""

    def __init__(self):
        super().__init__(64)
        self.held = Held()

    def read(self, indices):
        return super().read(self.held(indices) if 8 in indices else indices)


def test_a_call_that_has_timed_out_holds_up_only_its_own_reader():
    reader = Stuck()
    for message in ("did not return", "still in an earlier call"):
        with pytest.raises(TimeoutError, match=message):
            count(Loader(reader, 8, shuffle=False, timeout=0.3))
        assert count(Loader(ByBatch(8), 8)) == 8
    assert reader.held.calls == 1
    reader.held.released.set()


@pytest.mark.parametrize("place", ["reader", "shared reader", "store", "transform"])
def test_a_call_that_its_run_has_left_behind_loses_the_turn(place, monkeypatch, caplog):
    monkeypatch.setattr(_turn, "_GRACE", 0.2)
    reader = Stuck()
    held, options = reader.held, {"store": DataStore()} if place == "store" else {}
    if place == "transform":
        options = {"transforms": [PerSample(lambda sample, _: held(sample) if sample["samples"] else sample)]}
    with Loader(reader, 8, order=np.arange(8)) as sharing:
        if place == "shared reader":
            list(sharing)
        with Loader(ROWS // 8 if place == "transform" else reader, 8, shuffle=False, **options) as loader:

            async def leave():
                async with loader.open() as batches, trio.open_nursery() as nursery:
                    nursery.start_soon(drain, batches)
                    await trio.to_thread.run_sync(held.begun.wait)
                    nursery.cancel_scope.cancel()

            async def drain(batches):
                async for _ in batches:
                    pass

            trio.run(leave)
        try:
            assert count(Loader(ByBatch(8), 8)) == 8
        finally:
            held.released.set()
    assert "has been given up, but is still running" in caplog.text
    assert held.calls == 1


@pytest.mark.parametrize("inner", ["for", "workers=0", "open", "preload"])
def test_a_call_may_loop_over_another_loader_and_still_overlaps_nothing(inner):
    library, own = Library(), threading.Lock()
    options = {"workers=0": {"workers": 0}, "preload": {"store": DataStore("preload")}}.get(inner, {})

    async def in_trio(loader):
        async with loader.open() as batches:
            return sum([library(batch.global_size) async for batch in batches])

    def nesting(batch):
        assert own.acquire(blocking=False), "called twice at once"
        with Loader(ByBatch(16), 2, transforms=[library], **options) as loader:
            total = (
                trio.run(in_trio, loader) if inner == "open" else sum(library(x.global_size) for x in loader)
            )
        own.release()
        return {**batch, "total": np.full(len(batch["samples"]), total)}

    with Loader(ROWS, 16, transforms=[nesting], workers=2) as loader:
        assert [batch["total"][0] for batch in loader] == [16] * 4


def test_the_turn_is_given_in_the_order_of_asking():
    def ask(number):
        with _turn.Turn():
            order.append(number)

    order = []
    with ThreadPoolExecutor(5) as pool:
        with _turn.Turn(), _turn.Turn():
            for number in range(5):
                pool.submit(ask, number)
                while len(_turn._line.waiting) <= number:
                    os.sched_yield()
        ask(5)
    assert order == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("reader", "options"), [(BySample, {"processes": 0}), (ByBatch, {"workers": 0})])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_a_signal_ends_the_main_threads_wait_for_the_turn(reader, options, kind):
    def look(waited):
        if any(turn.thread == threading.get_ident() for turn in _turn._line.waiting):
            if kind is SystemExit:  # as a trainer does
                raise SystemExit
            signal.raise_signal(signal.SIGINT)

    with turn_taken(), while_waiting(look), pytest.raises(kind):
        count(Loader(reader(8), 8, **options))
    assert count(Loader(reader(8), 8, **options)) == 8


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_call():
    with turn_taken():
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            try:
                os._exit(count(Loader(ByBatch(8), 8)))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 8


def test_a_dataset_with_nothing_to_open_is_not_closed():
    class Closing(BySample):
        file = io.BytesIO()

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.file.close()

    assert count(Loader(Closing(8), 4, store=DataStore())) == 8
    assert not Closing.file.closed
