"""Sources with no length."""

import copy
import itertools
import json
import pickle
import random
import sqlite3
import threading
from contextlib import closing

import numpy as np
import pytest
import torch
import trio.testing

from headrace.stages import Loader, transforms
from headrace.stages._internal import core_of
from headrace.store import DataStore
from headrace.trainer import Checkpoint, Model, Trainer
from support.loading import plain, worker_threads
from support.ranks import reports
from support.streams import AsyncCounter, Counter, Hub, Restarting, numbers

pytestmark = pytest.mark.long(engine="torch")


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
    assert [line["samples"] for line in lines] == [5, 5, 19, 5] * 2  # each call validates at its end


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
    assert (first, second) == ([0, 1], [2, 3])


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


def flat(batches):
    return [number for batch in batches for number in numbers(batch)]


def rows(count):
    return ({"samples": np.full(2, number, "f4")} for number in range(count))


class Queue:
    """Looks as if it started over, and does not."""

    def __init__(self, count):
        self.left = rows(count)

    def __iter__(self):
        for row in self.left:  # noqa: UP028
            yield row


class TorchQueue(Queue, torch.utils.data.IterableDataset):
    pass


class AsyncQueue(Queue):
    __iter__ = None

    async def __aiter__(self):
        for row in self.left:
            await trio.lowlevel.checkpoint()
            yield row


class Sensor(Queue):
    def __iter__(self):
        return self

    def __next__(self):
        return next(self.left)


class SafeQueue(Queue):
    thread_safe = True


STATELESS = [rows, Sensor, Queue, TorchQueue, AsyncQueue, SafeQueue]


@pytest.mark.parametrize("kind", STATELESS)
def test_a_break_loses_nothing_of_a_stream_without_a_state(kind):
    loader = Loader(kind(30), 4)
    assert [flat(itertools.islice(loader, 2)) for _ in range(5)] == [
        [*range(30)][first : first + 8] for first in range(0, 40, 8)
    ]


@pytest.mark.parametrize("kind", STATELESS)
async def test_nor_does_leaving_open(kind):
    loader, found = Loader(kind(30), 4), []
    for _ in range(3):
        async with loader.open() as batches:
            found += numbers(await anext(batches))
            await trio.testing.wait_all_tasks_blocked(0.05)
    assert found == list(range(12))


class Pile:
    def __init__(self, count):
        self.left = list(rows(count))

    def __iter__(self):
        while self.left:
            yield self.left.pop(0)


@pytest.mark.parametrize("count", [18, 50])
@pytest.mark.parametrize("kind", [*STATELESS, Pile])
def test_the_shuffle_buffer_of_a_stream_that_goes_on_outlives_a_break(kind, count):
    loader = Loader(kind(count), 4, shuffle_buffer=20)
    assert sorted(n for _ in range(7) for n in flat(itertools.islice(loader, 2))) == list(range(count))


def test_and_it_is_in_a_copy():
    first = numbers(next(iter(loader := Loader(Pile(30), 4, shuffle_buffer=20))))
    assert sorted(first + flat(pickle.loads(pickle.dumps(loader)))) == list(range(30))


def test_so_does_what_was_drawn_ahead_for_worker_processes():
    loader = Loader(Queue(60), 4, transforms=[lambda batch: batch], processes=1)
    assert flat(itertools.islice(loader, 2)) + flat(loader) == list(range(60))


@pytest.mark.parametrize("kind", STATELESS)
def test_and_an_evaluations_look_ahead(kind):
    seen = []
    model = Model(
        torch.nn.Identity(), lambda _, batch: seen.extend(numbers(batch)) or batch["samples"].mean()
    )
    trainer = Trainer({"test": Loader(kind(30), 4)})
    for _ in range(3):
        trainer.evaluate(model, batches=2)
    assert seen == list(range(24))


class Again:
    def __iter__(self):
        return rows(30)


class Reshuffled:
    def __iter__(self):
        random.shuffle(found := list(rows(30)))
        return iter(found)


class Jittered:
    def __iter__(self):
        return ({"samples": row["samples"] + random.random() / 2} for row in rows(30))


class TorchJittered(Jittered, torch.utils.data.IterableDataset):
    pass


class JitteredWithEpochs(Jittered):
    def set_epoch(self, epoch):
        pass


class SafeAgain(Again):
    thread_safe = True


@pytest.mark.parametrize("kind", [Again, SafeAgain, Reshuffled, TorchJittered, JitteredWithEpochs])
def test_a_stream_that_starts_over_has_each_sample_once_after_a_break(kind):
    loader = Loader(kind(), 4, shuffle_buffer=12)
    for _ in range(2):
        next(iter(loader))
        assert sorted(flat(loader)) == list(range(30))


def test_it_is_an_error_if_nothing_shows_which_of_the_two_a_stream_does():
    loader = Loader(Jittered(), 4, shuffle_buffer=12)
    assert sorted(flat(loader)) == sorted(flat(loader))
    next(iter(loader))
    with pytest.raises(ValueError, match=r"samples of Jittered had been drawn.*set_epoch.*iter\(stream\)"):
        next(iter(loader))


def test_a_generator_is_prefetched_and_its_samples_are_transformed_once():
    seen = threading.Event()

    def doubled(samples):
        for sample in samples:
            sample["samples"] *= 2
        if samples[0]["samples"][0] == 8:
            seen.set()
        return [int(sample["samples"][0]) for sample in samples]

    loader = Loader(rows(8), 2, collate_fn=doubled)
    for _ in loader:
        assert seen.wait(30)
        break
    assert list(loader) == [[4, 6], [8, 10], [12, 14]]


def test_an_error_that_was_prefetched_is_not_lost_at_a_break():
    failing = threading.Event()

    def samples():
        yield from rows(6)
        failing.set()
        raise OSError("the sensor is gone")

    loader, found = Loader(samples(), 2), []
    for _ in loader:
        assert failing.wait(30)
        break
    with pytest.raises(OSError, match="the sensor is gone"):
        found.extend(map(numbers, loader))
    assert found == [[2, 3], [4, 5]]


def test_an_iterator_that_starts_over_gets_nothing_from_the_loop_before():
    class Rewinding(Sensor):
        def __iter__(self):
            self.left = rows(20)
            return self

    loader = Loader(Rewinding(0), 4, shuffle_buffer=8)
    next(iter(loader))
    assert sorted(flat(loader)) == list(range(20))


@pytest.mark.parametrize("kind", STATELESS)
def test_a_trainer_that_stops_and_goes_on_loses_nothing(kind):
    seen, net = [], torch.nn.Linear(2, 1)

    def step(module, batch):
        seen.extend(numbers(batch))
        return module(batch["samples"]).mean()

    model = Model(net, step, optimizer=torch.optim.SGD(net.parameters(), 0))
    trainer = Trainer({"train": Loader(kind(30), 4, shuffle_buffer=12)})
    for limit in ({"batches": 1}, {"batches": 3}, {"epochs": 1}):
        trainer.train(model, **limit)
    assert sorted(seen) == list(range(30))


def test_a_stream_that_is_thread_safe_runs_ahead_on_a_thread():
    ahead = threading.Event()

    class Safe(torch.utils.data.IterableDataset):
        thread_safe = True

        def __iter__(self):
            yield from range(4)
            ahead.set()

    assert [ahead.wait(30) for _ in Loader(Safe(), 2)] == [True, True]


def test_a_sample_that_it_was_waiting_for_at_a_break_comes_next():
    waiting, arrived = threading.Event(), threading.Event()

    def feed():
        yield from range(2)
        waiting.set()
        arrived.wait(30)
        yield from range(2, 6)

    class Live:
        thread_safe, left = True, feed()

        def __iter__(self):
            return map(int, self.left)

    loader = Loader(Live(), 2)
    for _ in loader:
        assert waiting.wait(30)
        break
    threading.Timer(0.2, arrived.set).start()
    assert [batch["samples"].tolist() for batch in loader] == [[2, 3], [4, 5]]


def test_the_verdict_says_when_a_stream_is_not_prefetched():
    loader = Loader(Queue(400), 2)
    list(loader)
    assert "nothing is prefetched" in loader.statistics().advice


def epoch_of_hub(epoch):
    (hub := Hub(10)).set_epoch(epoch)
    return [int(sample["samples"][0]) for sample in hub]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_stream_is_told_each_epoch(by_hand):
    loader = Loader(hub := Hub(10), 4)
    for epoch in range(3):
        if by_hand:
            hub.set_epoch(epoch)
        assert flat(loader) == epoch_of_hub(epoch)


def test_a_stream_with_epochs_begins_anew_after_a_break():
    next(iter(loader := Loader(Hub(10), 2, shuffle_buffer=6)))
    assert sorted(flat(loader)) == list(range(10))


class Noisy(torch.utils.data.IterableDataset):
    def __init__(self, count=10):
        self.count, self.done, self.own = count, 0, np.random.default_rng()

    def __iter__(self):
        while self.done < self.count:
            self.done += 1
            yield np.array([random.random(), np.random.rand(), torch.rand(()).item(), self.own.random()])
        self.done = 0


class NoisyWithState(Noisy):
    state_dict, load_state_dict = Counter.state_dict, Counter.load_state_dict


class Replaying(torch.utils.data.IterableDataset):
    """Resumes by drawing its epoch again, from the generator's state at the start."""

    def __init__(self):
        self.own, self.skip = np.random.default_rng(0), 0
        self.start, self.done = self.own.bit_generator.state, 0

    def __iter__(self):
        self.start, skip, self.skip = self.own.bit_generator.state, self.skip, 0
        for self.done in range(1, 11):
            if (value := self.own.random()) and self.done > skip:
                yield value
        self.start, self.done = self.own.bit_generator.state, 0

    def state_dict(self):
        return {"start": self.start, "done": self.done}

    def load_state_dict(self, state):
        self.own.bit_generator.state, self.skip = state["start"], state["done"]


@pytest.mark.parametrize("buffer", [0, 8])
@pytest.mark.parametrize(
    "make", [lambda: Hub(10), lambda: Hub(8), lambda: Hub(10, forgets_epoch=True), NoisyWithState, Replaying]
)
def test_a_torch_dataset_resumes_bit_for_bit_and_later_epochs_are_whole(make, buffer):
    def loader_of():
        noise = transforms.PerSample(lambda sample, _: {"samples": sample["samples"] + random.random()})
        return Loader(make(), 4, shuffle_buffer=buffer, transforms=[noise])

    loader, states, batches = loader_of(), [], []
    for _ in range(3):
        for batch in loader:
            batches.append(plain(batch))
            states.append((len(batches), loader.state_dict()))
        states.append((len(batches), loader.state_dict()))
    for done, state in states:
        (resumed := loader_of()).load_state_dict(state)
        assert [plain(batch) for _ in range(state["epoch"], 3) for batch in resumed] == batches[done:]


@pytest.mark.parametrize("kind", [Noisy, NoisyWithState])
def test_draws_differ_repeat_and_leave_the_loops_generators_alone(kind):
    def draws(**options):
        loader = Loader(kind(), 4, **options)
        return torch.cat([batch["samples"] for _ in range(2) for batch in loader]).flatten().tolist()

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, first = states(), draws()
    assert states() == before
    assert len({*first, *draws(seed=1)}) == 160
    assert first == draws() == draws(workers=0)


@pytest.mark.parametrize("state", [False, True])
def test_a_dataset_that_seeds_itself_gets_its_own_draws(state):
    class Fixed(torch.utils.data.IterableDataset):
        own = random.Random()

        def __iter__(self):
            torch.manual_seed(3)
            self.own.seed(4)
            return (np.array([torch.rand(()).item(), self.own.random()]) for _ in range(10))

    if state:
        Fixed.state_dict, Fixed.load_state_dict = lambda _: {}, lambda *_: None
    expected, loader = np.stack(list(Fixed())).tolist(), Loader(Fixed(), 4)
    assert [torch.cat([x["samples"] for x in loader]).tolist() for _ in range(2)] == [expected] * 2


def test_a_torch_dataset_may_use_a_connection_of_the_loops_thread():
    events = []

    class Table(torch.utils.data.IterableDataset):
        def __iter__(self):
            with closing(connection.execute("VALUES (0), (1), (2), (3), (4)")) as cursor:
                for (number,) in cursor:
                    yield number

    def collate(samples):
        events.append("collate")
        return connection.execute("SELECT ?", [sum(samples)]).fetchone()[0]

    with closing(sqlite3.connect(":memory:")) as connection:
        loader = Loader(Table(), 2, collate_fn=collate)
        assert next(iter(loader)) == 1
        assert [events.append("step") or total for total in loader] == [1, 5, 4]
    assert events == ["collate", *["collate", "step"] * 3]


def test_a_torch_dataset_is_entered_on_the_loops_thread_and_sees_changes_at_once():
    class Steered(torch.utils.data.IterableDataset):
        value, threads = 0, ()

        def __enter__(self):
            self.threads += (threading.get_ident(),)

        def __exit__(self, *error):
            self.threads += (threading.get_ident(),)

        def __iter__(self):
            assert torch.utils.data.get_worker_info() is None
            return (self.value for _ in range(3))

    loader, found = Loader(dataset := Steered(), 1), []
    for _ in range(2):
        for batch in loader:
            found.append(batch["samples"].item())
            dataset.value += 1
    assert (found, dataset.threads) == (list(range(6)), (threading.get_ident(),) * 4)


@pytest.mark.parametrize("kind", [Counter, Restarting, Hub])
def test_seeking_an_epoch_begins_it_at_its_start(kind):
    loader = Loader(kind(10), 4, shuffle_buffer=8)
    epochs = [flat(loader) for _ in range(2)]
    for epoch in (1, 0, 0):
        next(iter(loader))
        loader.seek(epoch, 0)
        state = loader.state_dict()
        (resumed := Loader(kind(10), 4, shuffle_buffer=8)).load_state_dict(state)
        assert flat(loader) == flat(resumed) == epochs[epoch]
    with pytest.raises(ValueError, match="a stream cannot be entered"):
        loader.seek(0, 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
@pytest.mark.parametrize("kind", [Counter, Restarting, Hub])
@pytest.mark.parametrize("use", [Loader.peek, lambda loader: next(iter(loader)), list])
def test_a_copy_goes_on_as_the_original_does(clone, kind, use):
    with Loader(kind(22), 4, shuffle_buffer=8) as loader:
        use(loader)
        other = clone(loader)
        assert [flat(other), flat(other)] == [flat(loader), flat(loader)]
    other.seek(0, 0)
    assert sorted(flat(other)) == list(range(22))


def test_a_copy_has_what_was_prefetched_from_an_iterator():
    next(iter(loader := Loader(iter(range(6)), 2, collate_fn=list)))
    assert list(copy.deepcopy(loader)) == list(loader) == [[2, 3], [4, 5]]


@pytest.mark.parametrize("option", ["yes", "workers"])
def test_a_way_of_sharing_that_cannot_be_is_refused(option):
    with pytest.raises(ValueError, match=f"same_stream=.{option}. is"):
        Loader(rows(4), 2, same_stream=option)


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory, engine):
    """What each check of `support.stream_jobs` gave, on each of 2 ranks."""
    program = "from support.stream_jobs import everything; report(everything())"
    first, second = reports(2, program, tmp_path_factory.mktemp("ranks"), engine=engine)
    return {name: (first[name], second[name]) for name in first}


def by_case(found):
    return {name: [own[name] for own in found] for name in found[0]}


def test_ranks_get_each_sample_once_however_the_dataset_divides_itself(on_ranks):
    for name, (first, second) in by_case(on_ranks["divided"]).items():
        assert isinstance(first, list), (name, first)
        assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [[*range(21)]] * len(first), (
            name
        )


def test_ranks_that_are_workers_read_only_their_part_and_draw_apart(on_ranks):
    first, second = on_ranks["as_workers"]
    assert len({*first["draws"], *second["draws"]}) == 21
    assert first["outside"] == second["outside"] == [None]
    assert (first["read"], second["read"]) == (11, 10)


def test_the_same_stream_on_all_ranks_is_refused_before_any_batch(on_ranks):
    for name, errors in by_case(on_ranks["refused"]).items():
        assert errors[0] == errors[1], name
        assert 'duplicates. Give each rank its own stream, or pass same_stream="share"' in errors[0], name


def test_streams_that_only_resemble_each_other_and_accepted_ones_pass(on_ranks):
    assert on_ranks["passed"][0] == on_ranks["passed"][1] == dict.fromkeys(on_ranks["passed"][0], 21)


def test_ranks_that_share_a_stream_get_the_batches_of_one_process(on_ranks):
    alone = [numbers(batch) for batch in Loader(Counter(21), 5, shuffle_buffer=8)]
    for name, shares in by_case(on_ranks["shared"]).items():
        assert shares == [[batch[rank::2] for batch in alone] for rank in range(2)], name


def test_shared_streams_resume_from_every_position(on_ranks):
    for name, (first, second) in by_case(on_ranks["resumed"]).items():
        assert first["rests"] == [first["batches"][done:] for done in range(1, 11)], name
        assert second["rests"] == [second["batches"][done:] for done in range(1, 11)], name
    first, second = by_case(on_ranks["resumed"])["share"]
    (alone := Loader(Counter(21), 5, shuffle_buffer=8, same_stream="share")).load_state_dict(first["state"])
    assert sorted(flat(alone)) == sorted(itertools.chain(*first["batches"][1:5], *second["batches"][1:5]))
    with pytest.raises(
        ValueError, match="each rank keeps its share of one stream, and now each rank has its"
    ):
        Loader(Counter(21), 5, shuffle_buffer=8).load_state_dict(first["state"])


def test_what_cannot_be_shared_safely_is_an_error_on_all_ranks(on_ranks):
    first, second = on_ranks["unsafe"]
    assert first == second
    assert "begins with other samples on each rank" in first["differing"]
    assert "has other samples in batch 2" in first["parting"]
    assert 'Pass same_stream="workers" if they have' in first["unseeded"]
    assert 'Pass same_stream="workers" if they have' in first["tagged"]
