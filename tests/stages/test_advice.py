"""A loader's verdict: on planted limits that dwarf a machine's noise, and on constructed measurements."""

import hashlib
import itertools
import pickle
import sys
import time

import numpy as np
import pytest
import torch
import zarr

from headrace.pipeline import Stage
from headrace.pipeline._measuring._readings import StoreStatistics
from headrace.stages import Loader, open_data
from headrace.stages._loader._advice import LoaderAdvisor
from headrace.stages._transfer import _cuda
from headrace.store import DataStore
from support.late_device import LateDevice
from support.ranks import reports
from support.verdicts import measured

ROWS = np.zeros((4096, 4), np.float32)
DELAY = 0.06
linux = pytest.mark.skipif(sys.platform != "linux", reason="the GIL is sampled on Linux only")


def nap(batch=None):
    time.sleep(DELAY)
    return batch


nap.thread_safe = True


def in_python(batch=None):
    total = 0
    for number in range(600_000):
        total += number
    return batch


class Slow:
    thread_safe = True

    def __len__(self):
        return len(ROWS)

    def read(self, indices):
        return nap({"samples": ROWS[indices]})


def statistics_of(loader, step=lambda: None, batches=12, probes=0):
    with loader:
        for count, _ in enumerate(loader):
            step()
            if count >= batches and loader.statistics()._evidence.total.usage.probes >= probes:
                return loader.statistics()
    raise AssertionError("the epoch was too short")


def test_a_slow_read_is_named():
    statistics = statistics_of(Loader(Slow(), 4, workers={"read": 1}))
    assert statistics.bottleneck == "read"
    assert "pass workers={'read': " in statistics.advice
    assert statistics.stages["read"].latency["p50"] > 0.9 * DELAY
    assert pickle.loads(pickle.dumps(statistics)).advice == statistics.advice


def test_a_slow_transform_is_named():
    statistics = statistics_of(Loader(ROWS, 4, transforms=[nap], workers={"transform": 1}))
    assert statistics.bottleneck == "transform"
    assert "pass workers={'transform': " in statistics.advice


class Serial(Slow):
    thread_safe = False


class Quick(Serial):
    def read(self, indices):
        return {"samples": ROWS[indices]}


@pytest.mark.parametrize("workers", ["auto", 1, 4])
@pytest.mark.parametrize(
    ("reader", "options", "stage"),
    [
        (Serial(), {"transforms": [lambda batch: batch]}, "read"),
        (Quick(), {"transforms": [lambda batch: nap(batch)]}, "transform"),
        (ROWS, {"collate_fn": lambda samples: nap(len(samples))}, "transform"),
    ],
)
def test_one_call_at_a_time_is_named_and_not_the_stage_that_waits_for_it(reader, options, stage, workers):
    statistics = statistics_of(Loader(reader, 4, workers=workers, **options), batches=6)
    assert statistics.bottleneck == stage and statistics.gain > 1.5
    assert "set thread_safe = True" in statistics.advice
    assert "pass workers=" not in statistics.advice and "processes=" not in statistics.advice


def test_a_cheap_function_beside_slow_built_in_transforms_is_not_blamed():
    transform = {"busy": 1, "cores": 1, "facts": {"turn_share": 0.02}}
    advice = measured(LoaderAdvisor(own_transforms=True), read={}, transform=transform, compute={}).advice
    assert "pass workers={'transform': " in advice


@pytest.mark.parametrize("read", [{"cores": 0.95, "gil": 0.9}, {"facts": {"fills_loop": True}}])
def test_processes_are_not_advised_for_an_async_reader(read):
    advisor = LoaderAdvisor(own_reader=True, async_reader=True)
    assert "processes=" not in measured(advisor, loop=0.7, read={"busy": 1, **read}, compute={}).advice


def test_a_slow_custom_stage_is_named():
    statistics = statistics_of(Loader(ROWS, 4, stages=[Stage(nap, name="lookup")]))
    assert statistics.bottleneck == "lookup"
    assert "give its Stage workers=" in statistics.advice


def test_a_slow_transfer_is_named(monkeypatch):
    class SlowDevice(LateDevice):
        def on_side_stream(self):
            nap()
            return super().on_side_stream()

    monkeypatch.setattr(_cuda, "cuda_of", {torch.device("meta"): SlowDevice()}.get)
    assert statistics_of(Loader(ROWS, 4, device="meta")).bottleneck == "transfer"


def test_a_slow_loop_is_named():
    assert statistics_of(Loader(ROWS, 4), nap).bottleneck == "compute"


def test_without_workers_the_advice_is_to_have_some():
    statistics = statistics_of(Loader(Slow(), 4, workers=0), batches=4)
    assert statistics.bottleneck == "read"
    assert "With workers=0 nothing overlaps" in statistics.advice


@pytest.mark.parametrize(("ceiling", "gain"), [(None, 10), ("not thread-safe", 1 / 0.9)])
def test_without_workers_the_gain_is_not_bound_by_the_cores_if_reads_wait(ceiling, gain):
    read = {"busy": 0.9, "facts": {"automatic": False, "ceiling": ceiling}}
    statistics = measured(LoaderAdvisor(lockstep=True), rank_cores=2, read=read, compute={"busy": 0.1})
    assert statistics.gain == pytest.approx(gain)


@pytest.mark.parametrize(("workers", "calls"), [({"read": 11}, 11), (3, 3), (0, 1)])
def test_the_workers_of_read_are_the_calls_that_the_user_sets(workers, calls):
    class Rows(list):
        thread_safe = True

    with Loader(Rows(ROWS[:64]), 16, workers=workers) as loader:
        assert loader.statistics().stages["read"].workers == calls
        list(loader)
        assert loader.statistics().stages["read"].workers == calls


def test_a_waiting_transform_that_tuning_has_taken_to_its_bound_is_told_to_go_further():
    transform = {"busy": 1, "workers": 8, "facts": tuned("most")}
    advice = measured(LoaderAdvisor(), read={}, transform=transform, compute={"busy": 0.25}).advice
    assert "with only 8 at a time; pass workers={'transform': 40} for up to 4.0" in advice


@linux
def test_a_transform_that_holds_the_gil_is_named_though_it_keeps_compute_busy():
    def step():
        for _ in range(20):
            time.sleep(0)  # lets go of the GIL for a moment, as each torch operation does

    statistics = statistics_of(Loader(ROWS, 4, transforms=[in_python]), step, probes=50)
    assert statistics.bottleneck == "transform", statistics
    assert "It holds the GIL" in statistics.advice
    assert "pass processes=" in statistics.advice


@linux
def test_a_transform_that_computes_without_the_gil_is_not_said_to_hold_it():
    def digest(batch, data=bytes(2**24)):
        hashlib.sha512(data)
        return batch

    statistics = statistics_of(Loader(ROWS, 4, transforms=[digest], workers=1), probes=40)
    assert statistics.bottleneck == "transform"
    assert "GIL" not in statistics.advice


@linux
def test_a_loop_that_holds_the_gil_is_the_limit_itself():
    statistics = statistics_of(Loader(ROWS, 4, transforms=[lambda batch: batch]), in_python, probes=40)
    assert statistics.bottleneck == "compute", statistics
    assert "processes=" not in statistics.advice


def test_chunk_decodes_and_the_stores_hits_are_counted(tmp_path):
    zarr.create_array(tmp_path / "rows.zarr", data=ROWS[:200] + 1, chunks=(100, 4))
    reader = open_data(tmp_path / "rows.zarr")
    with Loader(reader, 10, store=None, workers=0) as loader:
        list(loader)
        assert loader.statistics().chunk_decodes == pytest.approx(20, abs=1)
        assert loader.statistics().store is None
    with Loader(reader, 10, store=DataStore(), workers=0) as loader:
        list(loader)
        first = loader.statistics()
        list(itertools.islice(loader, 5))
        later = loader.statistics().since(first)
    assert (first.chunk_decodes, later.chunk_decodes) == (1, None)
    assert (first.store.misses, first.store.hits) == (10, 190)
    assert later.as_dict()["store"] == {"hit_rate": 1, "memory": first.store.memory, "bytes_exchanged": 0}
    assert ROWS[:200].nbytes <= first.store.memory < 2 * ROWS[:200].nbytes


_SLOW_OWNER = """
import itertools, time, trio
from headrace.stages import Loader
from headrace.store._samples._cache import Cache

serve, delay = Cache.serve, 0

async def over_a_slow_link(cache, request):
    await trio.sleep(delay)
    return await serve(cache, request)

Cache.serve, found = over_a_slow_link, {}
for name, shape in {"small": (64, 1000), "large": (8, 200_000)}.items():
    with Loader(np.ones(shape, np.uint8), 8, store=DataStore("preload"), workers=0) as loader:
        foreign = sum(int((batch.indices % 2 != rank).sum()) for batch in loader)
        group_of(world()).meetings.meet("counting", None)
        found[name] = loader.statistics().store.bytes_exchanged / (2 * foreign * shape[1])
delay = 0.4
with Loader(np.ones((1024, 8), np.uint8), 32, store=DataStore("preload"), stages=[dict]) as loader:
    list(itertools.islice(loader, 16))
    report(found | loader.statistics().as_dict())
"""


def test_a_slow_exchange_is_named_and_its_bytes_are_counted(tmp_path, engine):
    for report in reports(2, _SLOW_OWNER, tmp_path, engine=engine):
        assert report["bottleneck"] == "exchange"
        assert "DataStore('node')" in report["advice"]
        assert [report["small"], report["large"]] == pytest.approx([1, 1], rel=0.05)


def tuned(ceiling):
    return {"automatic": True, "ceiling": ceiling}


FILLING = {"all_stored": True, "store": StoreStatistics(hits=1, misses=9)}
OWN = {"own_reader": True}
HOLDS = {"cores": 0.95, "gil": 0.9}


@pytest.mark.parametrize(
    ("loader", "read", "advice"),
    [
        (
            {},
            {"decodes": 41},
            "read limits this run: compute waits 62% of the time. Each chunk is decoded 41 times per epoch; "
            "pass store=DataStore() for up to 2.6\N{MULTIPLICATION SIGN}.",
        ),
        (FILLING | {"store_full": True}, {"decodes": 9}, "give the full DataStore more memory="),
        (FILLING, {"decodes": 9, "facts": tuned("no gain")}, "the store is still filling"),
        ({}, {"facts": tuned("no gain")}, "The storage is slow: more reads at once did not help; pass store"),
        (
            {},
            {"workers": 4, "facts": tuned(None)},
            "being tuned; if the storage can serve more, pass workers=",
        ),
        ({}, {"workers": 256, "facts": tuned(None)}, "still being tuned"),
        ({}, {"workers": 512, "facts": tuned("most")}, "The storage is slow: 512 reads are under way"),
        ({}, {"workers": 4}, "pass workers={'read': 14} for up to 2.6"),
        ({}, {"workers": 256}, "The storage is slow: 256 reads are under way"),
        (OWN, {"facts": tuned("not thread-safe")}, "one call at a time; if a sample depends on its index"),
        (OWN, HOLDS | {"facts": tuned("no gain")}, "holds the GIL 90% of the time; pass processes=4"),
        (OWN, {"cores": 2, "gil": 0.9, "facts": {"processes": 2}}, "allows is busy; pass processes=7"),
        (OWN, {"facts": {"processes": 2}}, "set thread_safe = True on it"),
        (OWN, {"cores": 7.5, "facts": {"processes": 8}}, "The CPU is full"),
        (OWN, {"cores": 2, "facts": {"processes": 2, "transform_share": 0.9}}, "transform limits this run"),
        ({"stream": True}, {}, "make the stream yield faster"),
    ],
)
def test_the_causes_of_a_slow_read(loader, read, advice):
    statistics = measured(LoaderAdvisor(**loader), read={"busy": 1, **read}, compute={"busy": 0.38})
    assert advice in statistics.advice


def test_an_async_reader_that_blocks_is_named_though_every_stage_waits_for_it():
    class Blocking:
        def __len__(self):
            return 120

        async def __getitem__(self, index):
            time.sleep(0.01)
            return ROWS[index]

    with Loader(Blocking(), 4) as loader:
        list(loader)
        statistics = loader.statistics()
    assert statistics.bottleneck == "read" and "blocks without awaiting" in statistics.advice


@pytest.mark.parametrize(("loop", "gil"), [(0.7, 0), (0.1, 0.8)])
def test_a_loop_that_computes_or_waits_for_the_gil_is_not_said_to_block(loop, gil):
    read = {"busy": 1, "facts": tuned("cores") | {"fills_loop": True}}
    statistics = measured(LoaderAdvisor(), loop=loop, read=read, compute={"busy": 0.2, "gil": gil})
    assert "fully busy; fetch many samples in one call" in statistics.advice


@pytest.mark.parametrize(("own", "advice"), [(True, "make your order cheaper"), (False, "larger batches")])
def test_a_slow_order_counts_as_reading(own, advice):
    stages = {"order": {"busy": 1}, "read": {"busy": 0.1}, "compute": {"busy": 0.1}}
    statistics = measured(LoaderAdvisor(own_order=own), **stages)
    assert statistics.bottleneck == "read" and advice in statistics.advice


def test_a_librarys_decoding_threads_leave_the_data_little_room():
    read = {"busy": 0.7, "decodes": 200, "facts": tuned(None)}
    statistics = measured(LoaderAdvisor(), rank_cores=2, library=1.6, read=read, compute={"busy": 0.99})
    assert (statistics.bottleneck, statistics.gain) == ("compute", pytest.approx(2 / 1.6))


def test_more_processes_are_not_advised_when_others_have_taken_the_cores():
    read = {"busy": 1, "cores": 0.2, "facts": {"processes": 2}}
    statistics = measured(LoaderAdvisor(), rank_cores=2, read=read, compute={"busy": 0.1})
    assert "The CPU is full" in statistics.advice


@pytest.mark.parametrize("own", [True, False])
def test_processes_are_advised_only_for_the_users_own_transforms(own):
    transform = {"busy": 1, **HOLDS}
    statistics = measured(LoaderAdvisor(own_transforms=own), read={}, transform=transform, compute={})
    assert ("pass processes=" in statistics.advice) == own
