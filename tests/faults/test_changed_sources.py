"""Sources that are written again, replaced or removed while they are read."""

import os
import pickle
import shutil
import threading
import time

import numpy as np
import pytest
import zarr

from headrace.stages import Loader, open_data
from headrace.stages._formats import _mapped
from headrace.store import DataStore
from support.scenarios import check_scenarios, meet, on_leader
from support.sources import (
    ROWS,
    SOURCES,
    ZARRS,
    hdf5_gzip,
    hdf5_linked_groups,
    image_folder,
    image_list,
    npy,
    tick,
    written,
    zarr_array,
)

CHANGED = "after it was opened"


CHANGES = {
    "rewritten": lambda old, new: old.write_bytes(new.read_bytes()),
    "truncated": lambda old, _: os.truncate(old, 3),
    "renamed": lambda old, new: new.replace(old),
    "removed": lambda old, _: old.unlink(),
}


def opened(path):
    reader = open_data(path)
    assert (reader[0]["samples"] == 1).all()
    tick()
    return reader


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("source", SOURCES)
def test_a_file_that_changes_is_named_and_neither_skipped_nor_tried_again(tmp_path, caplog, source, change):
    path, holder = written(tmp_path / "old", source)
    _, other = written(tmp_path / "new", source, 2)
    reader = opened(path)
    pickled = pickle.dumps(reader)
    CHANGES[change](holder, other)
    with (
        pytest.raises(OSError, match=CHANGED) as caught,
        Loader(reader, 4, skip_bad=ROWS, retries=2) as loader,
    ):
        list(loader)
    assert str(holder) in str(caught.value) and "trying again" not in caplog.text
    with pytest.raises(OSError, match=CHANGED):
        pickle.loads(pickled)[ROWS - 1]


@pytest.mark.parametrize("source", SOURCES)
def test_new_permissions_links_and_access_times_are_no_change(tmp_path, source):
    path, holder = written(tmp_path / "old", source)
    reader = opened(path)
    holder.chmod(0o400)
    (tmp_path / "link").hardlink_to(holder)
    os.utime(holder, ns=(time.time_ns(), holder.stat().st_mtime_ns))
    assert (reader.read(range(ROWS))["samples"] == 1).all()


@pytest.mark.parametrize("source", [zarr_array, image_folder, hdf5_linked_groups])
def test_fresh_data_on_storage_whose_clock_is_ahead_has_not_changed(tmp_path, monkeypatch, source):
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() - 90 * 10**9)
    path, holder = written(tmp_path / "old", source)
    reader = opened(path)
    assert (reader.read(range(ROWS))["samples"] == 1).all()
    time.sleep(0.3)  # The clock was read only to within the time that making a file took.
    holder.write_bytes(holder.read_bytes())
    with pytest.raises(OSError, match=CHANGED):
        reader[ROWS - 1]


@pytest.mark.parametrize("source", [*ZARRS, image_folder])
@pytest.mark.parametrize("change", ["removed", "swapped", "written anew"])
def test_a_whole_folder_that_goes_is_named(tmp_path, source, change):
    path, _ = written(tmp_path / "old", source)
    other, _ = written(tmp_path / "new", source, 2)
    reader = opened(path)
    shutil.rmtree(path)
    if change == "swapped":
        other.rename(path)
    elif change == "written anew":
        source(path.parent, 0)
    with pytest.raises(OSError, match=f"{path}.*{CHANGED}"):
        reader[ROWS - 1]


@pytest.mark.parametrize("source", [npy, hdf5_gzip, zarr_array, image_folder])
def test_a_worker_process_notices_too(tmp_path, source):
    path, holder = written(tmp_path / "old", source)
    reader = opened(path)
    holder.unlink()
    with pytest.raises(OSError, match=CHANGED), Loader(reader, 4, processes=1, skip_bad=ROWS) as loader:
        list(loader)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}])
def test_chunks_that_were_never_written_are_fill_values_and_counted(tmp_path, caplog, zipped, options):
    path = tmp_path / "a.zarr"
    zarr.create_array(path, shape=(10, 4), chunks=(2, 2), dtype="i2", fill_value=-1, **options)[:3] = 5
    reader = open_data(shutil.make_archive(tmp_path / "a", "zip", path) if zipped else path)
    for _ in range(2):
        assert reader.read(range(10))["samples"][:, 0].tolist() == [5] * 3 + [-1] * 7
    (message,) = caplog.messages
    assert message.startswith("6 of the 10 chunks of") and "fill value, -1" in message


def test_an_image_that_was_never_there_is_skipped_though_a_run_writes_beside_it(tmp_path):
    path, _ = written(tmp_path / "old", image_list)
    path.write_text(path.read_text() + "never.png 0\nimages/never.png 0\n")
    reader = opened(path)
    (path.parent / "run").mkdir()
    assert sum(len(batch.indices) for batch in Loader(reader, 4, skip_bad=2)) == ROWS


@pytest.mark.parametrize("order", "CF")
def test_a_file_that_is_written_during_a_read_gives_neither_a_signal_nor_a_mix(tmp_path, long, order):
    path, rows = tmp_path / "a.npy", np.random.default_rng(0).permutation(4096)
    for _ in range(200 if long else 10):
        np.save(path, np.ones((4096, 256), "f4", order))
        tick()
        reader = open_data(path)
        writer = threading.Timer(0.005, np.save, (path, np.zeros((4096, 256), "f4", order)))
        writer.start()
        with pytest.raises(OSError, match=CHANGED):
            while reader.read(rows)["samples"].all():
                pass
        writer.join()


@pytest.mark.parametrize("order", "CF")
def test_rows_are_the_same_where_a_sandbox_refuses_the_kernels_copy(tmp_path, monkeypatch, order):
    values = np.arange(3000 * 6, dtype=">i4").reshape(3000, 2, 3)
    np.save(tmp_path / "a.npy", np.asarray(values, order=order))
    rows = np.r_[np.random.default_rng(0).permutation(3000), 5, 5, 6, 7]
    for copy in (_mapped._copy, lambda *_: -1):
        monkeypatch.setattr(_mapped, "_copy", copy)
        np.testing.assert_array_equal(open_data(tmp_path / "a.npy").read(rows)["samples"], values[rows])


def every_rank_gets_the_error(folder):
    on_leader(folder.mkdir)
    for source in (npy, zarr_array):
        path, _ = on_leader(written, folder / source.__name__, source)
        reader = opened(path)
        on_leader(shutil.rmtree if path.is_dir() else os.unlink, path)
        with pytest.raises(OSError, match=f"{path}.*{CHANGED}"):
            list(Loader(reader, 4, store=DataStore(), skip_bad=ROWS))
    meet()


@pytest.mark.parametrize("engine", ["mpi", pytest.param("torch", marks=pytest.mark.long)])
def test_on_several_ranks(tmp_path, engine):
    check_scenarios(2, tmp_path, every_rank_gets_the_error, engine=engine)
