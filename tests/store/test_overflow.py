"""Data that is larger than the store's memory."""

import fcntl
import gc
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trio
import zarr

from headrace.stages import ByChunk, Loader, concat, open_data, patches, split, windows
from headrace.store import DataStore
from support.faults import files_limited
from support.loading import ByBatch, plain
from support.overflow import BATCH, CHUNK, MEMORY, ROWS, WIDTH, Counted, decodes, values
from support.ranks import reports, run


def epochs(reader, count=2, batch_size=32, **options):
    with Loader(reader, batch_size, **options) as loader:
        return [plain(batch) for _ in range(count) for batch in loader]


def small(**options):
    return DataStore(memory=MEMORY, **options)


def logged(caplog, text):
    return [record.message for record in caplog.records if text in record.message]


def spill_files(folder):
    links = []
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            links.append(str(path.readlink()))
    return [link for link in links if link.startswith(f"{folder}/") and link.endswith("(deleted)")]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("SLURM_TMPDIR", str(folder))
    return folder


def write(folder, kind):
    samples, labels = values(np.arange(ROWS)), np.arange(ROWS) * 10 // ROWS
    path = folder / f"rows.{kind}"
    if kind == "zarr":
        group = zarr.create_group(path)
        group.create_array("samples", data=samples, chunks=(CHUNK, WIDTH))
        group.create_array("labels", data=labels, chunks=(ROWS,))
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("samples", data=samples, chunks=(CHUNK, WIDTH), compression="gzip")
            file["labels"] = labels
    else:
        column = pa.FixedSizeListArray.from_arrays(samples.ravel(), WIDTH)
        pq.write_table(pa.table({"samples": column, "labels": labels}), path, row_group_size=CHUNK)
    return path


def watched(path):
    reader = open_data(path, fields={"samples": "samples", "labels": "labels"})
    read, reader.calls = reader.read_stored, []
    reader.read_stored = lambda indices: reader.calls.append(indices) or read(indices)
    return reader


@pytest.mark.parametrize("kind", ["zarr", "h5", "parquet"])
def test_each_chunk_is_decoded_once_and_the_batches_are_those_from_memory(tmp_path, scratch, caplog, kind):
    reader = watched(path := write(tmp_path, kind))
    with Loader(reader, 32, store=small()) as loader:
        assert [plain(batch) for _ in range(2) for batch in loader] == epochs(watched(path))
        assert len(spill_files(scratch)) == 1
        assert not any(scratch.iterdir())
    assert decodes(reader.calls) == 1
    (message,) = logged(caplog, "does not fit")
    assert re.search(rf"about 1\.0\d MB go to a nameless file in {scratch}", message)
    del loader
    gc.collect()
    assert not spill_files(scratch)


@pytest.fixture(params=["compiled", "plain"])
def either_way(request, monkeypatch):
    """An install with no compiler maps the spill file for every read."""
    if request.param == "plain":
        monkeypatch.setattr("headrace.store._samples._files._scattered", None)


@pytest.mark.parametrize("width", [WIDTH, 1000, 10_000])
@pytest.mark.parametrize("uneven", [False, True])
def test_records_of_any_size_come_back_from_the_disk(width, uneven, either_way):
    class Rows(Counted):
        def read(self, indices):
            self.calls.append(indices)
            rows = [np.arange(width + uneven * (index % 7), dtype="f4") + index for index in indices]
            return {"samples": rows if uneven else np.stack(rows)}

    reader = Rows(400)
    with Loader(reader, 16, store=DataStore(memory=40 * 4 * width), collate_fn=list) as loader:
        for epoch in range(2):
            for step, batch in enumerate(loader):
                for row, index in zip(batch, loader.indices_at(epoch, step), strict=True):
                    assert np.array_equal(row["samples"], index + np.arange(width + uneven * (index % 7)))
    assert decodes(reader.calls, 400) == 1


def test_a_large_field_between_small_ones_comes_back_from_the_disk(either_way):
    class Rows(Counted):
        def read(self, indices):
            wide = indices[:, None].repeat(10_000, axis=1)
            return {"before": indices.astype("u1"), "samples": wide, "after": -indices}

    assert epochs(Rows(80), 3, 8, store=DataStore(memory=10**6)) == epochs(Rows(80), 3, 8)


def test_with_no_disk_an_epoch_takes_about_as_many_passes_as_the_data_is_larger(caplog):
    reader, held = Counted(), []
    read = reader.read
    with Loader(reader, 8, store=small(spill=False)) as loader:
        reader.read = lambda indices: held.append(loader.statistics().store.memory) or read(indices)
        batches = list(map(plain, loader))
        counted = loader.statistics().chunk_decodes
    assert not logged(caplog, "amplification")
    assert batches == epochs(Counted(), 1, 8)
    assert 5 < decodes(reader.calls) <= 15
    assert counted == pytest.approx(decodes(reader.calls), rel=0.02)
    assert MEMORY / 3 < max(held) <= MEMORY


def test_the_passes_and_the_price_of_a_weaker_order_are_told_before_any_sample_is_read(tmp_path, caplog):
    reader, early = watched(write(tmp_path, "zarr")), []
    read = reader.read_stored
    reader.read_stored = lambda indices: early.append(logged(caplog, "passes")) or read(indices)
    epochs(reader, 2, 32, store=small(spill=False))
    (message,) = logged(caplog, "passes")
    assert early[0] == [message]
    figures = (
        r"about (\d+) passes.*ByChunk\((\d+)\).* (\d+) chunks \D+(\d+), and (\d+) distinct labels \D+(\d+)"
    )
    passes, window, *mixing = map(int, re.findall(figures, message)[0])
    assert passes == pytest.approx(decodes(reader.calls) / 2, rel=0.3)
    reader, measured = watched(tmp_path / "rows.zarr"), []
    for size in (CHUNK, ROWS // 10):
        for options in ({"order": ByChunk(window)}, {}):
            loader = Loader(ByBatchInChunks(), 32, **options)
            measured.append(np.mean([len(set(batch.indices // size)) for batch in loader]))
    assert mixing == pytest.approx(measured, rel=0.35)
    epochs(reader, 1, 32, store=small(spill=False), order=ByChunk(window))
    assert decodes(reader.calls) <= 1.25
    assert len(logged(caplog, "passes")) == 1


class ByBatchInChunks(ByBatch):
    chunks = range(0, ROWS, CHUNK)

    def __init__(self):
        super().__init__(ROWS)


@pytest.mark.parametrize(
    "options", [{"order": ByChunk(3)}, {"shuffle": False}, {"shuffle": False, "workers": 0}]
)
def test_an_order_that_goes_through_the_chunks_needs_one_pass(options):
    got = epochs(reader := Counted(), 2, 20, store=small(spill=False), **options)
    assert got == epochs(Counted(), 2, 20, **options)
    assert decodes(reader.calls) <= 2 * 1.1


def test_a_disk_that_fills_only_slows_the_run(caplog):
    reader = Counted()
    with files_limited(5 * MEMORY):
        assert epochs(reader, store=small()) == epochs(Counted())
    assert len(logged(caplog, "can put no more in")) == 1
    assert 2 < decodes(reader.calls) < 20


def test_half_of_the_free_space_is_left(scratch, monkeypatch):
    def disk_usage(path):
        used = sum(Path(f"/proc/self/fd/{fd}").stat().st_size for fd in descriptors())
        return real(path)._replace(free=8 * MEMORY - used)

    def descriptors():
        return [x.name for x in Path("/proc/self/fd").iterdir() if str(scratch) in os.path.realpath(x)]

    real = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    readers, store = [Counted(ROWS // 2), Counted(ROWS // 2)], small()
    assert epochs(concat(*readers), 1, store=store) == epochs(concat(*[Counted(ROWS // 2)] * 2), 1)
    assert 4 * MEMORY <= disk_usage(scratch).free < 4.5 * MEMORY


@pytest.mark.parametrize(
    ("mount", "used"),
    [
        ("/dev/nvme0n1p2 {} xfs", True),
        ("tmpfs {} tmpfs", False),
        ("/dev/zram0 {} ext4", False),
        ("server:/export {} nfs4", False),
        ("10.0.0.1@o2ib:/work {} lustre", False),
        ("bucket {} fuse.gcsfuse", False),
    ],
)
def test_memory_and_network_mounts_are_not_spilled_to(tmp_path, scratch, monkeypatch, mount, used):
    (tmp_path / "mounts").write_text(f"none / ramfs rw 0 0\n{mount.format(scratch)} rw 0 0\n")
    monkeypatch.setattr("headrace.store._mounts._MOUNTS", tmp_path / "mounts")
    with Loader(Counted(400), 16, store=DataStore(memory=10_000)) as loader:
        assert len(list(loader)) == 25
        assert len(spill_files(scratch)) == used


def test_a_temporary_folder_in_real_memory_is_passed_over(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_TMPDIR", "/dev/shm")
    epochs(Counted(400), 1, store=DataStore(memory=10_000))
    (message,) = logged(caplog, "nameless file in")
    assert "/dev/shm" not in message


def test_the_default_store_spills_what_needs_decoding_and_leaves_plain_files_where_they_are(
    tmp_path, scratch
):
    zarr.create_array(tmp_path / "huge.zarr", shape=(10**10, 100), chunks=(10**3, 100), dtype="f8")
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", "f8", (10**8, 1000))
    for name, spills in (("huge.npy", 0), ("huge.zarr", 1)):
        before = psutil.Process().memory_info().rss
        with Loader(open_data(tmp_path / name), 4) as loader:
            assert loader.peek()["samples"].sum() == 0
            assert (loader.statistics().store is not None, len(spill_files(scratch))) == (spills, spills)
            assert psutil.Process().memory_info().rss - before < 200e6


@pytest.mark.parametrize("spill", ["auto", False])
def test_views_and_loaders_side_by_side_share_the_memory(tmp_path, spill):
    def batches(store):
        parts = split(windows(open_data(path), {"samples": [0, 1]}), validation=0.2, shuffle=False)
        train, validation = (Loader(part, 16, store=store) for part in parts.values())
        with train, validation:
            return [(plain(a), plain(b)) for a, b in zip(train, validation, strict=False)], list(
                map(plain, train)
            )

    zarr.create_array(path := tmp_path / "rows.zarr", data=values(np.arange(1200)), chunks=(CHUNK, WIDTH))
    assert batches(DataStore(memory=40_000, spill=spill)) == batches(None)


@pytest.mark.parametrize("spill", ["auto", False])
def test_tiles_of_a_row_larger_than_memory(tmp_path, spill):
    image = np.arange(512 * 512, dtype="f4").reshape(1, 512, 512)
    zarr.create_array(tmp_path / "map.zarr", data=image, chunks=(1, 128, 128))
    tiles = patches(open_data(tmp_path / "map.zarr"), (32, 32), stride=24)
    assert epochs(tiles, 1, 4, store=small(spill=spill)) == epochs(patches(image, (32, 32), stride=24), 1, 4)


@pytest.mark.parametrize("spill", ["auto", False])
def test_a_bad_sample_is_named_or_skipped_as_ever(spill):
    class Holed(Counted):
        def read(self, indices):
            if 777 in indices:
                raise ValueError("torn")
            return super().read(indices)

    with pytest.raises(ValueError, match="while reading sample 777"):
        epochs(Holed(1200), store=DataStore(memory=40_000, spill=spill))
    found = epochs(Holed(1200), 1, store=DataStore(memory=40_000, spill=spill), skip_bad=1)
    assert found == epochs(Holed(1200), 1, skip_bad=1)


def test_a_reader_that_fails_everywhere_is_reported_before_a_pass_is_through():
    class Gone(Counted):
        def read(self, indices):
            rows = super().read(indices)
            if len(self.calls) > 1:
                raise OSError("gone")
            return rows

    with pytest.raises(OSError, match="gone"):
        epochs(reader := Gone(100 * ROWS), store=DataStore(memory=100 * MEMORY, spill=False), workers=0)
    assert len(reader.calls) < 500


def test_a_loop_that_ends_early_frees_the_rows_and_reads_no_more():
    with Loader(reader := Counted(), 8, store=small(spill=False)) as loader:
        loader.peek()
        assert decodes(reader.calls) < 0.2
        for _ in loader:
            assert loader.statistics().store.memory
            break
        calls, deadline = len(reader.calls), time.monotonic() + 30
        while loader.statistics().store.memory and time.monotonic() < deadline:
            time.sleep(0.01)
        assert (loader.statistics().store.memory, len(reader.calls)) == (0, calls)


async def test_inside_trio_too():
    async with Loader(Counted(1200), 32, store=DataStore(memory=40_000, spill=False)).open() as epoch:
        found = [plain(batch) for _ in range(2) async for batch in epoch]
    assert found == await trio.to_thread.run_sync(epochs, Counted(1200))


def test_labels_in_one_chunk_are_not_decoded_again_for_each_chunk_of_the_samples(tmp_path):
    reader = open_data(path := write(tmp_path, "zarr"))
    assert reader[0]["labels"] == 0
    (path / "labels/c/0").unlink()
    assert reader[ROWS - 1]["labels"] == 9


def test_a_long_first_pass_has_a_bar_on_a_terminal():
    program = """
import time
from headrace.stages import Loader
from headrace.store import DataStore
from headrace.store._samples import _overflow
from support.overflow import MEMORY, Counted
_overflow._BAR_DELAY, _overflow._BAR_PAUSE = 0.01, 0.02
class Slow(Counted):
    def read(self, indices):
        time.sleep(0.1)
        return super().read(indices)
next(iter(Loader(Slow(), 64, store=DataStore(memory=MEMORY, spill=False))))
"""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with os.fdopen(screen, "rb", buffering=0) as shown:
        subprocess.run(
            [sys.executable, "-c", program], stderr=terminal, check=True, cwd=Path(__file__).parents[1]
        )
        os.close(terminal)
        text = b""
        with suppress(OSError):
            while more := shown.read(4096):
                text += more
    assert re.search(rb"passes over it.*first pass: .*\d+/100 ", text, re.DOTALL)


@pytest.mark.parametrize(
    ("ranks", "joined_by"), [(1, "mpi"), pytest.param(3, "torch", marks=pytest.mark.long)]
)
def test_ranks_pool_their_memory_and_a_killed_run_goes_on_with_the_same_batches(
    tmp_path, scratch, ranks, joined_by
):
    program = "from support import overflow; report(overflow.{}())"
    killed = run(ranks, program.format("killed"), tmp_path, engine=joined_by)
    assert killed.returncode != 0
    assert not any(scratch.iterdir())
    found = reports(4 - ranks, program.format("resumed"), tmp_path, engine=joined_by)
    with Loader(Counted(), BATCH) as loader:
        unbroken = [sorted(batch.indices.tolist()) for _ in range(2) for batch in loader]
    for name in ("memory", "spill", "passes"):
        before = json.loads((tmp_path / f"{name}.json").read_text())["batches"]
        after = [sorted(chain(*shares)) for shares in zip(*(x[name]["batches"] for x in found), strict=True)]
        assert before + after == unbroken
    counts = {name: sum(x[name]["decodes"] for x in found) for name in found[0]}
    assert counts["memory"] == pytest.approx(1) == counts["spill"]
    # A little more than an epoch, with the same memory in all.
    assert counts["passes"] <= 18


def test_small_rows_that_lie_far_apart_come_back_from_the_disk(either_way):
    assert epochs(Counted(400), 2, 2, store=DataStore(memory=0), workers=0) == epochs(Counted(400), 2, 2)
