"""One rank is killed while several folders are each at another point of a save. The next job resumes."""

import pytest

from headrace.store._internal import CheckpointFolder
from support import ranks

COMMON = """
import torch
from headrace.store._internal import CheckpointFolder

def opened(name, group=world()):
    distributed = not name.startswith("shared")
    return CheckpointFolder(f"{name}/{rank}" if distributed else name, 1, group, distributed)

def save(folder, step, value):
    folder.save(step, replicated=torch.full((9,), value), leading=value, local=value + rank)
"""

KILL = """
import os, signal, threading, time

# For each folder: the step saved before, the step being saved, and the change that rank 1 never makes.
CASES = {
    "shared": (1, 2, "open", "local-1/zarr.json"),
    "writing": (1, 2, "open", "local-1/zarr.json"),
    "renaming": (1, 2, "os.rename", ".partial"),
    "replacing": (1, 1, "os.rename", ".partial"),
    "first": (None, 2, "os.rename", ".partial"),
    "pruning": (1, 2, "os.rename", ".zarr"),
    "replaced": (1, 1, "os.rename", ".zarr"),
}
# With communicators of its own, a stalled write holds up no other.
folders = {name: opened(name, group_of(world()).subgroup(color)) for color, name in enumerate(CASES)}
for name, (before, *_) in CASES.items():
    if before:
        save(folders[name], before, 10)
        folders[name].wait()
stalled = threading.Semaphore(0)

def stall(event, arguments):
    for name, (_, _, change, ending) in CASES.items():
        if event == change and f"/{name}/" in str(arguments[0]) and str(arguments[0]).endswith(ending):
            stalled.release()
            threading.Event().wait()

if rank == 1:
    sys.addaudithook(stall)
for name, (_, step, *_) in CASES.items():
    save(folders[name], step, 20)
if rank == 0:
    threading.Event().wait()
for _ in CASES:
    stalled.acquire()
there = ["renaming/0/*2.zarr", "replacing/0/*_1.zarr", "first/0/*2.zarr"]
gone = ["pruning/0/*1.zarr", "replaced/0/*_1.zarr"]
while any(bool(list(Path().glob(pattern))) != (pattern in there) for pattern in there + gone):
    time.sleep(0.01)
Path("killed").touch()
os.kill(os.getpid(), signal.SIGKILL)
"""

RESUME = """
found = {}
for name in sys.argv[1:]:
    folder = opened(name)
    saved = folder.load_newest()
    step = saved.step if saved else 0
    # A new object, since a save must clear the leftovers whether or not a load came first.
    folder = opened(name)
    save(folder, step, 30)
    found[name] = {
        "resumed": saved and [saved.step, saved.replicated[0].item(), saved.leading, saved.local - rank],
        "next": folder.load_newest().leading,
        "left": [path.name for path in folder.path.iterdir()],
    }
report(found)
"""

RESUMED = {
    "shared": [1, 10, 10, 10],
    "writing": [1, 10, 10, 10],
    "renaming": [1, 10, 10, 10],
    "replacing": [1, 10, 10, 10],
    "first": None,
    "pruning": [2, 20, 20, 20],
    "replaced": [1, 20, 20, 20],
}


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("killed")


@pytest.fixture(scope="module")
def resumed(run_folder):
    killed = ranks.run(2, COMMON + KILL, run_folder, timeout=90)
    assert killed.returncode != 0 and (run_folder / "killed").exists(), killed.stderr
    return ranks.reports(2, COMMON + RESUME, run_folder, *RESUMED)


@pytest.mark.parametrize("name", RESUMED)
def test_all_resume_from_the_newest_save_that_all_finished(resumed, name):
    step = RESUMED[name][0] if RESUMED[name] else 0
    expected = {"resumed": RESUMED[name], "next": 30, "left": [f"step-{step:012}.zarr"]}
    assert [found[name] for found in resumed] == [expected] * 2


@pytest.mark.usefixtures("resumed")
@pytest.mark.parametrize("distributed", [True, False])
def test_a_distributed_checkpoint_refuses_fewer_ranks(run_folder, distributed):
    with pytest.raises(ValueError, match="rank count is fixed at 2"):
        CheckpointFolder(run_folder / "pruning/0", distributed=distributed).load_newest()
