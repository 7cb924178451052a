"""Runs that overlap or are cut short: what stays open, and what the state counts."""

import gc
import itertools
import json
import subprocess
import sys
import threading
from copy import deepcopy

import numpy as np
import pytest
import torch
import trio

from headrace.pipeline import Pipeline, Stage
from headrace.stages import Loader, split
from headrace.trainer import Model, Trainer
from support.loading import Guarded, GuardedDataset, GuardedStage, worker_threads
from support.streams import Counter


class Connection(Guarded):
    """An async reader whose resources belong to the loop that entered it."""

    async def __aenter__(self):
        self.token = trio.lowlevel.current_trio_token()
        self.__enter__()

    async def __aexit__(self, *error):
        self.__exit__()

    async def read(self, indices):
        assert trio.lowlevel.current_trio_token() is self.token
        return super().read(indices)


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


async def epoch_inside_trio(loader):
    async with loader.open() as batches:
        return indices([batch async for batch in batches])


@pytest.mark.parametrize("workers", ["auto", 0])
@pytest.mark.parametrize("end", [Loader.close, lambda loader: loader.__exit__(None, None, None)])
def test_closing_ends_every_live_loop_and_leaves_the_reader(end, workers):
    before, loader = worker_threads(), Loader(reader := Guarded(400), 4, workers=workers)
    loops = [iter(loader), iter(loader)]
    assert [next(loop).epoch for loop in loops] == [0, 1]
    end(loader)
    assert reader.events == ["enter", "exit"]
    assert worker_threads() <= before
    for loop in loops:
        with pytest.raises(RuntimeError, match="closed during this loop"):
            next(loop)
    assert next(iter(loader)).epoch == 2


def test_closing_after_the_last_batch_lets_the_loop_end():
    loader = Loader(reader := Guarded(8), 4)
    for batch in loader:
        if batch.step == 1:
            loader.close()
    assert reader.events == ["enter", "exit"]


def test_closing_wakes_a_loop_that_waits_on_another_thread():
    asked, release = threading.Event(), threading.Event()

    class Slow(Guarded):
        async def read(self, indices):
            asked.set()
            await trio.to_thread.run_sync(release.wait, abandon_on_cancel=True)

    def close():
        asked.wait()
        loader.close()

    loader = Loader(Slow(1), 1)
    (closer := threading.Thread(target=close)).start()
    with pytest.raises(RuntimeError, match="closed during this loop"):
        list(loader)
    release.set()
    closer.join()


@pytest.mark.parametrize("make", [lambda: Guarded(40), lambda: Counter(40)], ids=["reader", "stream"])
def test_a_state_ends_a_live_loop_whose_batches_it_would_not_count(make):
    with Loader(make(), 4) as loader:
        next(loop := iter(loader))
        state, second = loader.state_dict(), next(loop)
        loader.load_state_dict(state)
        with pytest.raises(RuntimeError, match="load_state_dict moved the loader"):
            next(loop)
        assert loader.state_dict() == state
        assert next(iter(loader))["samples"].tolist() == second["samples"].tolist()


@pytest.mark.parametrize(
    ("end", "message"), [(Loader.close, "closed"), (lambda x: x.load_state_dict(x.state_dict()), "moved")]
)
async def test_an_async_loop_ends_in_the_same_ways(end, message):
    loader = Loader(reader := Guarded(400), 4)
    async with loader.open() as batches:
        await anext(batches)
        end(loader)
        with pytest.raises(RuntimeError, match=message):
            await anext(batches)
        assert loader.state_dict()["step"] == 1
    assert reader.events == ["enter", "exit"]


@pytest.mark.parametrize("workers", ["auto", 0])
def test_a_peek_inside_a_loop_shares_its_open_stage(workers):
    with Loader(Guarded(200), 4, stages=[stage := GuardedStage(0)], workers=workers) as loader:
        for batch in loader:
            if batch.step % 10 == 1:
                assert loader.peek().epoch == 1
                assert stage.events == ["enter"]
    assert stage.events == ["enter", "exit"]
    assert len(stage.threads) == 1


def test_loaders_and_pipelines_side_by_side_share_an_open_stage():
    stage = Stage(work := GuardedStage(0))
    with Loader(Guarded(40), 4, stages=[stage]) as one, Loader(Guarded(8), 4, stages=[stage]) as other:
        for _ in one:
            assert len(list(other)) == len(list(Pipeline(range(2), stage))) == 2
    assert work.events == ["enter", "exit"]
    assert len(work.threads) == 1


@pytest.mark.parametrize("kind", [Guarded, Connection])
def test_open_after_a_plain_epoch_never_enters_the_reader_twice_over(kind):
    with Loader(reader := kind(40), 4) as loader, Loader(np.zeros(40), 4) as model:
        assert indices(loader) == indices(model)
        assert trio.run(epoch_inside_trio, loader) == indices(model)
    assert reader.events == ["enter", "exit"] * 2


@pytest.mark.parametrize("kind", [Guarded, Connection])
def test_open_joins_the_reader_that_a_sibling_holds(kind):
    reader = kind(40)
    train, test = (Loader(part, 4) for part in split(reader, test=0.5).values())
    with train, test:
        list(train)
        assert len(trio.run(epoch_inside_trio, test)) == 5
    assert reader.events == ["enter", "exit"]
    assert len(reader.threads) == 1


async def test_a_peek_inside_open_shares_a_plain_reader_and_stage():
    loader = Loader(reader := Guarded(400), 4, stages=[stage := GuardedStage(0)])
    async with loader.open() as batches:
        await anext(batches)
        assert loader.peek().epoch == 1
        assert (await anext(batches)).step == 1
    assert reader.events == stage.events == ["enter", "exit"]


async def test_a_connection_of_the_callers_loop_is_not_used_on_another():
    loader = Loader(reader := Connection(400), 4)
    async with loader.open() as batches:
        await anext(batches)
        with pytest.raises(RuntimeError, match="Connection is open on the Trio loop"):
            loader.peek()
        assert (await anext(batches)).step == 1
    assert reader.events == ["enter", "exit"]


async def test_with_no_workers_open_reads_on_the_callers_thread():
    await epoch_inside_trio(Loader(reader := Guarded(8), 4, workers=0))
    assert reader.threads == {threading.get_ident()}


@pytest.mark.parametrize(("outer", "inner"), [(0, 0), ("auto", 0), ("auto", "auto")])
def test_a_siblings_loop_inside_a_loop_keeps_their_reader_open(outer, inner):
    first, second = split(reader := Guarded(40), test=0.2).values()
    with Loader(first, 4, workers=outer) as train, Loader(second, 4, workers=inner) as test:
        for _ in train:
            assert len(list(test)) == 2
            assert reader.events == ["enter"]
    assert reader.events == ["enter", "exit"]
    assert len(reader.threads) == 1
    assert (threading.get_ident() in reader.threads) == (outer == 0)


@pytest.mark.parametrize("options", [{"workers": 0}, {"processes": 0}])
def test_so_it_is_with_a_dataset_on_the_loops_own_thread(options):
    first, second = split(dataset := GuardedDataset(40), test=0.2).values()
    with Loader(first, 4, **options) as train, Loader(second, 4, **options) as test:
        for _ in train:
            assert len(list(test)) == 2
            assert dataset.events == ["enter"]
    assert (dataset.events, dataset.threads) == (["enter", "exit"], {threading.get_ident()})


def test_a_shared_stage_keeps_its_one_thread_when_a_loop_breaks_during_a_call():
    called, release, calls = threading.Event(), threading.Event(), itertools.count()

    class Sticking(GuardedStage):
        def __call__(self, item):
            if item == "stick":
                called.set()
                release.wait()
            return super().__call__(item)

    def later():
        yield next(calls)
        assert called.wait(30)
        broken.wait()
        yield next(calls)

    broken, stage = threading.Event(), Stage(work := Sticking(0), timeout=60)
    next(staying := iter(Pipeline(later(), stage)))
    for _ in Pipeline(["first", "stick"], stage):
        assert called.wait(30)
        break
    broken.set()
    threading.Timer(0.2, release.set).start()
    assert list(staying) == [1]
    assert len(work.threads) == 1


def test_with_no_workers_a_loop_that_the_collector_ends_leaves_its_reader():
    loader = Loader(reader := Guarded(40), 4, workers=0)
    cycle = [iter(loader)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    loader.close()
    assert len(list(loader)) == 10
    assert reader.events == ["enter", "exit"] * 2


def test_a_trainer_does_not_end_the_scripts_own_loop_over_its_loader():
    with Loader(Guarded(40), 4) as loader:
        next(own := iter(loader))
        Trainer({"test": loader}).evaluate(
            Model(torch.nn.Identity(), lambda _, batch: {"x": batch["samples"]})
        )
        assert len(list(own)) == 9


def test_a_stream_with_a_connection_is_never_entered_twice_over():
    class Connected:
        events = ()

        def __enter__(self):
            self.events += ("enter",)

        def __exit__(self, *error):
            self.events += ("exit",)

        def __iter__(self):
            return iter(range(10**6))

    with Loader(stream := Connected(), 4) as loader:
        next(loop := iter(loader))
        loader.peek()
        with pytest.raises(RuntimeError, match="another loop or a peek"):
            next(loop)

        async def peek_inside_open():
            async with loader.open() as batches:
                await anext(batches)
                with pytest.raises(RuntimeError, match="cannot be entered twice"):
                    loader.peek()

        trio.run(peek_inside_open)
    assert stream.events == ("enter", "exit") * 3


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state["sources"].append(state["sources"][0]),
        lambda state: state["sources"][0].update(taken=99),
        lambda state: state.pop("sources"),
        lambda state: state.update(skipped=[-1]),
    ],
)
def test_a_refused_state_changes_nothing(spoil):
    with Loader(Counter(40), 4) as loader:
        next(loop := iter(loader))
        before, state = deepcopy(loader.state_dict()), loader.state_dict() | {"epoch": 3, "step": 5}
        spoil(state)
        with pytest.raises(ValueError, match=r"state|skipped"):
            loader.load_state_dict(state)
        assert loader.state_dict() == before
        assert (next(loop).step, loader.state_dict()["step"]) == (1, 2)


def test_the_collector_does_not_wait_for_a_loop_that_it_ends():
    may_leave, left = threading.Event(), threading.Event()

    class Slow(Guarded):
        def __exit__(self, *error):
            if may_leave.wait(5):
                left.set()

    cycle = [iter(Loader(Slow(40), 4))]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    may_leave.set()
    assert left.wait(30)


def test_importing_and_looping_install_nothing_in_the_collector():
    program = """
import gc, json, numpy, torch, trio
def found(): return len(gc.callbacks), gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()
before = found()
import headrace.trainer
from headrace.stages import Loader
list(Loader(numpy.zeros(8), 4))
print(json.dumps([before, found()]))
"""
    before, after = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert before == after
