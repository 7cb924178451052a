"""Sources with no length, in one process."""

import itertools
import json
import threading

import pytest
import torch
import trio.testing

from headrace.stages import Loader, transforms
from headrace.stages._internal import core_of
from headrace.store import DataStore
from headrace.trainer import Checkpoint, Model, Trainer
from support.loading import plain, worker_threads
from support.streams import AsyncCounter, Counter, Restarting, numbers


class Dataset(torch.utils.data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return ((torch.full((2,), float(i)), i) for i in range(5))


@pytest.mark.parametrize("workers", ["auto", 0])
@pytest.mark.parametrize("kind", [Counter, AsyncCounter])
def test_each_loop_is_a_pass_that_keeps_the_short_batch(kind, workers):
    before, loader = worker_threads(), Loader(kind(10), 4, workers=workers)
    for epoch in range(2):
        found = [(x.epoch, x.step, x.global_size, numbers(x)) for x in list(loader)]
        assert found == [(epoch, 0, 4, [0, 1, 2, 3]), (epoch, 1, 4, [4, 5, 6, 7]), (epoch, 2, 2, [8, 9])]
    assert worker_threads() <= before
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_generators_and_iterable_datasets_are_streams():
    assert [y.tolist() for _, y in Loader(Dataset(), 2)] == [[0, 1], [2, 3], [4]]
    assert list(Loader(iter("abcde"), 2, collate_fn="".join, drop_last=True)) == ["ab", "cd"]
    assert list(Loader(iter(()), 2)) == []


def test_a_batch_does_not_wait_for_the_next():
    taken = threading.Event()

    def steered():
        yield from (1, 2)
        assert taken.wait(30)
        yield 3

    assert [taken.set() or batch["samples"].tolist() for batch in Loader(steered(), 2)] == [[1, 2], [3]]


async def test_an_idle_consumer_holds_back_an_endless_source():
    source = AsyncCounter(10**9)
    async with Loader(source, 10).open() as batches:
        assert numbers(await anext(batches)) == list(range(10))
        await trio.testing.wait_all_tasks_blocked(0.3)
        assert 10 < source.done < 400


def test_the_shuffle_buffer_mixes_blocks_anew_in_each_epoch():
    loader = Loader(Counter(50), 5, shuffle_buffer=18)
    first, second = ([n for batch in loader for n in numbers(batch)] for _ in range(2))
    assert [sorted(first[start : start + 20]) for start in (0, 20, 40)] == [
        [*range(x, min(50, x + 20))] for x in (0, 20, 40)
    ]
    assert sorted(first) != first != second


@pytest.mark.parametrize("kind", [Counter, AsyncCounter, Restarting])
@pytest.mark.parametrize(("count", "buffer"), [(10, 0), (8, 0), (22, 8), (20, 8)])
def test_it_resumes_from_every_position(kind, count, buffer):
    def make():
        noise = transforms.PerSample(lambda sample, rng: sample | {"noise": rng.random()})
        return Loader(kind(count), 4, shuffle_buffer=buffer, transforms=[noise])

    loader, states, batches = make(), [], []
    for _ in range(2):
        for batch in loader:
            batches.append(plain(batch))
            states.append((len(batches), json.dumps(loader.state_dict())))
        states.append((len(batches), json.dumps(loader.state_dict())))
    for done, state in states:
        resumed = make()
        resumed.load_state_dict(state := json.loads(state))
        assert [plain(batch) for _ in range(state["epoch"], 2) for batch in resumed] == batches[done:]


def test_neither_a_peek_nor_a_break_loses_samples():
    loader = Loader(Counter(100), 4)
    assert numbers(loader.peek()) == numbers(loader.peek()) == [0, 1, 2, 3]
    assert [numbers(next(iter(loader))) for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_sources_error_arrives_as_itself():
    with pytest.raises(ZeroDivisionError, match="in the stage 'read'"):
        list(Loader((1 / x for x in (1, 0)), 1))


@pytest.mark.parametrize("option", [{"order": [0]}, {"store": DataStore()}, {"skip_bad": 1}])
def test_what_needs_a_length_is_refused(option):
    with pytest.raises(ValueError, match="needs a reader with a length"):
        Loader(itertools.count(), 2, **option)


def trained(source, run_dir, *limits):
    torch.manual_seed(0)
    net = torch.nn.Linear(2, 1)
    model = Model(
        net, lambda m, b: m(b["samples"]).square().mean(), optimizer=torch.optim.SGD(net.parameters(), 1e-4)
    )
    loaders = {"train": Loader(source, 4, shuffle_buffer=8), "validation": Loader(Counter(5), 4)}
    Trainer(loaders, run_dir=run_dir, accumulate=2, callbacks=[Checkpoint(steps=1)]).train(
        model, **dict(limits)
    )
    return net.weight


@pytest.mark.parametrize("kind", [Counter, Restarting])
def test_a_trainer_stopped_at_any_step_ends_as_an_unbroken_one(tmp_path, kind):
    expected = trained(kind(19), tmp_path / "whole", ("epochs", 2))
    for batches in range(1, 6):
        trained(kind(19), tmp_path / "parts", ("batches", batches))
    assert torch.equal(trained(kind(19), tmp_path / "parts", ("epochs", 2)), expected)
    lines = [json.loads(line) for line in (tmp_path / "parts/metrics.jsonl").read_text().splitlines()]
    assert [line["samples"] for line in lines] == [19, 5, 19, 5]


def test_a_used_up_generator_is_an_error_and_not_an_endless_run(tmp_path):
    with pytest.raises(ValueError, match="no samples for epoch 2"):
        trained(iter(Counter(8)), tmp_path, ("epochs", 2))


def test_a_state_that_takes_effect_late_survives_resuming_after_every_batch():
    state, found = None, []
    for _ in range(6):
        loader = Loader(Restarting(24), 4, shuffle_buffer=12)
        loader.load_state_dict(state or loader.state_dict())
        found += numbers(next(iter(loader)))
        state = loader.state_dict()
    assert sorted(found) == list(range(24))


@pytest.mark.parametrize("kind", [Counter, Restarting])
def test_short_loops_go_through_the_shuffle_buffer_and_beyond(kind):
    loader = Loader(kind(10**9), 4, shuffle_buffer=20)
    found = [numbers(batch) for _ in range(5) for batch in itertools.islice(loader, 2)]
    assert sorted(itertools.chain(*found)) == list(range(40))
    next(iter(loader)), next(batches := iter(loader))
    (resumed := Loader(kind(10**9), 4, shuffle_buffer=20)).load_state_dict(loader.state_dict())
    assert list(map(numbers, itertools.islice(resumed, 5))) == [numbers(next(batches)) for _ in range(5)]
    batches.close()


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return self.samples


@pytest.mark.parametrize("wrap", [iter, Wrapper])
def test_the_users_own_generator_outlives_a_break(wrap):
    loader = Loader(wrap(number for number in itertools.count()), 2)
    first, second = (next(iter(loader))["samples"].tolist() for _ in range(2))
    assert first == [0, 1] < second


def test_a_generator_made_for_the_loop_is_closed_at_a_break():
    closed = []

    class Source:
        def __iter__(self):
            try:
                yield from itertools.count()
            finally:
                closed.append(True)

    next(iter(Loader(Source(), 2)))
    assert closed == [True]


def test_a_draw_that_outlasts_a_break_ends_before_the_next_loop_begins(monkeypatch):
    monkeypatch.setattr("headrace.pipeline._threads.PATIENCE", 0)
    stuck, loaded, loaded_at = threading.Event(), threading.Event(), []

    class Slow(Counter):
        def __iter__(self):
            while True:
                if self.done == 5 and not stuck.is_set():
                    stuck.set()
                    loaded.wait(1)
                self.done += 1
                yield self.done - 1

        def load_state_dict(self, state):
            loaded_at.append(self.done)
            super().load_state_dict(state)
            loaded.set()

    loader = Loader(Slow(0), 4)
    for _ in loader:
        assert stuck.wait(30)
        break
    assert next(iter(loader))["samples"].tolist() == [4, 5, 6, 7]
    assert loaded_at == [6]


@pytest.mark.parametrize("kind", [Counter, AsyncCounter])
@pytest.mark.parametrize("begin", [Loader.peek, lambda loader: next(iter(loader))])
def test_a_later_loop_or_peek_ends_the_one_that_shares_its_place(kind, begin):
    with Loader(kind(1000), 4) as loader:
        next(earlier := iter(loader))
        assert numbers(begin(loader)) == [4, 5, 6, 7]
        with pytest.raises(RuntimeError, match="another loop or a peek"):
            next(earlier)


def test_loops_with_places_of_their_own_may_overlap():
    loader = Loader(Dataset(), 2)
    assert [(a[1].tolist(), b[1].tolist()) for a, b in zip(loader, loader, strict=True)][-1] == ([4], [4])


@pytest.mark.parametrize("device", [None, "meta"])
def test_a_peek_loses_nothing_of_a_generator_to_a_state_or_a_device(device):
    loader = Loader(iter(range(10)), 4)
    loader.peek()
    loader.load_state_dict(loader.state_dict())
    found = [x.batch for x in core_of(loader).deliveries(device and torch.device(device))]
    assert [(x.global_size, x["samples"].device.type) for x in found] == [
        (n, device or "cpu") for n in (4, 4, 2)
    ]


def test_a_trainer_gets_the_samples_that_a_peek_drew(tmp_path):
    (loader := Loader(iter(Counter(19)), 4)).peek()
    net = torch.nn.Linear(2, 1)
    model = Model(net, lambda m, b: m(b["samples"]).mean(), optimizer=torch.optim.SGD(net.parameters(), 0))
    Trainer({"train": loader}, run_dir=tmp_path).train(model, epochs=1)
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["samples"] == 19


def test_a_peek_at_a_streams_only_batch_keeps_it():
    (loader := Loader(iter(range(3)), 4)).peek()
    core_of(loader)._waiting._handoff._job.future.result(30)
    assert [batch["samples"].tolist() for batch in loader] == [[0, 1, 2]]


def test_a_used_up_generator_is_named_in_the_log(caplog):
    loader = Loader(iter(range(3)), 2)
    assert (len(list(loader)), caplog.text) == (2, "")
    assert list(loader) == []
    assert "can be read only once" in caplog.text


def test_evaluating_a_stream_with_no_samples_is_an_error():
    with pytest.raises(ValueError, match="'test' stream gave no samples"):
        Trainer({"test": Loader(iter(()), 2)}).evaluate(Model(torch.nn.Identity(), lambda module, batch: {}))
