"""Loaders dropped half-read, looped over side by side, or used inside asyncio leave nothing behind."""

import gc
import json
import signal
import threading
from contextlib import asynccontextmanager

import numpy as np
import pytest
import trio

from headrace.pipeline import Pipeline, Stage, _threads
from headrace.stages import Loader
from support.dropping import ACROSS_RANKS, KINDS
from support.ranks import run

pytestmark = pytest.mark.timeout(3000)

#: The job ends with loaders of every kind open: half-read, peeked at, and between two epochs.
JOB = """
from support import dropping
faulthandler.cancel_dump_traceback_later()
report(dropping.everything(*json.loads(sys.argv[1])))
loops = [iter(make()) for make in dropping.KINDS.values()]
for loop in loops:
    next(loop)
loaders = [make() for make in dropping.KINDS.values()]
for name, loader in zip(dropping.KINDS, loaders):
    loader.peek() if "stream" in name else list(loader)

class Own(dropping.Plain):  # through its methods, the store holds this script's globals to the very end
    def __len__(self):
        return 8
stored = dropping.Loader(Own(), 4, store=DataStore("preload"))
list(stored)
at_its_last_batch = iter(dropping.Loader(Own(), 8))
next(at_its_last_batch)
"""


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def job(request, tmp_path_factory, long):
    ranks, folder = request.param, tmp_path_factory.mktemp("leaks")
    rounds, with_processes = (85, 5) if long else (5, 2 - ranks)
    names = list(KINDS) if long or ranks == 1 else ACROSS_RANKS
    done = run(ranks, JOB, folder, json.dumps([names, rounds, with_processes]), timeout=2900 if long else 400)
    assert done.returncode == 0, done.stderr
    found = [json.loads(path.read_text()) for path in folder.glob("report-*.json")]
    assert len(found) == ranks
    return found, done, rounds


def test_dropped_loaders_leave_no_threads_files_readers_or_mpi_objects(job):
    for found in job[0]:
        assert {name: each["left"] for name, each in found["churn"].items() if each["left"]} == {}
        assert found["processes"] == {}


def test_dropped_loaders_leave_no_memory(job, long):
    reports, _, rounds = job
    growths = [each for found in reports for each in found["churn"].values()]
    objects, memory = (max(each[key] for each in growths) for key in ("objects", "memory"))
    if long:
        kinds = len(growths) // len(reports)
        print(f"\n{rounds * kinds} loaders of {kinds} kinds, {len(reports)} rank(s): ", end="")
        print(f"at most {objects} more objects and {memory / 1e6:.1f} MB more memory for a kind")
    # One loader that is kept is more than this.
    assert objects < 1000
    assert memory < 32e6


def test_a_closed_loader_and_its_store_go_without_the_collector(job):
    assert [found["kept"] for found in job[0]] == [[]] * len(job[0])


def test_only_a_few_loaders_are_kept_by_their_own_readers(job):
    assert {found["surplus"] for found in job[0]} == {0}


@pytest.mark.parametrize("use", ["zipped", "asyncio"])
def test_batches_are_the_same_side_by_side_and_inside_asyncio(job, use):
    assert [name for found in job[0] for name, same in found[use].items() if not same] == []


def test_a_job_with_open_loaders_ends_in_silence(job):
    assert job[1].stdout + job[1].stderr == ""


def test_the_collector_does_not_wait_for_a_loop_that_it_ends():
    """It may run on a thread, or under a lock, that the run needs in order to stop."""
    lock, left = threading.Lock(), threading.Event()

    class Work:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            with lock:
                left.set()

        def __call__(self, item):
            return item

    cycle = [iter(Pipeline(range(100), Work()))]
    cycle.append(cycle)
    next(cycle[0])
    with lock:
        del cycle
        gc.collect()
    assert left.wait(5)


def test_threads_that_are_no_longer_needed_end(monkeypatch):
    monkeypatch.setattr(_threads, "_SURPLUS_AFTER", 0)

    async def main():
        async with _threads.Threads("surplus", 4) as threads:
            together = threading.Barrier(4)
            async with trio.open_nursery() as nursery:
                for _ in range(4):
                    nursery.start_soon(threads.run, together.wait)
            all_four = [thread for thread in threading.enumerate() if thread.name == "headrace-surplus"]
            kept = await threads.run(threading.current_thread)
            for thread in set(all_four) - {kept}:
                thread.join(30)
            assert [thread for thread in all_four if thread.is_alive()] == [kept]

    trio.run(main)


@pytest.mark.parametrize("pause", [0, 1000], ids=["waiting for room", "drawing"])
def test_a_stream_with_a_nursery_is_left_in_good_order(pause):
    events = []

    @asynccontextmanager
    async def connection():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            yield
            nursery.cancel_scope.cancel()

    class Stream:
        async def __aenter__(self):
            self.connection = connection()
            await self.connection.__aenter__()

        async def __aexit__(self, *error):
            try:
                return await self.connection.__aexit__(*error)
            finally:
                await trio.lowlevel.checkpoint()
                events.append("said goodbye")

        async def __aiter__(self):
            for number in range(1000):
                yield np.float32(number)
                await trio.sleep(pause)

    async def main():
        async with Loader(Stream(), 1).open() as batches:
            await anext(aiter(batches))
            for _ in range(200):
                await trio.lowlevel.checkpoint()

    trio.run(main)
    assert events == ["said goodbye"]


def test_ctrl_c_that_lands_in_a_stage_is_not_lost():
    """On the main thread's loop, Trio raises it in the task that happens to be running."""

    async def work(item):
        if item == 2:
            signal.raise_signal(signal.SIGINT)
        return item

    async def main():
        with trio.fail_after(30):
            async with Pipeline(range(9), Stage(work)).open():
                await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
