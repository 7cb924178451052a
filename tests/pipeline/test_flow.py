"""Order, concurrency and back-pressure."""

import itertools
import threading

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import headrace.pipeline
from headrace.pipeline import Pipeline, Stage


async def collect(pipeline):
    async with pipeline.open() as results:
        return [item async for item in results]


async def same(item):
    return item


def test_the_public_names():
    names = ["Interval", "Pipeline", "Stage", "StageStatistics", "Statistics", "trace"]
    assert headrace.pipeline.__all__ == names


def test_each_loop_goes_through_the_source_anew():
    pipeline = Pipeline(range(5), Stage(lambda x: x * 2, workers=3), same, str)
    assert list(pipeline) == list(pipeline) == ["0", "2", "4", "6", "8"]


@pytest.mark.parametrize("items", [[], [None, 0, False]])
def test_any_items_pass_with_no_stages(items):
    assert list(Pipeline(iter(items))) == items


def test_an_async_source_feeds_a_plain_loop():
    async def letters():
        for letter in "abc":
            await trio.lowlevel.checkpoint()
            yield letter

    assert list(Pipeline(letters(), str.upper)) == ["A", "B", "C"]


def test_a_lambda_around_a_coroutine_is_awaited():
    assert list(Pipeline([1, 2], lambda x: same(x + 1))) == [2, 3]


@given(delays=st.lists(st.integers(0, 9), max_size=25), workers=st.integers(1, 6), capacity=st.integers(0, 3))
def test_results_keep_their_order(delays, workers, capacity):
    async def wait(item):
        await trio.sleep(delays[item])
        return item

    stage = Stage(wait, workers=workers, capacity=capacity)
    clock = trio.testing.MockClock(autojump_threshold=0)
    assert trio.run(collect, Pipeline(range(len(delays)), stage, stage), clock=clock) == [*range(len(delays))]


async def test_workers_and_stages_overlap(autojump_clock):
    async def second(item):
        await trio.sleep(1)
        return item

    await collect(Pipeline(range(12), Stage(second, workers=4), Stage(second, workers=4)))
    assert trio.current_time() == 4


async def test_plain_functions_run_side_by_side_off_the_loop():
    barrier = threading.Barrier(3, timeout=30)

    def meet(item):
        barrier.wait()
        return threading.get_ident()

    async def here(ident):
        return ident, threading.get_ident()

    results = await collect(Pipeline(range(6), Stage(meet, workers=3), here))
    assert len({worker for worker, _ in results} - {threading.get_ident()}) == 3
    assert {loop for _, loop in results} == {threading.get_ident()}


async def test_an_idle_consumer_stops_the_source():
    drawn = []

    async def endless():
        for number in itertools.count():
            drawn.append(number)
            yield number

    async with Pipeline(endless(), Stage(same, workers=2, capacity=3)).open() as results:
        await trio.testing.wait_all_tasks_blocked()
        assert len(drawn) == 2 + 5
        await anext(results)
        await trio.testing.wait_all_tasks_blocked()
        assert len(drawn) == 2 + 5 + 1


@pytest.mark.parametrize(("size", "held"), [(100, 10), (5000, 1)])
async def test_bytes_in_flight_are_bounded(size, held):
    made = []

    async def inflate(item):
        made.append(item)
        return {"data": bytes(size)}

    async with Pipeline(range(1000), Stage(inflate, capacity=500), memory=2000).open() as results:
        await trio.testing.wait_all_tasks_blocked()
        assert len(made) == held
        assert len([item async for item in results]) == 1000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stage(3), "must be a function"),
        (lambda: Stage(str, workers=0), "workers must be at least 1"),
        (lambda: Stage(str, capacity=1.5), "capacity must be a whole number"),
        (lambda: Stage(str, timeout=0), "positive number of seconds"),
        (lambda: Pipeline(3), "must be an iterable"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
