"""A program that ends while a Zarr read is under way."""

import os

import numpy as np
import pytest
import zarr

from support.ranks import launch

#: The third and fourth chunks are pipes, so opening one waits. They are let go while Python is torn down.
JOB = """
import atexit, os, signal, sys, time
atexit.register(lambda: print(f"the last hook has {signal.alarm(0) or 'unlimited'} seconds"))
import tensorstore, torch
from headrace.stages import Loader, open_data
from headrace.trainer import Model, Trainer

class LetGo:
    def __del__(self, open=os.open, flags=os.O_RDWR, sleep=time.sleep):
        for number in 2, 3:
            open(f"a.zarr/c/{number}/0", flags)
        sleep(0.5)

class Own:
    thread_safe = True
    array = tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": "a.zarr/"}}).result()

    def __len__(self):
        return 200

    def read(self, indices):
        return {"samples": self.array[indices].read().result()}

ending, sys.let_go = sys.argv[1], LetGo()
reader = Own() if sys.argv[2] == "own" else open_data("a.zarr")
loader = Loader(reader, 2, shuffle=False, store=None, workers=4)

def step(module, batch):
    if ending == "signal":
        os.kill(os.getpid(), signal.SIGTERM)
    return module(batch["samples"]).mean()

if ending == "signal":
    net = torch.nn.Linear(4, 1)
    model = Model(net, step, optimizer=torch.optim.SGD(net.parameters(), lr=0.1))
    Trainer({"train": loader}, run_dir="run").train(model, epochs=1)
batches = iter(loader)
next(batches)
if ending == "error":
    raise KeyError
if ending == "break":
    del batches
"""


@pytest.mark.parametrize(
    ("ending", "ranks", "status"),
    [
        ("signal", 1, 75),
        pytest.param("signal", 2, 75, marks=pytest.mark.long),
        pytest.param("error", 1, 1, marks=pytest.mark.long),
        pytest.param("break", 1, 0, marks=pytest.mark.long),
        pytest.param("end", 1, 0, marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("reader", ["built-in", pytest.param("own", marks=pytest.mark.long)])
def test_the_status_is_the_programs_own(tmp_path, reader, ending, ranks, status):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((200, 4), "f4"), chunks=(2, 4))
    for number in 2, 3:
        (chunk := tmp_path / f"a.zarr/c/{number}/0").unlink()
        os.mkfifo(chunk)
    (tmp_path / "job.py").write_text(JOB)
    done = launch(ranks, "job.py", ending, reader, cwd=tmp_path, cold=True, timeout=60)
    assert done.returncode == status, done.stderr
    assert "the last hook has unlimited seconds" in done.stdout
