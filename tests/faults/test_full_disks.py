"""A disk that is full or read-only while a run saves, spills, logs or predicts."""

import errno
import json
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.trainer import Checkpoint, KeepBest
from support.faults import files_limited
from support.scenarios import check_scenarios, contents, launch_scenarios, on_leader, warnings_logged
from support.training import at, make_model, make_trainer, read_log, weights

PAGE = 4096


def train(folder, epochs, *callbacks):
    model = make_model()
    make_trainer(folder, KeepBest(), Checkpoint(keep=1), *callbacks).train(model, epochs=epochs)
    return weights(model), on_leader(read_log, folder)


def a_save_that_fails_is_explained_on_all_ranks_and_loses_nothing(folder):
    train(folder / "run", 1)
    before = contents(folder / "run")
    with (
        files_limited(1500 if world().rank == world().size - 1 else 10**6),
        pytest.raises(OSError, match=r"saving the checkpoint of step 6 in .* Earlier checkpoints are intact"),
    ):
        train(folder / "run", 2)
    assert contents(folder / "run") == before
    assert train(folder / "run", 2) == train(folder / "unbroken", 2)


def a_spill_folder_that_cannot_be_made_is_explained_on_all_ranks(folder):
    on_leader(folder.touch)
    for mode in ("lazy", "node"):
        with pytest.raises(OSError, match=r"could not make its file in .*another spill folder"):
            Loader(np.zeros((8, 2)), 4, store=DataStore(mode, spill=folder / "spill"))


def one_ranks_full_spill_changes_no_batch(folder):
    rows = np.arange(40, dtype="u1")[:, None].repeat(10**5, axis=1)
    loader = Loader(rows, 8, store=DataStore(memory=0, spill=folder))
    with files_limited(10**6 if world().rank == world().size - 1 else 10**9):
        batches = [batch for _ in range(2) for batch in loader]
        on_leader(int)
    assert len(batches) == 10
    assert all(np.array_equal(batch["samples"], rows[batch.indices]) for batch in batches)


def predictions_that_do_not_fit_leave_the_earlier_ones(folder):
    trainer, model, path = make_trainer(), make_model(), folder / "out.zarr"
    trainer.predict(model, path, mode="test")
    before = contents(folder, "**/*")
    for size in (8, 200):  # too little for the rows, and then for the metadata
        with files_limited(size), pytest.raises(OSError, match=r"writing the predictions for .*out\.zarr"):
            trainer.predict(model, path, mode="test")
        assert on_leader(contents, folder, "**/*") == before


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_write_that_fails_is_explained(tmp_path, ranks):
    check_scenarios(
        ranks,
        tmp_path,
        a_save_that_fails_is_explained_on_all_ranks_and_loses_nothing,
        a_spill_folder_that_cannot_be_made_is_explained_on_all_ranks,
        one_ranks_full_spill_changes_no_batch,
        predictions_that_do_not_fit_leave_the_earlier_ones,
    )


def full_log(folder):
    train(folder, 1)
    with files_limited((folder / "metrics.jsonl").stat().st_size + 20):
        train(folder, 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_log_that_cannot_grow_ends_the_job_and_keeps_whole_lines(tmp_path, ranks):
    done, run = launch_scenarios(ranks, tmp_path, full_log), tmp_path / "full_log"
    assert done.returncode == 1
    assert f"writing {run}/metrics.jsonl failed: File too large" in done.stderr
    assert [line["epoch"] for line in read_log(run)] == [1, 1]
    assert [line["epoch"] for line in train(run, 2)[1]] == [1, 1, 2, 2]


def test_nothing_is_removed_or_counted_on_before_it_is_durable(tmp_path, monkeypatch):
    """A power cut keeps only what was synced: a file's bytes by its own fsync, its name by its folder's."""
    run, fsync, rename, replace = tmp_path / "new/run", os.fsync, os.rename, os.replace
    synced, renames = {}, Counter()

    def state(path):
        if path.is_dir():
            return {(each.name, each.inode()) for each in os.scandir(path)}
        return path.read_bytes()

    def record(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        before = state(path)
        fsync(descriptor)
        synced[os.fstat(descriptor).st_ino] = before

    def check_whole(top):
        for path in (top, *top.glob("**/*")):
            assert synced.get(path.stat().st_ino) == state(path), path

    def check_named(path):
        while path != tmp_path:
            assert (path.name, path.stat().st_ino) in synced.get(path.parent.stat().st_ino, ()), path
            path = path.parent

    def check_logged(log, step):
        """Training goes on during a save, so a later line may be on its way."""
        written = log.read_bytes().split(b"\n")[:-1]
        due = [line for line in written if json.loads(line)["step"] <= step]
        assert due and synced.get(log.stat().st_ino, b"").split(b"\n")[: len(due)] == due

    def checked_rename(source, target):
        source, target = Path(source), Path(target)
        if target.suffix == ".zarr":
            check_whole(source)
            if target.parent.name == "checkpoints":
                check_logged(run / "metrics.jsonl", int(target.stem.removeprefix("step-")))
                check_named(run / "metrics.jsonl")
        elif target.suffix == ".removed":
            [successor] = set(source.parent.glob("*.zarr")) - {source}
            check_whole(successor)
            check_named(successor)
        rename(source, target)
        renames[target.suffix] += 1

    def checked_replace(source, target):
        if Path(target).name == "metrics.jsonl":
            check_whole(Path(source))
            renames["log"] += 1
        replace(source, target)

    def crash(context):
        raise KeyError

    monkeypatch.setattr(os, "fsync", record)
    monkeypatch.setattr(os, "replace", checked_replace)
    monkeypatch.setattr(os, "rename", checked_rename)
    with pytest.raises(KeyError):  # so that the log is ahead, and is replaced
        train(run, 3, at("on_epoch_end", crash, epoch=2))
    train(run, 3)
    assert renames[".zarr"] >= 4
    assert renames[".removed"] >= 2
    assert renames["log"] == 1


@pytest.fixture
def disk(tmp_path):
    """A real file system of 1 MiB."""
    folder = tmp_path / "disk"
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def leave_free(disk, pages):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - pages * PAGE))


def test_a_real_disk_that_fills_at_any_page_loses_nothing(tmp_path, disk, long):
    unbroken, counts, run = train(tmp_path / "unbroken", 2), Counter(), disk / "run"
    train(tmp_path / "begun", 1)
    for pages in range(0, 40, 1 if long else 9):
        shutil.copytree(tmp_path / "begun", run)
        leave_free(disk, pages)
        with warnings_logged() as messages:
            try:
                train(run, 2)
                counts["finished"] += 1
            except OSError as error:
                assert error.errno == errno.ENOSPC
                assert str(run) in str(error)
                assert "The disk is full" in str(error)
                counts["refused"] += 1
            (disk / "filler").unlink()
            assert len(list(run.glob("checkpoints/*.zarr"))) == 1
            read_log(run, "stages.jsonl")
            assert train(run, 2) == unbroken
        assert not any("damaged" in message or "step 0" in message for message in messages)
        shutil.rmtree(run)
    assert counts["refused"]
    assert counts["finished"]
    print(f"\nA full disk, with 0 to 39 pages left: {dict(counts)}")


def on_a_real_disk(folder):
    disk = folder.with_name("disk")
    run = disk / "run"
    train(run, 1)
    before = contents(run)
    on_leader(leave_free, disk, 3)
    with pytest.raises(OSError, match=r"saving the checkpoint .* The disk is full"):
        train(run, 2)
    on_leader((disk / "filler").unlink)
    on_leader(subprocess.check_call, ["mount", "-o", "remount,ro", disk])
    with pytest.raises(OSError, match=f"write in {run} failed: .* The file system is read-only"):
        train(run, 2)
    with pytest.raises(OSError, match=r"could not make its file in .*Read-only"):
        Loader(np.zeros((8, 2)), 4, store=DataStore(spill=disk))
    assert contents(run) == before
    on_leader(subprocess.check_call, ["mount", "-o", "remount,rw", disk])
    assert train(run, 2) == train(folder, 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_real_disk_that_is_full_and_then_read_only(tmp_path, disk, ranks):
    check_scenarios(ranks, tmp_path, on_a_real_disk)
