"""The verdict's rules: on constructed measurements, and on a virtual clock."""

import json
import time

import pytest
import trio

from headrace.pipeline import Pipeline, Stage
from headrace.pipeline._internal import Waits, with_waits
from headrace.pipeline._measuring._meters import Meter, Stopwatch
from headrace.pipeline._measuring._readings import BUCKETS
from support.verdicts import measured

AUTO = {"automatic": True, "ceiling": "no gain"}


def test_too_few_workers_are_told_how_many_would_reach_the_next_limit():
    statistics = measured(fetch={"busy": 1, "workers": 2}, compute={"busy": 0.25})
    assert (statistics.bottleneck, statistics.gain) == ("fetch", 4)
    assert "mostly waits, with only 2 at a time; give its Stage workers=10 for up to 4.0" in statistics.advice


def test_the_gain_ends_at_the_next_stage():
    statistics = measured(fetch={"busy": 1}, parse={"busy": 0.5}, compute={"busy": 0.1})
    assert (statistics.bottleneck, statistics.gain) == ("fetch", 2)


def test_the_gain_ends_at_the_ranks_cores():
    statistics = measured(rank_cores=4, parse={"busy": 1, "cores": 1}, compute={"busy": 0.1, "cores": 0.1})
    assert statistics.gain == pytest.approx(4 / 1.1)
    assert "workers=4" in statistics.advice


def test_a_full_cpu_is_not_told_to_add_workers():
    statistics = measured(rank_cores=4, parse={"busy": 1, "workers": 4, "cores": 3.8}, compute={"busy": 0.2})
    assert "The CPU is full: 3.8 of this rank's 4 cores" in statistics.advice
    assert "workers=" not in statistics.advice


@pytest.mark.parametrize(("idle", "others"), [(0, True), (3, False)])
def test_other_processes_are_blamed_only_if_no_core_is_idle(idle, others):
    parse = {"busy": 1, "workers": 3, "cores": 1}
    statistics = measured(rank_cores=4, stretch=3, idle=idle, parse=parse, compute={"busy": 0.1})
    assert ("other processes make computing take 3.0 times" in statistics.advice) == others


def test_a_stage_that_waits_is_not_slowed_by_other_processes():
    statistics = measured(stretch=5, fetch={"busy": 1, "cores": 0.02}, compute={"busy": 0.5})
    assert "CPU" not in statistics.advice


def test_the_holder_of_the_gil_is_named_although_compute_looks_fully_busy():
    victim = {"busy": 1, "cores": 0.12, "sleeps": 350}
    statistics = measured(parse={"busy": 0.9, "cores": 0.88, "gil": 0.88}, compute=victim)
    assert statistics.bottleneck == "parse"
    assert "0% of the time for data and 88% for the GIL" in statistics.advice
    assert statistics.gain == pytest.approx(8, rel=0.02)


def test_a_loop_that_waits_for_its_device_is_no_victim_of_the_gil():
    statistics = measured(parse={"busy": 0.5, "cores": 0.5, "gil": 0.5}, compute={"busy": 1, "sleeps": 20})
    assert statistics.bottleneck == "compute"


@pytest.mark.parametrize(("sleeps", "limit"), [(40, "fetch"), (400, "parse")])
def test_a_busier_stage_is_the_limit_unless_it_waits_for_the_gil(sleeps, limit):
    holder = {"busy": 0.6, "cores": 0.6, "gil": 0.6}
    assert (
        measured(fetch={"busy": 1, "sleeps": sleeps}, parse=holder, compute={"busy": 0.1}).bottleneck == limit
    )


def test_no_stage_is_blamed_for_the_gil_that_the_loop_holds():
    loop = {"busy": 0.8, "cores": 0.8, "gil": 0.7}
    statistics = measured(parse={"busy": 1, "cores": 0.2, "gil": 0.15, "sleeps": 300}, compute=loop)
    assert statistics.bottleneck == "compute"
    assert "its own Python code" in statistics.advice
    even = measured(parse={"busy": 1, "cores": 1, "gil": 0.46}, compute=loop | {"gil": 0.44})
    assert "GIL" not in even.advice


def test_a_full_loop_is_not_told_to_add_workers():
    statistics = measured(loop=0.95, fetch={"busy": 1, "workers": 64}, compute={"busy": 0.2})
    assert "move computing out of coroutines" in statistics.advice


def test_a_stage_without_memory_is_the_limit_though_it_is_mostly_blocked():
    fetch = {"busy": 0.125, "blocked": 0.875, "workers": 8}
    statistics = measured(fetch=fetch, parse={"busy": 0.2}, compute={"busy": 0.1})
    assert statistics.bottleneck == "fetch"
    assert "raise memory=" in statistics.advice


def test_more_workers_are_not_advised_where_they_did_not_help():
    statistics = measured(fetch={"busy": 1, "facts": AUTO}, compute={"busy": 0.5})
    assert "More workers did not help" in statistics.advice


@pytest.mark.parametrize("name", ["ranks", "checkpoints", "callbacks"])
def test_a_trainers_waits_are_not_taken_for_compute(name):
    statistics = measured(fetch={"busy": 0.1}, compute={"busy": 1})
    assert with_waits(statistics, Waits(**{name: 0.5})).bottleneck == "compute"
    waiting = with_waits(statistics, Waits(**{name: 6}))
    assert (waiting.bottleneck, waiting.gain, waiting.waits[name]) == (name, pytest.approx(2.5), 0.6)


def test_a_busy_gpu_is_the_limit_while_its_host_waits_for_data():
    statistics = measured(fetch={"busy": 1}, compute={"busy": 0.1})
    assert with_waits(statistics, Waits(device=9.8)).bottleneck == "compute"
    half = with_waits(statistics, Waits(device=5))
    assert (half.bottleneck, half.gain, half.waits["data"]) == ("fetch", 2, 0.5)


async def consume(seconds_of, items, step, workers=1):
    async def work(item):
        await trio.sleep(seconds_of(item))

    pipeline, snapshots = Pipeline(range(items), Stage(work, workers=workers)), []
    async with pipeline.open() as results:
        async for _ in results:
            await trio.sleep(step(len(snapshots)))
            snapshots.append(pipeline.statistics())
    return snapshots


async def test_the_advised_workers_bring_the_predicted_gain(autojump_clock):
    before = (await consume(lambda _: 12, 100, lambda _: 2))[-1]
    assert "workers=8 for up to 6.0" in before.advice
    after = (await consume(lambda _: 12, 100, lambda _: 2, workers=8))[-1]
    assert before.stages["compute"].seconds / after.stages["compute"].seconds == pytest.approx(6, rel=0.1)


async def test_a_slow_start_of_a_stage_does_not_decide(autojump_clock):
    first, *_, last = await consume(lambda item: 1 if item else 500, 10, lambda _: 2)
    assert "very few batches" in first.advice
    assert last.waits["data"] > 0.9
    assert last.bottleneck == "compute"
    assert "leaves out the 502.0 s that it took to start" in last.advice


async def test_a_slow_first_step_does_not_decide(autojump_clock):
    snapshots = await consume(lambda _: 4, 20, lambda step: 1 if step else 5000)
    assert snapshots[-1].bottleneck == "work"
    assert "leaves out" not in snapshots[-1].since(snapshots[10]).advice


async def test_percentiles_cover_an_interval_in_constant_memory(autojump_clock):
    snapshots = await consume(lambda item: 0.003 if item < 100 else 7 if item % 5 else 90, 150, lambda _: 0)
    early, late = snapshots[90].stages["work"], snapshots[-1].since(snapshots[100]).stages["work"]
    assert early.latency == pytest.approx({"p50": 0.003, "p90": 0.003, "p99": 0.003}, rel=0.05)
    assert late.latency == pytest.approx({"p50": 7, "p90": 90, "p99": 90}, rel=0.05)
    assert len(early._latencies) == len(late._latencies) == BUCKETS
    assert snapshots[-1].since(snapshots[-1]).stages["work"].latency["p50"] is None
    json.dumps(snapshots[-1].since(snapshots[-1]).as_dict(), allow_nan=False)


def test_cpu_time_is_charged_to_the_stage_that_used_it():
    def burn(item):
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    pipeline = Pipeline(range(5), burn, Stage(lambda _: time.sleep(0.02), name="nap"))
    list(pipeline)
    stages = pipeline.statistics().stages
    assert stages["burn"].cpu_seconds >= 0.1 > 2 * stages["nap"].cpu_seconds


@pytest.mark.parametrize(("busy", "room"), [(0.25, "arrive about 4.0 times as fast"), (0.99, "little speed")])
def test_no_gain_is_promised_for_a_faster_loop(busy, room):
    advice = measured(fetch={"busy": busy}, compute={"busy": 1}).advice
    assert room in advice
    assert "up to" not in advice


def test_a_long_wait_that_no_stage_explains_is_not_put_down_to_the_loop():
    advice = measured(fetch={"busy": 0.05}, compute={"busy": 0.51}).advice
    assert "49% of the time, though the stages have time to spare" in advice
    assert advice.endswith("larger batches for up to 2.0\N{MULTIPLICATION SIGN}.")


def test_processes_are_not_advised_where_no_core_is_left_for_them():
    parse = {"busy": 1, "workers": 2, "cores": 1.9, "gil": 0.7}
    assert "The CPU is full" in measured(rank_cores=2, parse=parse, compute={"busy": 0.1}).advice


def test_counts_do_not_shrink_when_a_reading_overtakes_a_change():
    now = [0.0]
    meter = Meter("work", 1, Stopwatch(lambda: now[0]))
    now[0] = 3
    early = meter.read()
    now[0] = 2  # the stage read the clock, and lost the GIL before it could note the change
    meter.add_running(+1)
    now[0] = 5
    late = meter.read()
    assert (early.starved_seconds, late.starved_seconds, late.busy_seconds) == (3, 3, 3)
