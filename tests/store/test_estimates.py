"""What the store expects of data that may not fit in its memory, where first looks mislead."""

import io
import re
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from headrace.stages import Loader, concat, open_data, patches, subset
from headrace.store import DataStore
from support.overflow import CHUNK, MEMORY, ROWS, Counted, decodes, values


@pytest.mark.parametrize("spill", ["auto", False])
def test_text_that_is_stored_far_smaller_stays_within_the_memory(tmp_path, caplog, spill):
    table = pa.table({"text": ["abcdefghij"[row % 10] * 1000 for row in range(20_000)]})
    pq.write_table(table, tmp_path / "text.parquet", row_group_size=1000)
    store = DataStore(memory=100_000, spill=spill)
    with Loader(open_data(tmp_path / "text.parquet"), 8, store=store) as loader:
        assert max(loader.statistics().store.memory for _ in islice(loader, 5)) <= 100_000
    (size,) = re.findall(r"(?:has|about) ([\d.]+) MB", caplog.text)
    assert float(size) == pytest.approx(20, rel=0.1)


def test_rows_that_prove_larger_than_the_first_chunks_stay_near_the_memory():
    class Growing(Counted):
        def read(self, indices):
            self.calls.append(indices)
            held.append(loader.statistics().store.memory)
            first = self.calls[0][0] // CHUNK
            return {"samples": [np.zeros(200 if row // CHUNK == first else 2000, "u1") for row in indices]}

    held, store = [], DataStore(memory=500_000, spill=False)
    with Loader(Growing(), 8, store=store, collate_fn=list, processes=0) as loader:
        next(iter(loader))
    assert max(held) <= 1.25 * 500_000


@pytest.mark.parametrize("mode", ["lazy", "preload"])
@pytest.mark.parametrize("spill", ["auto", False])
def test_a_part_that_fits_stays_in_memory_however_large_the_whole(caplog, mode, spill):
    reader, store = Counted(), DataStore(mode, memory=MEMORY, spill=spill)
    for rows in (range(200), range(3000, 3080), range(200)):
        with Loader(subset(reader, indices=rows), 16, store=store) as loader:
            for batch in loader:
                assert np.array_equal(batch["samples"], values(batch.indices + rows[0]))
    assert sum(map(len, reader.calls)) == 280
    assert not caplog.text


def test_the_whole_is_gathered_after_a_part_that_fitted():
    reader, store = Counted(), DataStore(memory=MEMORY, spill=False)
    for data in (subset(reader, indices=range(200)), reader):
        with Loader(data, 32, store=store) as loader:
            assert all(np.array_equal(batch["samples"], values(batch.indices)) for batch in loader)
    assert decodes(reader.calls) <= 15


def test_the_figure_for_decodes_is_one_when_each_chunk_is_decoded_once(tmp_path):
    zarr.create_array(tmp_path / "map.zarr", data=np.ones((1, 256, 256), "f4"), chunks=(1, 128, 128))
    rows = {"samples": values(np.arange(ROWS)), "labels": np.arange(ROWS)}
    for reader in (patches(open_data(tmp_path / "map.zarr"), (32, 32), stride=16), concat(Counted(), rows)):
        with Loader(reader, 25, store=DataStore(), transforms=[lambda batch: batch], processes=0) as loader:
            assert sum(len(batch.indices) for batch in loader) == len(reader)
            assert loader.statistics().chunk_decodes == pytest.approx(1)


def test_what_passes_would_drop_is_not_preloaded(caplog):
    with Loader(reader := Counted(), 32, store=DataStore("preload", memory=MEMORY, spill=False)) as loader:
        assert decodes(reader.calls) < 0.05
        next(iter(loader))
    (record,) = caplog.records
    assert "passes over it" in record.message


@pytest.mark.parametrize("spill", ["auto", False])
def test_shards_that_were_unpacked_to_the_disk_need_no_spill_and_no_passes(tmp_path, caplog, spill):
    for shard in range(10):
        with tarfile.open(tmp_path / f"{shard}.tar.gz", "w:gz") as archive:
            for row in range(20 * shard, 20 * shard + 20):
                member = tarfile.TarInfo(f"{row}.txt")
                member.size = 1000
                archive.addfile(member, io.BytesIO(b"%1000d" % row))
    reader = open_data(tmp_path / "*.tar.gz", fields={"samples": "txt"})
    with Loader(reader, 16, store=DataStore(memory=20_000, spill=spill)) as loader:
        assert all(list(map(int, batch["samples"])) == batch.indices.tolist() for batch in loader)
        assert loader.statistics().chunk_decodes is None
    (record,) = caplog.records
    assert "The store is full" in record.message
