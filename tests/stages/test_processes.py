"""A set number of worker processes: what they do, how they fail, and that they go."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import threading
from collections import namedtuple
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from headrace.stages import Loader, concat, merge, subset, windows
from headrace.stages import transforms as T
from headrace.store import DataStore
from headrace.trainer import Trainer
from support.loading import AsyncBySample, ByBatch, BySample, plain
from support.processes import children, shared_memory
from support.training import hooks, make_model, read_log, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests look into /proc")


@pytest.fixture(autouse=True)
def leaves_nothing():
    Loader(BySample(1), 1).peek()  # Trio's loop has sockets
    before = children(), shared_memory()
    yield
    assert children() <= before[0]
    assert set(shared_memory()) <= set(before[1])


def draws():
    return [random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()]


class Noise:
    def __init__(self, size, field="noise"):
        self.size, self.field = size, field

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {self.field: np.array(draws()), f"{self.field} pid": os.getpid()}


class Logged(BySample):
    def __init__(self, size, folder):
        super().__init__(size)
        self.folder = folder

    def __enter__(self):
        self.log = (self.folder / str(os.getpid())).open("w")

    def __exit__(self, *error):
        with self.log:
            self.log.write("left")

    def __getitem__(self, index):
        assert not self.log.closed
        return super().__getitem__(index)


def by_position(batches, field):
    return np.concatenate([batch[field].numpy() for batch in batches])


def test_batches_are_those_of_no_workers_and_draws_depend_only_on_the_position(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "images.npy", rng.integers(0, 256, (61, 3, 64, 64), np.uint8))
    images = np.load(tmp_path / "images.npy", mmap_mode="r")[1:, ::-1]
    (logs := tmp_path / "logs").mkdir()

    class Pictures:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return {"image": torch.from_numpy(images[index].copy()), "text": f"№{index}"}

    def make(batch_size, **options):
        series = windows(Noise(61, "series"), {"now": [0], "next": [1]}, field="series")
        joined = merge(
            concat(Logged(20, logs), ByBatch(40)),
            Pictures(),
            concat(Noise(25), Noise(35)),
            Noise(60, "other"),
            series,
        )
        transforms = [
            T.RandomCrop(60, fields="image"),
            T.ToFloat(fields="image"),
            T.PerSample(lambda sample, rng: sample | {"own": rng.random(), "drawn": np.array(draws())}),
        ]
        return Loader(subset(joined, count=50), batch_size, seed=3, transforms=transforms, **options)

    with make(8, processes=2) as loader:
        first, second = list(loader), list(loader)
        assert loader.statistics().stages["read"].cpu_seconds > 0
    pids = set(by_position(first + second, "noise pid").tolist())
    assert os.getpid() not in pids
    assert [(logs / str(pid)).read_text() for pid in pids] == ["left"] * len(pids)

    with make(8, processes=0) as loader:
        for ours, theirs in zip(first + second, [*loader, *loader], strict=True):
            assert (ours.indices.tolist(), ours["text"]) == (theirs.indices.tolist(), theirs["text"])
            for field in ("image", "samples", "labels", "own", "noise", "other", "drawn", "now"):
                torch.testing.assert_close(ours[field], theirs[field], rtol=0, atol=0)

    # Other batches on another number of processes, from the middle of an epoch.
    loader = make(5, processes=1)
    loader.load_state_dict(loader.state_dict() | {"epoch": 1, "step": 2})
    resumed = list(loader)
    for field in ("noise", "other", "drawn", "now", "next"):
        assert np.array_equal(by_position(resumed, field), by_position(second, field)[10:])
    values = [by_position(first + second, field) for field in ("noise", "other", "drawn", "now")]
    assert len(np.unique(np.concatenate(values, axis=None).round(9))) == 4 * 100 * 3


def test_large_batches_that_are_kept_hold_no_descriptor_and_are_freed_when_dropped():
    class Large(BySample):
        def __getitem__(self, index):
            return torch.full((2**20,), index + 0.0)

    def mapped():
        return Path("/proc/self/maps").read_text().count("/memfd:headrace")

    before = shared_memory(), mapped()
    kept = [batch["samples"][:, -2:] for batch in Loader(Large(12), 2, shuffle=False, processes=2)]
    kept[0] += 100
    assert torch.cat(kept)[:, 1].tolist() == [100, 101, *range(2, 12)]
    assert (shared_memory(), mapped()) == (before[0], before[1] + 6)
    del kept
    gc.collect()
    assert mapped() == before[1]


class Odd(Exception):
    def __init__(self, index, reason):
        super().__init__(f"{reason} at {index}")
        self.index = index


class Faulty(BySample):
    def __getitem__(self, index):
        if index == 7:
            raise Odd(index, "torn")
        return super().__getitem__(index)


def test_errors_arrive_as_themselves_and_a_death_is_named():
    Pair = namedtuple("Pair", "halves last")

    def collate(samples):
        if samples[0]["samples"][0] == 12:
            return threading.Lock()
        halves = torch.tensor([x["samples"].tolist() for x in samples], dtype=torch.bfloat16)
        return Pair(halves, torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last))

    class Fatal(Faulty):
        def __getitem__(self, index):
            if index == 18:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    def peek_at(step):
        loader.load_state_dict(loader.state_dict() | {"step": step})
        return loader.peek()

    loader = Loader(Fatal(20), 4, shuffle=False, collate_fn=collate, processes=1)
    with loader:
        batch = peek_at(0)
        assert type(batch) is Pair
        assert (batch.halves.dtype, batch.halves[:, 1].tolist()) == (torch.bfloat16, [0.5, 1.5, 2.5, 3.5])
        assert batch.last.is_contiguous(memory_format=torch.channels_last)
        with pytest.raises(Odd, match=r"(?s)torn at 7.*sample 7 \(Fatal\).*in __getitem__.*raise Odd") as odd:
            peek_at(1)
        assert odd.value.index == 7
        assert peek_at(3).acquire()
        death = r"worker process 1 \(pid \d+\) was killed by SIGKILL .*16, 17, 18, 19.*reading sample 18"
        with pytest.raises(RuntimeError, match=death):
            peek_at(4)


def test_a_dataset_as_users_write_it_and_a_worker_that_exits(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.arange(8) * 10

    class Lazy(torch.utils.data.Dataset):
        def __init__(self):
            self.file, self.windows = None, torch.arange(10**6).unfold(0, 10**5, 1)  # 720 GB if copied

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.file = self.file or h5py.File(tmp_path / "data.h5")
            if index == 5:
                print("last words")
                os._exit(0)
            return self.file["x"][index], self.windows[index, -1]

    loader = Loader(dataset := Lazy(), 2, shuffle=False, processes=1)
    dataset[0]
    with dataset.file:
        assert loader.peek()[0].tolist() == [0, 10]
    dataset.file = None
    assert [x.tolist() for x in loader.peek()] == [[0, 10], [99_999, 100_000]]
    with pytest.raises(RuntimeError, match=r"process 1 .* exited with status 0 .* reading sample 5"):
        list(loader)
    assert capfd.readouterr().out == "last words\n"


def test_a_trainers_draws_repeat_through_validations_calls_and_a_resume(tmp_path):
    class Jittered:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {"samples": torch.rand(4) + index, "labels": index % 3, "pid": os.getpid()}

    pids = {"train": set(), "validation": set()}
    note = hooks(on_batch_end=lambda context: pids[context.mode].update(context.batch["pid"].tolist()))

    def train(name, *limits):
        trainer = Trainer(loaders, run_dir=tmp_path / name, callbacks=[note], progress=False)
        model = make_model()
        for batches in limits:
            trainer.train(model, batches=batches)
        return weights(model), [line for line in read_log(tmp_path / name) if line["step"] % 3 == 0]

    with Loader(Jittered(), 8, processes=1) as one, Loader(Jittered(), 8, seed=1, processes=1) as other:
        loaders, start = {"train": one, "validation": other}, one.state_dict()
        whole = train("whole", 9)
        one.load_state_dict(start)
        train("parts", 2, 4)
        assert train("parts", 9) == whole
        assert all(found and os.getpid() not in found for found in pids.values())


@pytest.mark.parametrize("store", [None, DataStore], ids=["no store", "store"])
def test_bad_samples_are_skipped_and_a_store_keeps_the_first_draws(store):
    def make(**options):
        transforms = [lambda batch: batch | {"where": np.full(len(batch["labels"]), os.getpid())}]
        reader = merge(Faulty(24), Noise(24))
        return Loader(reader, 6, shuffle=False, skip_bad=1, transforms=transforms, **options)

    loader = make(processes=1, store=store and store())
    first, second = list(loader), list(loader)
    assert by_position(first, "samples")[:, 0].tolist() == [x for x in range(24) if x != 7]
    assert os.getpid() not in {*by_position(first, "noise pid"), *by_position(second, "where")}
    assert np.array_equal(by_position(first, "noise"), by_position(second, "noise")) == bool(store)
    loader.close()


async def test_a_stream_is_transformed_by_a_worker_in_each_epoch():
    class Stream:
        def __iter__(self):
            return (BySample(9)[index] for index in range(9))

    def make(**options):
        transforms = [lambda batch: batch | {"labels": batch["labels"] * 2, "where": [os.getpid()]}]
        return Loader(Stream(), 4, transforms=transforms, **options)

    async with make(processes=1).open() as batches:
        ours = [batch for _ in range(2) async for batch in batches]
    assert len({batch.pop("where").item() for batch in ours} - {os.getpid()}) == 2
    with make() as loader:
        theirs = [*loader, *loader]
    assert all(batch.pop("where") == os.getpid() for batch in theirs)
    assert list(map(plain, ours)) == list(map(plain, theirs))


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="processes, unless"):
        Loader(BySample(4), 2, processes=-1)
    with pytest.raises(ValueError, match="workers=0 runs everything"):
        Loader(BySample(4), 2, processes=1, workers=0)
    with pytest.raises(ValueError, match="AsyncBySample is async"):
        Loader(concat(BySample(4), AsyncBySample(4)), 2, processes=1)


def test_no_process_starts_with_nothing_to_do():
    before = children()
    with Loader(AsyncBySample(4), 2, processes=2) as loader:
        assert len(list(loader)) == 2
        assert children() == before


def test_a_full_store_starts_no_workers():
    reader, store = BySample(8), DataStore("preload")
    with Loader(reader, 2, store=store), Loader(reader, 2, store=store, processes=2) as loader:
        before = children(), shared_memory()
        assert len([batch for batch in loader if (children(), shared_memory()) == before]) == 4


SCRIPT = """
import gc
import json, os, signal, sys, threading, time
import torch
from headrace.stages import Loader
sys.path.insert(0, "library")
import helper

print("started", flush=True)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
OFFSET = 0

class Tag:
    def offset(self):
        return OFFSET

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if index == 0:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                os.killpg(0, number)
        if os.path.exists("go"):
            open("stuck", "w").close()
            sum(range(10**15))  # holds the GIL
        return Tag(), [os.getpid(), helper.VALUE, torch.get_num_threads()]

loader = Loader(Data(), 1, shuffle=False, collate_fn=lambda x: x[0], processes=1)
batches = iter(loader)
next(batches)
tag, facts = next(batches)
OFFSET = 5
open("go", "w").close()
threading.Thread(target=list, args=[batches]).start()
while not os.path.exists("stuck"):
    time.sleep(0.01)
print(json.dumps([tag.offset(), *facts]), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_scripts_worker_outlives_signals_to_the_group_but_not_its_parent(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "helper.py").write_text("VALUE = 42")
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, process_group=0) as job:
        try:
            # The output ends only when the worker, which shares it, has gone too.
            started, facts = job.communicate(timeout=200)[0].splitlines()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    offset, pid, *rest = json.loads(facts)
    assert (started, job.returncode, offset, rest) == ("started", -signal.SIGKILL, 5, [42, 1])
    assert pid != job.pid
