import warnings

import numpy as np
import pytest
import tensorstore
import zarr
from numpy.testing import assert_array_equal

from headrace.stages import open_data

VALUES = np.arange(120, dtype=np.int32).reshape(40, 3)
ROWS = [39, 0, 12, 1, 39, 13, 2]


def file_reads():
    (metric,) = [
        metric
        for metric in tensorstore.experimental_collect_matching_metrics("/tensorstore/kvstore/file/", True)
        if metric["name"].endswith("/open_read")
    ]
    return metric["values"][0]["value"]


@pytest.mark.parametrize(
    "layout", [{"zarr_format": 2}, {"zarr_format": 2, "order": "F"}, {}, {"shards": (20, 3)}]
)
def test_layouts(tmp_path, layout):
    zarr.create_array(tmp_path, data=VALUES, chunks=(10, 3), **layout)
    reader = open_data(tmp_path)
    assert_array_equal(reader.read(ROWS)["samples"], VALUES[ROWS], strict=True)
    assert reader.chunks.tolist() == [0, 10, 20, 30]


def test_each_needed_chunk_is_read_once(tmp_path):
    zarr.create_array(tmp_path, data=VALUES, chunks=(10, 3))
    reader = open_data(tmp_path)
    before = file_reads()
    reader.read(ROWS)
    assert file_reads() - before == 3


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (20,)}])
def test_variable_length_text(tmp_path, layout):
    names = [f"é{row}" for row in range(40)]
    zarr.create_array(tmp_path, shape=(40,), dtype=str, chunks=(10,), **layout)[:] = names
    assert open_data(tmp_path).read(ROWS)["samples"] == [names[row] for row in ROWS]


def test_nested_names_stray_files_and_a_damaged_neighbour(tmp_path):
    group = zarr.open_group(tmp_path, mode="w")
    group.create_array("kind", data=VALUES[:, 0], chunks=(40,))
    group.create_array("sky/images", data=VALUES, chunks=(16, 3))
    (tmp_path / ".DS_Store").touch()
    assert list(open_data(tmp_path).fields) == ["kind", "sky/images"]
    assert open_data(tmp_path).chunks.tolist() == [0, 16, 32]
    (tmp_path / "kind" / "zarr.json").write_text("{")
    with pytest.raises(ValueError, match="kind' has Zarr metadata that is damaged"):
        open_data(tmp_path)
    assert open_data(tmp_path, fields={"samples": "sky/images"})[1]["samples"].tolist() == [3, 4, 5]


@pytest.mark.parametrize("dtype", ["int32", str])
def test_a_damaged_chunk_spoils_only_its_rows(tmp_path, dtype):
    values = np.arange(1, 21).astype(dtype)
    zarr.create_array(tmp_path / "a.zarr", shape=(20,), dtype=dtype, chunks=(10,))[:] = values
    (tmp_path / "a.zarr/c/1").write_bytes(b"damaged")
    reader = open_data(tmp_path / "a.zarr")
    assert reader[9]["samples"] == values[9]
    with pytest.raises(ValueError, match=r"a chunk of .*a\.zarr' could not be read"):
        reader[10]


def test_billions_of_chunks_open_in_little_memory(tmp_path):
    zarr.create_array(tmp_path, shape=(3 * 10**9,), dtype="uint8", chunks=(1,))[-1] = 7
    reader = open_data(tmp_path)
    assert len(reader.chunks) <= 2**20
    assert reader.read([3 * 10**9 - 1, 0])["samples"].tolist() == [7, 0]


def test_stores_of_other_programs_read_as_in_zarr_python(shared):
    root = shared / "formats" / "zarr"
    compared = 0
    for path in sorted({file.parent for name in ("zarr.json", ".zarray") for file in root.rglob(name)}):
        with warnings.catch_warnings(action="ignore"):
            node = zarr.open(path, mode="r")
        if isinstance(node, zarr.Array):
            expected = node[...].astype(node.dtype.newbyteorder("="))
            reader = open_data(path)
            for rows in [np.arange(len(expected)), np.array([4, 0, 4, 2])]:
                assert_array_equal(
                    reader.read(rows)["samples"], expected[rows], strict=True, err_msg=str(path)
                )
            compared += 1
    assert compared >= 40
