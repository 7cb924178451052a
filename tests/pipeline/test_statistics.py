import dataclasses
import json
import pickle

import pytest
import trio

from headrace.pipeline import Pipeline, Stage


def sleeper(name, seconds, workers=1):
    async def work(item):
        await trio.sleep(seconds)
        return bytes(10)

    return Stage(work, name=name, workers=workers)


async def consume(pipeline, seconds=0):
    async with pipeline.open() as results:
        async for _ in results:
            await trio.sleep(seconds)
    return pipeline.statistics()


@pytest.mark.parametrize(
    ("first", "second", "compute", "limit"),
    [(3, 4, 1, "first"), (1, 16, 1, "second"), (1, 4, 3, "compute"), (2, 7, 0, "first")],
)
async def test_the_bottleneck_is_the_stage_with_least_throughput(
    autojump_clock, first, second, compute, limit
):
    pipeline = Pipeline(range(200), sleeper("first", first), sleeper("second", second, workers=4))
    statistics = await consume(pipeline, compute)
    assert statistics.bottleneck == limit
    assert statistics.advice.startswith(f"{limit} limits this run")


async def test_time_is_split_into_busy_starved_and_blocked(autojump_clock):
    pipeline = Pipeline(range(1000), sleeper("before", 1), sleeper("slow", 4), sleeper("after", 1))
    _, before, slow, after, _ = (await consume(pipeline)).stages.values()
    shares = [(x.busy, x.starved, x.blocked) for x in (before, slow, after)]
    assert shares == [pytest.approx(x, abs=0.01) for x in [(0.25, 0, 0.75), (1, 0, 0), (0.25, 0.75, 0)]]
    assert (slow.samples_per_second, slow.bytes_per_second) == pytest.approx((0.25, 2.5), rel=0.01)
    assert before.queue_fill > 0.8 > 0.1 > slow.queue_fill


def test_snapshots_are_immutable_and_add_up_over_loops():
    pipeline = Pipeline(range(7), str, str)
    assert pipeline.statistics().bottleneck == "compute"
    list(pipeline)
    first = pipeline.statistics()
    list(pipeline)
    assert [(name, x.samples) for name, x in first.stages.items()] == [
        ("source", 7),
        ("str", 7),
        ("str-2", 7),
        ("compute", 7),
    ]
    assert pipeline.statistics().stages["str"].samples == 14
    assert pipeline.statistics().since(first).stages["str"].samples == 7
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.stages["str"].samples = 0
    with pytest.raises(TypeError):
        first.stages["str"] = None
    assert pickle.loads(pickle.dumps(first)) == first
    assert json.loads(json.dumps(first.as_dict()))["stages"]["compute"]["samples"] == 7
    assert str(first).endswith(first.advice)
