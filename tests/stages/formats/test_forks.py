"""Built-in readers in forked children: those of torch's `DataLoader`, Headrace's workers, and others."""

import asyncio
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import zarr
from torch.utils.data import DataLoader

from headrace.stages import Loader, open_data
from headrace.stages._formats._hdf5 import _chunks
from headrace.stages._formats._tar import _shard
from support import formats, warm
from support.formats import NAMES, SIZE, number_of, opened

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|will create)")

ALL = list(range(SIZE))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return formats.write_all(tmp_path_factory.mktemp("formats"))


class Wrapper:
    """Gives the number in each row, and the process that read it."""

    def __init__(self, reader):
        self.reader = reader

    def __len__(self):
        return len(self.reader)

    def __getitem__(self, index):
        return number_of(self.reader[index]), os.getpid()


def numbers(reader):
    return [number_of(reader[index]) for index in range(len(reader))]


def in_child(function):
    context = multiprocessing.get_context("fork")
    answers, sender = context.Pipe(duplex=False)

    def answer():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=answer)
    with answers:
        with sender:
            child.start()
        try:
            assert answers.poll(60), "the child hangs"
            return answers.recv()
        finally:
            child.kill()
            child.join()


@contextmanager
def being_read(reader):
    begun, done, seen = threading.Event(), threading.Event(), []

    def read():
        while not done.is_set():
            begun.set()
            seen.append(numbers(reader))

    thread = threading.Thread(target=read)
    thread.start()
    begun.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert seen == [ALL] * len(seen)


@pytest.mark.parametrize("name", NAMES)
def test_workers_read_the_right_rows_while_their_parent_reads(folder, name):
    reader = opened(folder, name)
    with being_read(reader), Loader(Wrapper(reader), 4, shuffle=False, processes=2) as ours:
        torchs = DataLoader(Wrapper(reader), 4, num_workers=2, timeout=60, multiprocessing_context="fork")
        for loader in ours, torchs:
            found, processes = np.hstack([np.array(batch) for batch in loader]).tolist()
            assert found == ALL
            assert os.getpid() not in processes


def test_a_child_can_open_and_unpickle_what_its_parent_has_read(folder):
    readers = [opened(folder, name) for name in NAMES]
    assert list(map(numbers, readers)) == [ALL] * len(NAMES)

    def read():
        again = [opened(folder, name) for name in NAMES]
        return list(map(numbers, again + pickle.loads(pickle.dumps(readers))))

    assert in_child(read) == [ALL] * 2 * len(NAMES)


def test_a_child_does_not_move_its_parents_place_in_a_zip_file(folder):
    def positions():
        links = {x: f"/proc/self/fd/{x}" for x in map(int, os.listdir("/proc/self/fd"))}  # noqa: PTH208
        own = [number for number, link in links.items() if os.path.realpath(link).endswith("zarr.zip")]
        return [os.lseek(number, 0, os.SEEK_CUR) for number in own]

    reader = opened(folder, "zarr.zip")
    before = positions()
    assert in_child(lambda: numbers(reader)) == ALL
    assert positions() == before != []


@pytest.mark.parametrize(
    ("name", "module", "step"), [("a.tar.gz", _shard, "unpacked"), ("gzip.h5", _chunks, "array")]
)
def test_a_fork_during_the_long_step_of_a_first_read(folder, tmp_path, monkeypatch, name, module, step):
    shutil.copy(folder / name, tmp_path)
    reader, parent, original = opened(tmp_path, name), os.getpid(), getattr(module, step)
    inside, forked = threading.Event(), threading.Event()

    def held_up(*arguments):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return original(*arguments)

    monkeypatch.setattr(module, step, held_up)
    with being_read(reader):
        try:
            assert inside.wait(60)
            assert in_child(lambda: numbers(reader)) == ALL
        finally:
            forked.set()


def test_a_first_read_imports_nothing(folder):
    """A child that is forked during another thread's import hangs when it needs that module."""
    program = """if True:
        import pathlib, sys
        from support.formats import NAMES, SIZE, opened
        for name in NAMES:
            reader, before = opened(pathlib.Path(), name), set(sys.modules)
            reader.read(range(SIZE)), reader.read([5, 0, 5, 9])
            assert not (new := set(sys.modules) - before), (name, new)
    """
    subprocess.run([sys.executable, "-c", program], cwd=folder, env=warm.environment(), check=True)


def test_zarr_in_a_child_gives_batches_and_finds_missing_chunks(tmp_path):
    values = np.arange(60, dtype=">f4").reshape(6, 10) + 1
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(3, 2), zarr_format=2)
    (tmp_path / "a.zarr" / "1.4").unlink()
    lax, strict = (open_data(tmp_path / "a.zarr", dimension=1, strict=x) for x in (False, True))
    rows = [9, 0, 3, 3, 4]
    expected = lax.read(rows)["samples"]

    async def on_a_loop():
        return lax.read(rows)["samples"]

    for read in (lambda: lax.read(rows)["samples"], lambda: asyncio.run(on_a_loop())):
        np.testing.assert_array_equal(in_child(read), expected, strict=True)
    assert in_child(lambda: strict[7]["samples"].tolist()) == values[:, 7].tolist()
    assert "is missing" in str(in_child(lambda: strict[8]))
    shutil.rmtree(tmp_path / "a.zarr")
    assert "was removed" in str(in_child(lambda: lax[0]))


def test_tensorstore_is_avoided_only_if_the_parent_has_run_it(folder):
    program = """if True:
        import os, tensorstore
        from headrace.stages import open_data
        from headrace.stages._formats._zarr._forks import tensorstore_is_barred
        for has_run in False, True:
            if not (child := os.fork()):
                right = open_data("v3.zarr")[7]["samples"][0] == 7 and tensorstore_is_barred() == has_run
                os._exit(int(not right))
            assert os.waitpid(child, 0)[1] == 0
            tensorstore.KvStore.open({"driver": "file", "path": os.getcwd()}).result().read("/a.csv").result()
    """
    subprocess.run([*warm.python(), "-c", program], cwd=folder, env=warm.environment(), check=True)
