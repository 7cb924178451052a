"""Starting and stopping."""

import asyncio
import itertools
import sqlite3
import subprocess
import sys
import threading

import pytest
import trio

from headrace.pipeline import Pipeline, Stage
from support.loading import worker_threads


class Recorder:
    def __init__(self):
        self.events = []

    def __call__(self, item):
        self.events.append("call")
        return item


class Plain(Recorder):
    def __enter__(self):
        self.events.append("enter")

    def __exit__(self, *error):
        self.events.append("exit")


class Async(Recorder):
    async def __aenter__(self):
        await trio.lowlevel.checkpoint()
        self.events.append("enter")

    async def __aexit__(self, *error):
        await trio.lowlevel.checkpoint()
        self.events.append("exit")


@pytest.mark.parametrize("kind", [Plain, Async])
@pytest.mark.parametrize("ending", ["exhausted", "break", "failure"])
def test_a_context_manager_brackets_its_calls(kind, ending):
    before, work = worker_threads(), kind()
    pipeline = Pipeline(range(-2, 50), Stage(work, workers=2), lambda x: 1 / x if ending == "failure" else x)
    try:
        for _ in pipeline:
            if ending == "break":
                break
    except ZeroDivisionError:
        assert ending == "failure"
    assert [event for event, _ in itertools.groupby(work.events)] == ["enter", "call", "exit"]
    assert worker_threads() <= before


@pytest.mark.parametrize("kind", [Plain, Async])
async def test_cancellation_still_leaves_the_context_manager(kind):
    work = kind()
    with trio.CancelScope() as scope:
        async with Pipeline(itertools.count(), work).open() as results:
            async for _ in results:
                scope.cancel()
    assert scope.cancelled_caught
    assert work.events[-1] == "exit"


def test_one_worker_keeps_its_object_on_one_thread():
    class Database:
        def __enter__(self):
            self.connection = sqlite3.connect(":memory:")

        def __call__(self, number):
            return self.connection.execute("select ? * 2", [number]).fetchone()[0]

        def __exit__(self, *error):
            self.connection.close()

    assert list(Pipeline(range(4), Database())) == [0, 2, 4, 6]


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
@pytest.mark.parametrize("source", [range(3), itertools.count()])
def test_a_failure_to_start_or_stop_is_raised(method, source):
    def fail(*args):
        raise OSError("no")

    results = iter(Pipeline(source, type("Broken", (Plain,), {method: fail})()))
    with pytest.raises(OSError, match="stopping the stage 'Broken'"):
        list(itertools.islice(results, 5))
        results.close()


def test_leaving_early_closes_a_generator_source():
    closed = []

    def numbers():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    for _ in Pipeline(numbers(), str):
        break
    assert closed == [True]


def test_leaving_does_not_wait_for_ever_on_a_stuck_call():
    stuck, release = threading.Event(), threading.Event()

    def stick(item):
        if item:
            stuck.set()
            release.wait()

    for _ in Pipeline(range(2), stick):
        assert stuck.wait(30)
        break
    release.set()


def test_a_plain_loop_works_inside_asyncio():
    async def main():
        return list(Pipeline(range(3), str))

    assert asyncio.run(main()) == ["0", "1", "2"]


def test_a_program_can_end_in_the_middle_of_a_loop():
    program = """
import itertools
from headrace.pipeline import Pipeline
class Work:
    def __enter__(self): pass
    def __call__(self, item): return item
    def __exit__(self, *error): print("left")
results = iter(Pipeline(itertools.count(), Work()))
next(results)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "left\n", "")


def test_a_slow_exit_is_waited_for_at_the_normal_end(monkeypatch):
    monkeypatch.setattr("headrace.pipeline._threads.EXIT_PATIENCE", 0)

    class Flushing(Plain):
        def __exit__(self, *error):
            threading.Event().wait(0.5)
            super().__exit__()

    list(Pipeline(range(3), work := Flushing()))
    assert work.events[-1] == "exit"


def test_an_object_is_neither_left_nor_entered_again_during_a_stuck_call(monkeypatch, caplog):
    monkeypatch.setattr("headrace.pipeline._threads.PATIENCE", 0)
    stuck, release = threading.Event(), threading.Event()

    class Sticking(Plain):
        def __call__(self, item):
            if item:
                stuck.set()
                release.wait()
                self.events.append("returned")

    for _ in Pipeline(range(2), work := Sticking()):
        assert stuck.wait(30)
        break
    assert "a call is still running" in caplog.text

    def source():
        release.set()
        yield 0

    list(Pipeline(source(), work))
    assert work.events == ["enter", "returned", "exit", "enter", "exit"]


@pytest.mark.parametrize("kind", [Plain, Async])
def test_a_context_manager_is_told_of_a_failure(kind):
    told = []

    async def leave(self, *error):
        told.append(error[1])

    methods = {"__exit__": lambda self, *error: told.append(error[1]), "__aexit__": leave}
    name = "__exit__" if kind is Plain else "__aexit__"
    with pytest.raises(ZeroDivisionError) as caught:
        list(Pipeline([1, 0], lambda x: 1 / x, type("Told", (kind,), {name: methods[name]})()))
    assert told == [caught.value]


def test_a_thread_can_go_on_looping_after_the_main_one_has_ended():
    program = """
import threading, time
from headrace.pipeline import Pipeline
def loop():
    total = 0
    for item in Pipeline(range(50), lambda item: time.sleep(0.01) or item):
        started.set()
        total += item
    print(total)
started = threading.Event()
threading.Thread(target=loop).start()
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("1225\n", "")
