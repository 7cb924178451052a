"""A dataset that is right in a plain loop is right with a loader's default settings."""

import asyncio
import functools
import multiprocessing
import os
import random
import shelve
import socket
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tensorstore
import torch

from headrace.stages import Loader
from support import ranks, warm
from support.processes import children

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux")

SIZE = 96
SETTING = 0
MODULES_GENERATOR = np.random.default_rng()


class Rows(torch.utils.data.Dataset):
    """Sample i is `get(self, i)`, with i and the process that read it."""

    def __init__(self, get, size=SIZE, first=0, **attributes):
        self.get, self.size, self.first = get, size, first
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.get(self, index), self.first + index, os.getpid()


def epoch(loader):
    """The values by index, and whether workers read them all."""
    values, indices, pids = (torch.cat(column).tolist() for column in zip(*loader, strict=True))
    assert sorted(indices) == list(range(len(loader.dataset)))
    return [value for _, value in sorted(zip(indices, values, strict=True))], os.getpid() not in pids


@pytest.fixture(autouse=True)
def leaves_no_process():
    warm.server_address()
    before = children()
    yield
    assert children() <= before


def from_file(folder, stack, buffering=0):
    np.arange(SIZE, dtype="i8").tofile(folder / "rows")

    def get(self, index):
        self.file.seek(8 * index)
        os.sched_yield()
        return int.from_bytes(self.file.read(8), "little")

    return Rows(get, file=stack.enter_context((folder / "rows").open("rb", buffering=buffering)))


def from_buffered_file(folder, stack):
    return from_file(folder, stack, buffering=64)


def from_hdf5(folder, stack):
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.arange(SIZE), chunks=(4,), compression="gzip")
    return Rows(lambda self, i: self.file["x"][i], file=stack.enter_context(h5py.File(folder / "rows.h5")))


def from_sqlite(folder, stack):
    db = stack.enter_context(closing(sqlite3.connect(folder / "rows.db")))
    db.execute("create table rows (x)")
    db.executemany("insert into rows values (?)", [(x,) for x in range(SIZE)])
    db.commit()
    return Rows(lambda _, i: db.execute("select x from rows where rowid = ?", (i + 1,)).fetchone()[0])


def from_a_file_that_is_appended_to(folder, stack):
    dataset = from_file(folder, stack)
    dataset.file = stack.enter_context((folder / "rows").open("a+b", buffering=0))
    return dataset


def behind_a_busy_lock(folder, stack):
    def keep_busy():
        while not done.is_set():
            with lock:
                time.sleep(0.01)
            time.sleep(0.001)

    def get(_, index):
        with lock:
            return index

    lock, done = threading.Lock(), threading.Event()
    threading.Thread(target=keep_busy).start()
    stack.callback(done.set)
    return Rows(get)


def with_scratch(folder, stack):
    def get(self, index):
        self.current = index
        os.sched_yield()
        return self.current

    return Rows(get)


@pytest.mark.parametrize(
    "make",
    [
        from_file,
        from_buffered_file,
        from_a_file_that_is_appended_to,
        from_hdf5,
        from_sqlite,
        behind_a_busy_lock,
        with_scratch,
    ],
)
def test_handles_that_are_open_already_give_the_right_rows_in_workers(make, tmp_path):
    with ExitStack() as stack:
        dataset = make(tmp_path, stack)
        assert dataset[5][0] == 5
        assert epoch(Loader(dataset, 4)) == (list(range(SIZE)), True)
        assert [dataset[index][0] for index in (6, 90)] == [6, 90]


def over_a_connection(folder, stack, hidden=False):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    threading.Thread(target=lambda: [theirs.send(x) for x in iter(lambda: theirs.recv(1), b"\xff")]).start()
    stack.callback(ours.send, b"\xff")
    if hidden:  # as a client written in C holds it
        number = ours.fileno()
        return Rows(lambda _, i: os.write(number, bytes([i])) and os.read(number, 1)[0])
    return Rows(lambda self, i: self.server.send(bytes([i])) and self.server.recv(1)[0], server=ours)


def over_a_hidden_connection(folder, stack):
    return over_a_connection(folder, stack, hidden=True)


def swallowing_its_errors(folder, stack):
    def get(self, index):
        try:
            return ask(self, index)
        except OSError:
            return -1

    ask = over_a_hidden_connection(folder, stack).get
    return Rows(get)


def with_a_pool(folder, stack):
    return Rows(
        lambda self, i: self.pool.submit(int, i).result(), pool=stack.enter_context(ThreadPoolExecutor(1))
    )


def with_a_scratch_file(folder, stack):
    def get(self, index):
        os.pwrite(self.file.fileno(), bytes([index]), 0)
        return os.pread(self.file.fileno(), 1, 0)[0]

    return Rows(get, file=stack.enter_context((folder / "scratch").open("w+b")))


def with_an_hdf5_cache(folder, stack):
    def get(self, index):
        return self.cache.require_dataset(str(index), (), "i8", data=index)[()]

    return Rows(get, cache=stack.enter_context(h5py.File(folder / "cache.h5", "a")))


def with_a_shelf(folder, stack):
    return Rows(
        lambda self, i: self.cache.setdefault(str(i), i),
        cache=stack.enter_context(shelve.open(folder / "cache")),
    )


def from_tensorstore(folder, stack):
    return Rows(lambda self, i: int(self.rows[i].read().result()), rows=tensorstore.array(np.arange(SIZE)))


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (over_a_connection, "Rows.server is a connection"),
        (over_a_hidden_connection, "uses a connection that was open before"),
        (swallowing_its_errors, "uses a connection that was open before"),
        (with_a_pool, "Rows.pool is a thread or a pool"),
        (with_a_scratch_file, "Rows.file is a file that is open for writing"),
        (with_an_hdf5_cache, "Rows.cache is a file that is open for writing"),
        (with_a_shelf, "Rows.cache is a file that is open for writing"),
        (from_tensorstore, "Rows.rows is TensorStore's"),
    ],
)
def test_what_cannot_be_forked_works_on_the_loops_thread_and_the_verdict_says_why(make, why, tmp_path):
    with ExitStack() as stack:
        dataset = make(tmp_path, stack)
        get, dataset.get = dataset.get, lambda self, index: time.sleep(0.005) or get(self, index)
        assert epoch(loader := Loader(dataset, 2)) == (list(range(SIZE)), False)
    assert why in loader.statistics().advice


def test_what_workers_log_arrives_whole_and_once(tmp_path):
    def get(self, index):
        self.log.write(f"{index}\n")
        self.queue.put(index)
        return index

    with (tmp_path / "log").open("a") as log, closing(multiprocessing.Queue()) as queue:
        log.write("header\n")
        assert epoch(Loader(Rows(get, log=log, queue=queue), 4))[1]
        assert sorted(queue.get(timeout=30) for _ in range(SIZE)) == list(range(SIZE))
    assert sorted((tmp_path / "log").read_text().split()) == sorted(["header", *map(str, range(SIZE))])


def test_samples_that_cannot_be_pickled_arrive_all_the_same():
    loader = Loader(Rows(lambda _, index: lambda: index), 8, collate_fn=lambda rows: [row[0] for row in rows])
    assert sorted(function() for batch in loader for function in batch) == list(range(SIZE))


def test_an_error_in_the_first_batch_is_raised_with_its_sample():
    with pytest.raises(ZeroDivisionError, match=r"sample 1 \(Rows\)"):
        list(Loader(Rows(lambda _, index: 1 / (index - 1)), 4, shuffle=False))


def made_on_first_use(self, index):
    self.rng = getattr(self, "rng", None) or np.random.default_rng(0)
    return self.rng.random()


def in_parts():
    parts = [Rows(made_on_first_use, 4, first=4 * n, rng=np.random.default_rng(0)) for n in range(SIZE // 4)]
    return torch.utils.data.ConcatDataset(parts)


def rarely(self, index):
    return random.random() if index % 40 == 39 else -1 - index - torch.rand(1, dtype=torch.float64).item()


DRAWS = {
    "random": lambda: Rows(lambda *_: random.gauss()),
    "numpy": lambda: Rows(lambda *_: np.random.randn()),
    "torch": lambda: Rows(lambda *_: torch.rand(1, dtype=torch.float64).item()),
    "its Random": lambda: Rows(lambda self, _: self.rng.random(), rng=random.Random()),
    "its RandomState": lambda: Rows(
        lambda self, _: self.parts[0]["rng"].randn(), parts=[{"rng": np.random.RandomState(1)}]
    ),
    "its Generator": lambda: Rows(lambda self, _: self.draw(), draw=np.random.default_rng().random),
    "its torch one": lambda: Rows(
        lambda self, _: torch.rand(1, dtype=torch.float64, generator=self.rng).item(), rng=torch.Generator()
    ),
    "its module's": lambda: Rows(lambda *_: MODULES_GENERATOR.random()),
    "made on first use": lambda: Rows(made_on_first_use),
    "cached": lambda: Rows(
        lambda self, _: self.rng().random(), rng=functools.cache(lambda: random.Random(0))
    ),
    "past annotations": lambda: Rows(
        lambda self, _: self.steps[0].rng.random(),
        notes=[[{"box": [n]} for n in range(100)] for _ in range(600)],
        steps=[Rows(None, rng=random.Random(0))],
    ),
    "one for each part": in_parts,
    "rarely": lambda: Rows(rarely),
}


def generator_states():
    states = (
        random.getstate(),
        np.random.get_state()[1:],
        torch.get_rng_state(),
        MODULES_GENERATOR.bit_generator.state,
    )
    return repr([[x.tolist() if hasattr(x, "tolist") else x for x in state] for state in states[:3]]), states[
        3
    ]


@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
def test_draws_depend_only_on_the_seed_the_epoch_and_the_position(make):
    def two_epochs(batch_size, **options):
        loader = Loader(make(), batch_size, **options)
        return epoch(loader)[0] + epoch(loader)[0]

    before, drawn = generator_states(), two_epochs(8)
    assert len(set(drawn)) == 2 * SIZE
    assert drawn == two_epochs(5, processes=0) == two_epochs(SIZE, processes=3) == two_epochs(8, workers=0)
    assert set(drawn).isdisjoint(two_epochs(8, processes=0, seed=1))
    assert generator_states() == before
    (resumed := Loader(make(), 8)).seek(1, 5)
    values, indices, _ = next(iter(resumed))
    assert values.tolist() == [drawn[SIZE + index] for index in indices]


@pytest.mark.parametrize(("count", "hold"), [(100, dict), (2100, SimpleNamespace)])
def test_each_item_of_a_long_list_may_have_a_generator(count, hold):
    def get(self, index):
        item = self.items[-1 - index]
        return getattr(item, "__dict__", item)["rng"].random()

    loader = Loader(Rows(get, 4, items=[hold(rng=random.Random(n)) for n in range(count)]), 2, processes=1)
    assert len({*epoch(loader)[0], *epoch(loader)[0]}) == 8


def test_a_collate_fn_over_tensors_draws_by_the_step_and_spares_the_training_thread():
    def drawn():
        dataset = torch.utils.data.TensorDataset(torch.arange(16))
        return list(Loader(dataset, 4, collate_fn=lambda rows: torch.rand(1).item()))

    before = generator_states()
    assert len(set(first := drawn())) == 4
    assert (drawn(), generator_states()) == (first, before)


@pytest.mark.parametrize("options", [{}, {"processes": 0}, {"processes": 2}])
def test_a_change_between_epochs_holds_from_the_next_loops_first_batch(options, monkeypatch):
    dataset = Rows(
        lambda self, index: self.values[index] * self.scale + SETTING, values=np.arange(200), scale=1
    )
    loader = Loader(dataset, 4, **options)
    assert epoch(loader)[0] == list(range(SIZE))
    dataset.scale = 2
    dataset.values += 1
    monkeypatch.setitem(globals(), "SETTING", -2)
    assert epoch(loader)[0] == list(range(0, 2 * SIZE, 2))
    for dataset.size in (200, 7):
        assert len(loader) == -(-dataset.size // 4)
        assert epoch(loader)[0] == list(range(0, 2 * dataset.size, 2))


@pytest.mark.parametrize("kind", ["array", "read", "transform"])
def test_so_does_one_to_an_array_a_reader_or_a_transform(kind):
    values = np.zeros(64)

    class Reader:
        def __len__(self):
            return 64

        def read(self, indices):
            return {"samples": values[indices]}

    data = {"array": values, "read": Reader(), "transform": np.zeros(64)}[kind]
    transforms = [lambda batch: {"samples": batch["samples"] + values[0]}] * (kind == "transform")
    with Loader(data, 4, transforms=transforms) as loader:
        for number in range(20):
            assert {value for batch in loader for value in batch["samples"].tolist()} == {number}
            values += 1


def test_a_dataset_that_its_exit_would_destroy_is_not_entered():
    class Closing(Rows):
        def __enter__(self):
            return self

        def __exit__(self, *error):
            del self.get

    loader = Loader(Closing(lambda _, index: index), 8, processes=0)
    assert epoch(loader) == epoch(loader)


def test_a_worker_that_dies_is_named_with_its_sample():
    with pytest.raises(
        RuntimeError, match=r"worker process \d \(pid \d+\) exited with status 3 .* sample 2\."
    ):
        list(Loader(Rows(lambda _, index: os._exit(3) if index == 2 else 0), 4, shuffle=False))


def test_a_time_out_ends_a_call_on_the_loops_own_thread_too():
    stuck = Rows(lambda _, index: threading.Event().wait(100 * (index == 9)))
    for options in ({}, {"processes": 0}):
        with pytest.raises(TimeoutError, match="Rows did not return sample 9"):
            list(Loader(stuck, 4, timeout=0.2, shuffle=False, **options))


def test_it_works_in_a_notebooks_loop_and_on_its_threads():
    async def cell():
        loader = Loader(Rows(lambda _, index: index), 4, processes=2)
        batches = iter(loader)
        with ThreadPoolExecutor(1) as pool:  # the thread that forks the workers ends first
            await asyncio.get_running_loop().run_in_executor(pool, next, batches)
        return 1 + len(list(batches)), epoch(loader)

    assert asyncio.run(cell()) == (SIZE // 4, (list(range(SIZE)), True))


def test_a_loop_that_is_used_in_a_forked_child_raises_there_and_goes_on_here():
    program = """
    import os, numpy
    from headrace.stages import Loader
    batches = iter(Loader(numpy.zeros(100_000), 8))
    next(batches)
    if not (child := os.fork()):
        try:
            list(batches)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(child, 0)
    print(len(list(batches)))
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)]
    error, count = subprocess.check_output(command, text=True, timeout=100).splitlines()
    assert ("began before the process was forked" in error, count) == (True, "12499")


def test_draws_are_the_same_on_any_number_of_ranks(tmp_path, engine):
    program = """
    import os, random
    from headrace.stages import Loader
    class Noise:
        def __len__(self):
            return 21
        def __getitem__(self, index):
            return index, random.random(), os.getpid()
    rows = [row for batch in Loader(Noise(), 4) for row in zip(*(x.tolist() for x in batch))]
    assert os.getpid() not in [pid for *_, pid in rows]
    report([row[:2] for row in rows])
    """
    (alone,), (first, second) = (ranks.reports(count, program, tmp_path, engine=engine) for count in (1, 2))
    assert sorted(first + second) == sorted(alone)
    assert len(alone) == 21
