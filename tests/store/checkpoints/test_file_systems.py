"""Run folders on what network file systems do, which is played on the local disk."""

import errno
import fcntl
import os
import shutil
import stat
from types import SimpleNamespace

import numpy as np
import pytest

from headrace.scripts import main
from headrace.store._checkpoints import _visibility
from support.training import at, make_model, make_trainer


def train(run, *callbacks):
    make_trainer(run, *callbacks).train(make_model(), batches=1)


def refuse_to_sync(monkeypatch, kind, number):
    def fsync(descriptor):
        if kind(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


def test_runs_and_stores_are_written_where_folders_cannot_be_synced(tmp_path, monkeypatch):
    refuse_to_sync(monkeypatch, stat.S_ISDIR, errno.EINVAL)
    train(tmp_path / "run")
    assert len(list(tmp_path.glob("run/checkpoints/*.zarr"))) == 1
    np.save(tmp_path / "rows.npy", np.ones((4, 2)))
    assert not main(["convert", str(tmp_path / "rows.npy"), str(tmp_path / "rows.zarr")])
    assert (tmp_path / "rows.zarr/zarr.json").exists()


@pytest.mark.parametrize(("kind", "number"), [(stat.S_ISDIR, errno.EIO), (stat.S_ISREG, errno.EINVAL)])
def test_any_other_failure_to_sync_is_an_error(tmp_path, monkeypatch, kind, number):
    refuse_to_sync(monkeypatch, kind, number)
    with pytest.raises(OSError, match=os.strerror(number)):
        train(tmp_path / "run")


def test_a_second_job_is_refused_where_flock_stays_on_its_host(tmp_path, monkeypatch):
    def rival(context):
        shutil.copytree(tmp_path / "run", tmp_path / "backup")  # which would drop a classic fcntl lock
        with (tmp_path / "run/.lock-hosts").open("a+") as file, pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with pytest.raises(RuntimeError, match="is in use"):
            train(tmp_path / "run")

    monkeypatch.setattr(fcntl, "flock", lambda file, how: None)
    train(tmp_path / "run", at("on_backward_end", rival, step=0))
    assert (tmp_path / "backup").exists()
    train(tmp_path / "run")


def test_the_first_release_and_this_one_keep_each_other_out(tmp_path):
    def first_release(context=None):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with (tmp_path / ".lock").open("a+") as file:
        with pytest.raises(BlockingIOError):
            train(tmp_path, at("on_backward_end", first_release, step=0))
        first_release()
        with pytest.raises(RuntimeError, match="is in use"):
            train(tmp_path)


@pytest.mark.parametrize(("kind", "found"), [("nfs4", True), ("ext4", False)])
def test_a_look_up_that_stays_cached_is_waited_for_only_on_a_network(tmp_path, monkeypatch, kind, found):
    (tmp_path / "mounts").write_text(f"root / ext4 rw 0 0\nserver {tmp_path} {kind} rw,nocto 0 0\n")
    monkeypatch.setattr("headrace.store._mounts._MOUNTS", tmp_path / "mounts")
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda seconds: (tmp_path / "run").mkdir())
    monkeypatch.setattr(_visibility, "time", clock)
    assert _visibility.appears(tmp_path / "run") is found
