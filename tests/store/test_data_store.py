"""The store in one process."""

import gc
import logging
import os
import subprocess
import threading
import weakref
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline import _background as background
from headrace.stages import ByChunk, Loader, concat, open_data, subset
from headrace.store import DataStore
from headrace.store._samples._ownership import Ownership
from support.loading import READERS, ByBatch, BySample, check_resumes_everywhere, plain, worker_threads

Pair = namedtuple("Pair", "x y")


def chunked(size, rows):
    reader = ByBatch(size)
    reader.chunks = np.arange(0, size, rows)
    return reader


def epochs(reader, count=2, batch_size=8, **options):
    with Loader(reader, batch_size, **options) as loader:
        return [plain(batch) for _ in range(count) for batch in loader]


@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=20), ranks=st.integers(1, 7), whole=st.booleans()
)
def test_each_sample_has_one_owner_and_one_slot(sizes, ranks, whole):
    bounds = np.cumsum([0, *sizes])
    indices = np.arange(bounds[-1])
    shares = [Ownership(len(indices), bounds[:-1] if whole else None, rank, ranks) for rank in range(ranks)]
    for share in shares:
        own = indices[share.owner_of(indices) == share.rank]
        assert share.slot_of(own).tolist() == list(range(share.samples))
        assert share.indices_of(np.unique(share.unit_of(own))).tolist() == own.tolist()
        assert share.most_samples == max(other.samples for other in shares)
    assert sum(share.samples for share in shares) == len(indices)


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("mode", ["lazy", "preload", "node"])
def test_the_store_changes_no_batch_and_reads_once(kind, mode):
    before = worker_threads()
    assert epochs(reader := kind(100), 3, store=DataStore(mode)) == epochs(kind(100), 3)
    assert sorted(reader.asked) == list(range(100))
    assert worker_threads() <= before


def test_preload_reads_only_what_the_loader_can_reach_and_before_any_batch():
    Loader(subset(reader := ByBatch(100), indices=[5, 70, 5]), 2, store=DataStore("preload"))
    assert sorted(reader.asked) == [5, 70]


def test_whole_chunks_are_read():
    calls = []

    class Watched(ByBatch):
        chunks = range(0, 1000, 100)

        def read(self, indices):
            calls.append(indices.tolist())
            return super().read(indices)

    epochs(Watched(1000), store=DataStore())
    assert all(Counter(index // 100 for index in call).most_common()[-1][1] == 100 for call in calls)
    assert sum(map(len, calls)) == 1000


def test_a_bad_sample_that_no_loader_wants_does_not_spoil_its_chunk():
    class Holed(ByBatch):
        chunks = (0, 10)

        def read(self, indices):
            if 13 in indices:
                raise KeyError(13)
            return super().read(indices)

    assert epochs(subset(Holed(20), first=13), store=DataStore()) == epochs(ByBatch(13))
    with pytest.raises(KeyError, match="while reading sample 13"):
        epochs(Holed(20), store=DataStore())


def watched_chunks(folder, size):
    """A reader of Zarr chunks of ten rows, and for each call that succeeds, its rows counted by chunk."""
    zarr.create_array(folder, data=np.arange(size), chunks=(10,))
    reader, calls = open_data(folder), []
    read = reader.read_stored

    def watched(indices):
        columns = read(indices)
        calls.append(Counter((indices // 10).tolist()))
        return columns

    reader.read_stored = watched
    return reader, calls


def test_small_chunks_share_a_call_up_to_a_size_and_are_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.stages._fetching._stores._BYTES_READ_TOGETHER", 40 * (8 + 8))
    reader, calls = watched_chunks(tmp_path, 400)
    loader = Loader(reader, 20, store=(store := DataStore()), workers={"read": 2})
    background.run(next(iter(store._leases)).cache.filling.fill, np.arange(0, 400, 20))
    assert list(map(len, calls)) == [4] * 5
    assert all(batch["samples"].tolist() == batch.indices.tolist() for _ in range(2) for batch in loader)
    assert sum(calls, Counter()) == dict.fromkeys(range(40), 10)


def test_chunks_of_text_share_no_call_since_their_size_is_unknown(tmp_path):
    zarr.create_array(tmp_path, shape=(400,), dtype=str, chunks=(10,))[:] = ["words"] * 400
    reader, sizes = open_data(tmp_path), []
    read = reader.read_stored
    reader.read_stored = lambda indices: sizes.append(len(indices)) or read(indices)
    Loader(reader, 20, store=(store := DataStore()), workers={"read": 2})
    background.run(next(iter(store._leases)).cache.filling.fill, np.arange(0, 400, 20))
    assert sizes == [20] * 10


def test_the_neighbours_of_a_bad_chunk_are_still_read_whole(tmp_path):
    reader, calls = watched_chunks(tmp_path, 60)
    (tmp_path / "c/2").write_bytes(b"damaged")
    Loader(reader, 1, store=(store := DataStore()), workers={"read": 1})
    filling = next(iter(store._leases)).cache.filling
    background.run(filling.fill, np.arange(0, 60, 10))
    calls.clear()  # those that looked for the sample at fault
    assert background.run(filling.fill, np.arange(0, 60, 10)) == 6
    assert sorted(calls, key=min) == [{chunk: 10} for chunk in (0, 1, 3, 4, 5)]
    assert background.run(filling.fill, np.arange(60)) == 10


def test_samples_come_back_as_they_were():
    whole = torch.arange(100_000.0).reshape(-1, 2)
    samples = [Pair(whole[i], {"b": whole[i].bfloat16(), "s": "é" * i, "n": np.int8(i)}) for i in range(5)]
    store = DataStore(memory=10_000)
    for _ in range(2):
        got = Loader(samples, 5, shuffle=False, collate_fn=list, store=store).peek()
        assert list(map(repr, got)) == list(map(repr, samples))
    assert not next(iter(store._leases)).cache.shelves.full


def test_reads_of_differing_shapes_and_odd_types_are_kept_apart():
    class Padding(ByBatch):
        def read(self, indices):
            width = indices.max() + 1
            times = indices.astype("datetime64[D]")
            return {
                "x": (np.arange(width) <= indices[:, None]),
                "t": times,
                "none": np.empty((len(indices), 0)),
            }

    for batch in list(Loader(Padding(30), 4, store=DataStore("preload"))):
        assert [row.sum().item() for row in batch["x"]] == (batch.indices + 1).tolist()
        assert batch["t"] == list(batch.indices.astype("datetime64[D]"))


def test_samples_that_cannot_be_kept_are_explained():
    with pytest.raises(TypeError, match="the store cannot keep this reader's samples"):
        list(Loader([threading.Lock()], 1, collate_fn=list, store=DataStore()))


def test_the_cap_covers_all_of_a_stores_readers_and_the_rest_is_read_again(caplog):
    readers, store = [ByBatch(50), ByBatch(50)], DataStore(memory=60 * 24, spill=False)
    assert epochs(concat(*readers), store=store) == epochs(concat(ByBatch(50), ByBatch(50)))
    assert sum(sum(lease.cache.shelves.used) for lease in store._leases) == 60 * 24
    counts = Counter((place, index) for place, reader in enumerate(readers) for index in reader.asked)
    assert sum(count == 1 for count in counts.values()) == 60
    assert "The store is full" in caplog.text


def test_what_exceeds_memory_spills_and_leaves_no_file(tmp_path):
    store = DataStore(memory=1000, spill=tmp_path / "new")
    assert epochs(reader := BySample(200), store=store) == epochs(BySample(200))
    in_memory, on_disk = next(iter(store._leases)).cache.shelves.used
    assert in_memory <= 1000 < on_disk
    assert len(reader.asked) == 200
    assert not any((tmp_path / "new").iterdir())


def test_a_store_keeps_its_samples_for_a_later_loader_and_goes_with_its_last_user():
    reader, store = ByBatch(20), DataStore()
    assert epochs(reader, store=store) == epochs(reader, store=store)
    assert len(reader.asked) == 20
    gone = threading.Event()
    weakref.finalize(reader, gone.set)
    del reader, store
    assert any(gc.collect() is None or gone.wait(0.1) for _ in range(100))


def test_auto_keeps_a_file_but_never_a_users_reader(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=np.ones((40, 2), "f4"), chunks=(10, 2))
    reader = open_data(tmp_path / "a.zarr")
    kept, fresh = Loader(reader, 40), Loader(reader, 40, store=None)
    assert kept.peek()["samples"].mean() == 1
    array[:] = 2
    assert kept.peek()["samples"].mean() == 1
    with pytest.raises(OSError, match=r"a\.zarr"):
        fresh.peek()
    epochs(own := ByBatch(10))
    assert len(own.asked) >= 20


def test_high_read_amplification_is_logged_once(caplog):
    with caplog.at_level(logging.WARNING):
        epochs(chunked(3000, 500), 1, store=DataStore(), batch_size=10)
        assert not caplog.records
        epochs(chunked(3000, 500), 1, batch_size=10, workers=0)
    (record,) = caplog.records
    assert "Read amplification is" in record.message
    assert "order=ByChunk()" in record.message


def test_the_chunk_wise_order_mixes_a_window_at_a_time():
    first, second = np.reshape([x[2] for x in epochs(chunked(600, 10), 2, 40, order=ByChunk(4))], (2, -1))
    assert sorted(first) == sorted(second) == list(range(600))
    assert first[:8].tolist() == [569, 135, 597, 596, 139, 599, 134, 131]
    assert {len(set(window // 10)) for window in first.reshape(-1, 40)} == {4}
    assert set(first[:40] // 10) != set(second[:40] // 10)
    check_resumes_everywhere(lambda: Loader(chunked(23, 4), 5, order=ByChunk(2)))


def test_a_dropped_store_frees_its_memory_without_the_collector():
    gc.disable()
    try:
        epochs(ByBatch(100), store=(store := DataStore()))
        freed = threading.Event()
        weakref.finalize(next(iter(store._leases)).cache.shelves._memory, freed.set)
        del store
        assert freed.wait(20)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataStore("eager"), "mode must be one of"),
        (lambda: DataStore(memory="4GB"), "memory must be a whole number"),
        (lambda: DataStore(spill=True), "spill must be"),
        (lambda: Loader(ByBatch(9), 3, store=True), "store must be"),
        (lambda: Loader(ByBatch(9), 3, order=ByChunk()), "ByBatch has none"),
        (
            lambda: Loader(type("R", (ByBatch,), {"chunks": [0, 9]})(9), 3, store=DataStore()),
            "stay below its length of 9",
        ),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_stores_that_may_grow_large_do_not_stop_a_fork():
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    loaders = [Loader(ByBatch(4), 4, store=DataStore(memory=half)) for _ in range(4)]
    assert all(len(loader.peek()["samples"]) == 4 for loader in loaders)
    # With a function to call in the child, this is a real fork and not a vfork.
    assert subprocess.run(["true"], preexec_fn=os.getpid).returncode == 0
