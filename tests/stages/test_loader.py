"""Epochs, state and the life of a loader."""

import gc
import itertools
import json
import threading

import numpy as np
import pytest
import trio
import trio.testing

from headrace.pipeline import Stage
from headrace.stages import Loader, open_data, transforms
from support.loading import READERS, AsyncByBatch, ByBatch, check_resumes_everywhere, plain, worker_threads


def epoch_of(loader):
    return [plain(batch) for batch in loader]


def noisy(reader, batch_size=4, **options):
    def add_noise(sample, rng):
        return sample | {"noise": rng.random()}

    return Loader(reader, batch_size, transforms=[transforms.PerSample(add_noise)], **options)


@pytest.mark.parametrize("workers", ["auto", 0, 1, 5, {"read": 3, "transform": 2}])
@pytest.mark.parametrize("kind", READERS)
def test_batches_depend_on_neither_the_kind_of_reader_nor_the_workers(kind, workers):
    with noisy(ByBatch(103), workers=0) as reference, noisy(kind(103), workers=workers) as loader:
        assert [epoch_of(loader) for _ in range(3)] == [epoch_of(reference) for _ in range(3)]


def test_batches_that_travel_together_equal_those_that_travel_singly():
    images = np.random.default_rng(0).integers(0, 256, (1001, 1, 6, 6), dtype=np.uint8)
    steps = [transforms.RandomCrop(5, padding=1), transforms.RandomHorizontalFlip(), transforms.ToFloat()]
    with Loader(images, 4, transforms=steps) as grouped:
        assert epoch_of(grouped) == epoch_of(Loader(images, 4, transforms=steps, workers=0))


def test_an_epoch_has_each_sample_once_and_keeps_the_short_batch():
    with Loader(ByBatch(10), 4) as loader:
        first, second = list(loader), list(loader)
    assert len(loader) == 3
    assert [(x.epoch, x.step, x.global_size) for x in second] == [(1, 0, 4), (1, 1, 4), (1, 2, 2)]
    orders = [np.concatenate([batch.indices for batch in epoch]).tolist() for epoch in (first, second)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(10))
    assert orders[0] != orders[1]
    for batch in first:
        assert batch.indices.dtype == np.int64
        assert batch["samples"][:, 0].tolist() == batch.indices.tolist()


def test_without_shuffle_and_with_drop_last():
    with Loader(ByBatch(10), 4, shuffle=False, drop_last=True) as loader:
        assert len(loader) == 2
        assert [batch.indices.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_order_does_not_depend_on_the_batch_size():
    orders = [np.concatenate([x.indices for x in Loader(ByBatch(40000), size)]) for size in (700, 20001)]
    assert np.array_equal(*orders)


def test_a_loop_after_a_break_is_a_new_epoch_and_nothing_runs_between():
    before = worker_threads()
    loader = Loader(ByBatch(100), 4)
    for _ in loader:
        break
    assert worker_threads() <= before
    assert next(iter(loader)).epoch == 1
    loader.set_epoch(1)
    assert plain(next(iter(loader)))[:2] == (1, 0)


def test_two_loops_at_once_are_two_epochs():
    with Loader(ByBatch(8), 4) as loader:
        assert [(a.epoch, b.epoch) for a, b in zip(loader, loader, strict=True)] == [(0, 1), (0, 1)]
        assert loader.peek().epoch == 2


def test_peek_shows_the_next_batch_and_moves_nothing():
    with noisy(ByBatch(10)) as loader:
        for _ in range(2):
            state, peeked = loader.state_dict(), plain(loader.peek())
            assert loader.state_dict() == state
            assert epoch_of(loader)[0] == peeked


async def test_of_a_file_little_is_read_for_a_second_epoch_until_it_begins(tmp_path):
    async def read_ahead():
        async for _ in batches:
            pass
        await trio.testing.wait_all_tasks_blocked(0.2)
        return loader.statistics().stages["read"].samples % 3000

    np.save(tmp_path / "rows.npy", np.zeros(3000))
    loader = Loader(open_data(tmp_path / "rows.npy"), 2, workers=1)
    async with loader.open() as batches:
        assert 0 < await read_ahead() <= 2 * 16 < await read_ahead()


async def test_a_users_reader_stays_open_between_epochs_and_nothing_is_read_ahead_of_one():
    class Watched(ByBatch):
        entered = 0

        def __enter__(self):
            self.entered += 1

        def __exit__(self, *error):
            pass

    async with Loader(reader := Watched(8), 4).open() as batches:
        for epoch in (1, 2):
            found = [index async for batch in batches for index in batch.indices.tolist()]
            await trio.testing.wait_all_tasks_blocked(0.2)
            assert (len(reader.asked), reader.asked[-8:]) == (8 * epoch, found)
    assert reader.entered == 1


def test_it_says_where_the_next_loop_begins_and_goes_elsewhere_without_reading():
    with noisy(ByBatch(20)) as reference, noisy(reader := ByBatch(20)) as loader:
        expected = [epoch_of(reference) for _ in range(3)]
        loader.seek(2, 3)
        assert (loader.epoch, loader.step, reader.asked) == (2, 3, [])
        assert epoch_of(loader) == expected[2][3:]
        assert (loader.epoch, loader.step) == (3, 0)
        next(loop := iter(loader))
        assert (loader.epoch, loader.step) == (4, 0)
        with pytest.raises(ValueError, match="step 5, since an epoch has 5"):
            loader.seek(0, 5)
        loader.seek(0, 0)
        with pytest.raises(RuntimeError, match="moved the loader"):
            next(loop)
        assert epoch_of(loader) == expected[0]


def test_an_epoch_that_a_loaded_state_had_finished_is_not_given_again():
    with Loader(ByBatch(8), 4) as loader:
        list(loader)
        loader.load_state_dict(loader.state_dict())
        found = []
        for epoch in (0, 1, 1, 0):
            loader.set_epoch(epoch)
            found.append([batch.epoch for batch in loader])
    assert found == [[], [1, 1], [1, 1], [0, 0]]


def test_a_dropped_loader_leaves_its_reader():
    left = threading.Event()

    class Closing(ByBatch):
        def __enter__(self):
            pass

        def __exit__(self, *error):
            left.set()

    list(Loader(Closing(8), 4))
    gc.collect()
    assert left.wait(30)


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shuffle": False}])
def test_it_resumes_from_every_position(options):
    check_resumes_everywhere(lambda: noisy(ByBatch(18), seed=3, **options))


def test_a_used_loader_takes_a_state_and_set_epoch_keeps_its_step():
    with noisy(ByBatch(20)) as loader:
        batches = iter(loader)
        next(batches)
        state = json.loads(json.dumps(loader.state_dict()))
        rest = [plain(batch) for batch in batches]
        list(loader)
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert epoch_of(loader) == rest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 1 and is now 0"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"samples": 21}, "samples was 21 and is now 20"),
        ({"order": "sequential"}, "order was 'sequential'"),
        ({"version": 2}, "has format 2, but is damaged"),
        ({"version": 3}, "has format 3.*upgrade"),
        ({"step": 5}, "an epoch has 5"),
        ({"epoch": -1}, "epoch must be at least 0"),
    ],
)
def test_another_loaders_state_is_refused(change, message):
    loader = Loader(ByBatch(20), 4)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


async def test_inside_trio_it_gives_the_same_epochs():
    with noisy(ByBatch(18)) as reference:
        expected = [epoch_of(reference) for _ in range(4)]
    loader = noisy(AsyncByBatch(18))
    async with loader.open() as batches:
        assert [[plain(x) async for x in batches] for _ in range(2)] == expected[:2]
        async for _ in batches:
            break
        state = loader.state_dict()
        assert [plain(x) async for x in batches] == expected[3]
        loader.load_state_dict(state)
        assert [plain(x) async for x in batches] == expected[2][1:]


@pytest.mark.parametrize(("memory", "most"), [(2**30, 40), (1, 5)])
async def test_reading_ahead_is_bounded(memory, most):
    reader = AsyncByBatch(10**6)
    async with Loader(reader, 10, memory=memory).open() as batches:
        await anext(batches)
        await trio.testing.wait_all_tasks_blocked(0.2)
    assert 10 < len(reader.asked) <= most * 10


def test_with_no_workers_everything_runs_on_this_thread_on_demand():
    threads = set()

    def note(batch):
        threads.add(threading.get_ident())
        return batch

    class Noting(ByBatch):
        def read(self, indices):
            return note(super().read(indices))

    reader = Noting(100)
    list(itertools.islice(Loader(reader, 4, transforms=[note], stages=[note], workers=0), 3))
    assert threads == {threading.get_ident()}
    assert len(reader.asked) == 12


def test_a_users_stages_get_one_batch_each_and_show_in_the_statistics():
    async def count(batch):
        return batch | {"rows": np.array(len(batch["labels"]))}

    with Loader(ByBatch(1002), 4, stages=[Stage(count, workers=3)]) as loader:
        assert [batch["rows"].item() for batch in loader] == [4] * 250 + [2]
    stages = loader.statistics().stages
    assert list(stages) == ["order", "read", "transform", "count", "transfer", "compute"]
    assert stages["compute"].samples == 1002


def test_a_stage_that_forgets_to_return_is_named():
    with pytest.raises(TypeError, match="the stage 'lambda' returned NoneType"):
        list(Loader(ByBatch(8), 4, stages=[lambda batch: None]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Loader(ByBatch(0), 4), "no samples"),
        (lambda: Loader(ByBatch(9), 0), "batch_size must be at least 1"),
        (lambda: Loader(ByBatch(3), 4, drop_last=True), "would drop all 3 samples"),
        (lambda: Loader(ByBatch, 4), "is not a reader"),
        (lambda: Loader("x.npy", 4), r"pass open_data\('x.npy'\)"),
        (lambda: Loader(ByBatch(9), 4, workers="many"), "must be a whole number"),
        (lambda: Loader(ByBatch(9), 4, workers={"decode": 2}), "not for 'decode'"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_stage_may_change_its_batch_before_a_retry_and_reuse_its_buffer():
    buffer, calls = np.zeros(4), itertools.count()

    def work(batch):
        batch["labels"] += 100
        if next(calls) == 0:
            raise OSError
        buffer[:] = batch["labels"]
        return {"labels": buffer}

    for batch in list(Loader(ByBatch(20), 4, stages=[Stage(work, retries=1)])):
        assert batch["labels"].tolist() == (batch.indices % 3 + 100).tolist()


def test_a_failing_transform_is_noted_with_its_own_batch():
    def picky(batch):
        assert 3001 not in batch["samples"]
        return batch

    with pytest.raises(AssertionError, match=r"picky, on epoch 0, step 750 \(samples 3000, 3001"):
        list(Loader(np.arange(4000), 4, shuffle=False, transforms=[picky]))
