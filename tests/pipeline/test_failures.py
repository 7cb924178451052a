"""Exceptions, retries and time-outs."""

import threading

import pytest
import trio

from headrace.pipeline import Pipeline, Stage


class Boom(Exception):
    pass


def fail_on_three(item):
    if item == 3:
        raise Boom("three")
    return item


def test_the_original_exception_follows_the_results_before_it():
    seen = []
    with pytest.raises(Boom) as caught:
        seen.extend(Pipeline(range(100), Stage(fail_on_three, name="picky", workers=4), str))
    assert seen == ["0", "1", "2"]
    assert caught.value.args == ("three",)
    assert caught.value.__notes__ == ["in the stage 'picky', on item 3 (3)"]


def test_a_failing_source_is_named():
    with pytest.raises(Boom, match="in the stage 'source', on item 3"):
        list(Pipeline(map(fail_on_three, range(9)), str))


def test_system_exit_in_a_worker_reaches_the_caller():
    def leave(item):
        raise SystemExit(4)

    with pytest.raises(SystemExit, match="4"):
        list(Pipeline([1], leave))


async def test_many_failures_at_once_give_the_first_and_no_group():
    async def fail(item):
        raise Boom(item)

    with pytest.raises(Boom) as caught:
        async with Pipeline(range(9), Stage(fail, workers=4)).open() as results:
            await anext(results)
    assert caught.value.args == (0,)


async def test_a_failure_cancels_work_that_would_never_end(autojump_clock):
    cancelled = []

    async def hang_or_fail(item):
        fail_on_three(item)
        try:
            await trio.sleep_forever()
        finally:
            cancelled.append(item)

    with pytest.raises(Boom):
        async with Pipeline(range(4), Stage(hang_or_fail, workers=4)).open() as results:
            await anext(results)
    assert sorted(cancelled) == [0, 1, 2]


async def test_the_consumers_own_exception_is_not_wrapped():
    with pytest.raises(Boom) as caught:
        async with Pipeline(range(9), str).open():
            raise Boom
    assert caught.value.__context__ is None


@pytest.mark.parametrize(("retries", "succeeds"), [(2, True), (1, False)])
async def test_retries_back_off(autojump_clock, retries, succeeds):
    times = []

    async def flaky(item):
        times.append(round(trio.current_time(), 3))
        if len(times) < 3:
            raise Boom
        return item

    async with Pipeline(["x"], Stage(flaky, retries=retries)).open() as results:
        if succeeds:
            assert await anext(results) == "x"
        else:
            with pytest.raises(Boom):
                await anext(results)
    assert times == [0, 0.1, 0.3][: retries + 1]


async def test_a_coroutine_times_out(autojump_clock):
    with pytest.raises(TimeoutError, match="'sleep' did not finish within its timeout of 5 s"):
        async with Pipeline([1, 99], Stage(trio.sleep, timeout=5)).open() as results:
            async for _ in results:
                pass
    assert trio.current_time() == 6


def test_a_stuck_call_is_retried_on_another_thread():
    release = threading.Event()
    calls = []

    def stuck_once(item):
        calls.append(item)
        if len(calls) == 1:
            release.wait()
            return "late"
        release.set()
        return "again"

    assert list(Pipeline([0], Stage(stuck_once, timeout=0.2, retries=20))) == ["again"]
