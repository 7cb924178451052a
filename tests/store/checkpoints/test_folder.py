import errno
import logging
import os
import signal
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from headrace.store._checkpoints import _names
from headrace.store._internal import CheckpointFolder, read_checkpoint
from support import warm


def save(folder, step, value=0):
    folder.save(step, replicated=value, leading="leading", local="local")


def names(folder):
    folder.wait()
    return sorted(path.name for path in folder.path.iterdir())


def test_nothing_is_created_until_a_save(tmp_path):
    folder = CheckpointFolder(tmp_path / "run/checkpoints")
    assert folder.load_newest() is None
    assert not list(tmp_path.iterdir())
    save(folder, 7, "replicated")
    saved = folder.load_newest()
    assert (saved.step, saved.ranks, saved.path) == (7, 1, folder.path / "step-000000000007.zarr")
    assert (saved.replicated, saved.leading, saved.local) == ("replicated", "leading", "local")


@pytest.mark.parametrize(("keep", "kept"), [(1, [100]), (2, [10, 100]), (None, [0, 9, 10, 100])])
def test_the_newest_are_kept_beside_the_users_files(tmp_path, keep, kept):
    (tmp_path / "best.zarr").mkdir()
    folder = CheckpointFolder(tmp_path, keep=keep)
    for value, step in enumerate([0, 9, 10, 100, 100]):
        save(folder, step, value)
    assert names(folder) == ["best.zarr"] + [f"step-{step:012}.zarr" for step in kept]
    assert folder.load_newest().replicated == 4


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="keep=0"):
        CheckpointFolder(tmp_path, keep=0)
    folder = CheckpointFolder(tmp_path)
    with pytest.raises(ValueError, match="step -1"):
        save(folder, -1)
    save(folder, 5)
    with pytest.raises(ValueError, match=r"step 4 was not saved.*step-000000000005"):
        save(folder, 4)


def test_a_slow_write_keeps_its_snapshot_and_is_reported_once(tmp_path, monkeypatch):
    disk_ready, mkdir, warnings = threading.Event(), os.mkdir, []
    monkeypatch.setattr(os, "mkdir", lambda *args: (disk_ready.wait(), mkdir(*args)))
    monkeypatch.setattr(
        logging.getLogger("headrace.checkpoint"),
        "warning",
        lambda text, *_: (warnings.append(text), disk_ready.set()),
    )
    folder, weights = CheckpointFolder(tmp_path, keep=None), torch.zeros(5)
    for step in range(4):
        save(folder, step, weights)
        weights += 1
    for step, name in enumerate(names(folder)):
        assert read_checkpoint(tmp_path / name, rank=0, ranks=1).replicated.tolist() == [step] * 5
    assert len(warnings) == 1 and "slower than their interval" in warnings[0]


def test_a_full_disk_is_raised_by_the_next_save_and_loses_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = CheckpointFolder(tmp_path, keep=1)
    save(folder, 1)
    folder.wait()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        save(folder, 2, torch.ones(3))
        with pytest.raises(OSError, match=r"step 2 .* disk is full"):
            save(folder, 3)
    assert names(folder) == ["step-000000000001.zarr"]
    save(folder, 4)
    assert folder.load_newest().step == 4


@contextmanager
def as_ordinary_user():
    """Permissions do not bind root."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_missing_permissions_are_not_damage():
    with as_ordinary_user(), TemporaryDirectory() as name:
        folder = CheckpointFolder(name)
        save(folder, 1)
        [checkpoint] = names(folder)
        Path(name, checkpoint, "leading/zarr.json").chmod(0)
        with pytest.raises(PermissionError):
            folder.load_newest()
        Path(name).chmod(0o500)
        save(folder, 2)
        with pytest.raises(PermissionError, match="read-only"):
            folder.wait()
        assert names(folder) == [checkpoint]


def test_a_discarded_folders_checkpoints_lose_their_names_first(tmp_path, monkeypatch):
    save(folder := CheckpointFolder(aside := tmp_path / "aside"), 1)
    folder.wait()
    (link := tmp_path / "link").symlink_to(aside)
    _names.discard(link)
    assert len(_names.complete(aside)) == 1
    named, delete = [], _names._delete
    monkeypatch.setattr(_names, "_delete", lambda path: named.extend(_names.complete(aside)) or delete(path))
    _names.discard(aside)
    assert named == list(tmp_path.iterdir()) == []


def hold_before_publishing(monkeypatch):
    """Gives events: that a write has come that far, and that it may go on."""
    there, go_on, publish = threading.Event(), threading.Event(), _names.publish
    monkeypatch.setattr(_names, "publish", lambda *args: (there.set(), go_on.wait(), publish(*args)))
    return there, go_on


def test_a_write_whose_group_is_cleared_under_it_publishes_and_prunes_nothing(tmp_path, monkeypatch):
    save(folder := CheckpointFolder(tmp_path, keep=1), 1)
    folder.wait()
    (there, go_on), rmdir = hold_before_publishing(monkeypatch), os.rmdir

    def let_it_go_on_midway(*args, **options):
        rmdir(*args, **options)
        if not go_on.is_set():
            go_on.set()
            with pytest.raises(FileNotFoundError):
                folder.wait()

    save(folder, 2)
    there.wait()
    monkeypatch.setattr(os, "rmdir", let_it_go_on_midway)
    _names.clear_leftovers(tmp_path)
    assert names(folder) == ["step-000000000001.zarr"]


def test_a_load_waits_for_a_write_that_was_left_under_way(tmp_path, monkeypatch):
    there, go_on = hold_before_publishing(monkeypatch)
    save(left := CheckpointFolder(tmp_path), 1)
    there.wait()
    threading.Timer(0.2, go_on.set).start()
    assert CheckpointFolder(tmp_path).load_newest().step == 1
    left.wait()


# Child n is killed just before its n-th change to the disk. Forking saves an import of torch for each.
KILLED_SAVES = """
import itertools, os, signal, sys, torch
from headrace.store._internal import CheckpointFolder

def save(folder, step, value):
    folder.save(step, replicated=torch.full((9,), value), leading=value, local=value)

for moment in itertools.count():
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, flush=True)
        if status != -signal.SIGKILL:
            break
        continue
    folder = CheckpointFolder(f"{sys.argv[1]}/{moment}", keep=1)
    save(folder, 1, 10)
    folder.wait()
    changes = itertools.count()

    def kill_in_time(event, args):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_in_time)
    save(folder, 1, 11)
    save(folder, 2, 12)
    folder.wait()
    os._exit(0)

save(CheckpointFolder(f"{sys.argv[1]}/exit"), 1, 13)
"""


def test_a_kill_at_any_moment_loses_nothing_and_an_exit_finishes_the_write(tmp_path):
    command = [*warm.python(), "-c", KILLED_SAVES, tmp_path]
    *killed, last = map(int, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    assert set(killed) == {-signal.SIGKILL} and last == 0
    values = []
    for moment in range(len(killed)):
        folder = CheckpointFolder(tmp_path / str(moment), keep=1)
        for path in folder.path.glob("*.zarr"):
            saved = read_checkpoint(path, rank=0, ranks=1)
            assert saved.replicated.tolist() == [saved.leading] * 9
        saved = folder.load_newest()
        values.append(saved.local)
        save(folder, saved.step)
        assert names(folder) == [f"step-{saved.step:012}.zarr"]
    assert values == sorted(values) and set(values) == {10, 11, 12}
    assert CheckpointFolder(tmp_path / "exit").load_newest().leading == 13
