"""The tasks that call an async reader, on a virtual clock."""

from contextlib import asynccontextmanager

import trio
import trio.testing

from headrace.pipeline._tuning._knobs import Knob
from headrace.stages._fetching._lanes import Request, TaskLanes


class Calls:
    """A call takes a second, and gives ten times its argument. A negative one fails at once."""

    def __init__(self):
        self.begun = []

    async def __call__(self, number):
        self.begun.append((number, trio.current_time()))
        if number < 0:
            raise KeyError(number)
        await trio.sleep(1)
        return number * 10

    def at(self, time):
        return sorted(number for number, began in self.begun if began == time)


@asynccontextmanager
async def serving(call, knob, *requests):
    """Gives the lanes, once the requests have come in their order."""
    async with trio.open_nursery() as nursery:
        lanes = TaskLanes(call, knob, nursery)
        for request in requests:
            nursery.start_soon(lanes.serve, request)
            await trio.testing.wait_all_tasks_blocked()
        yield lanes
        nursery.cancel_scope.cancel()


async def test_requests_are_served_in_order_with_no_lane_idle(autojump_clock):
    first, second = Request([0, 1, 2]), Request([3, 4, 5])
    async with serving(calls := Calls(), Knob("read", 2), first, second):
        await second.done.wait()
    assert [calls.at(time) for time in range(3)] == [[0, 1], [2, 3], [4, 5]]
    assert first.results + second.results == [0, 10, 20, 30, 40, 50]


async def test_lanes_come_and_go_in_the_middle_of_a_request(autojump_clock):
    async with serving(calls := Calls(), knob := Knob("read", 1), request := Request(list(range(9)))):
        await trio.sleep(0.5)
        knob.value = 3
        await trio.sleep(2)
        knob.value = 1
        await request.done.wait()
    assert [calls.at(time) for time in range(5)] == [[0], [1, 2, 3], [4, 5, 6], [7], [8]]


async def test_a_failure_ends_only_its_own_request(autojump_clock):
    failing, following = Request([0, -1, 2, 3]), Request([4, 5])
    async with serving(calls := Calls(), Knob("read", 2), failing, following):
        assert failing.done.is_set() and failing.failure[0] == -1
        await following.done.wait()
    assert [calls.at(time) for time in range(2)] == [[-1, 0, 4], [5]]
    assert (following.results, following.failure) == ([40, 50], None)


async def test_a_cancelled_request_starts_no_further_call(autojump_clock):
    async with serving(calls := Calls(), Knob("read", 2)) as lanes:
        with trio.move_on_after(0.5):
            await lanes.serve(Request([0, 1, 2, 3]))
        await lanes.serve(Request([4]))
    assert [calls.at(time) for time in range(3)] == [[0, 1], [4], []]


async def test_a_coroutine_that_never_waits_is_served_too():
    async def call(number):
        return -number

    async with serving(call, Knob("read", 4)) as lanes:
        for _ in range(2):
            await lanes.serve(request := Request(list(range(50))))
            assert request.results == list(range(0, -50, -1))
