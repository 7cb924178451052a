import base64
import pickle
import shutil
import struct
import warnings
from zipfile import ZipFile

import numpy as np
import pytest
import tensorstore
import zarr
from numpy.testing import assert_array_equal
from zarr.codecs import BytesCodec

from headrace.stages import open_data

VALUES = np.arange(120, dtype=np.int32).reshape(40, 3)
ROWS = [39, 0, 12, 1, 39, 13, 2]
#: No two of them share a chunk of ten rows.
RUNS = [*range(3, 12), 25, 38, 39]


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


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "f2", ">f8", ">c8"])
@pytest.mark.parametrize(
    "layout",
    [
        {"zarr_format": 2, "order": "F"},
        {"shards": (20, 4), "dimension_names": ("time", "x"), "serializer": BytesCodec(endian="big")},
    ],
)
def test_runs_of_rows_in_different_chunks(tmp_path, layout, dtype):
    values = (VALUES % 7).astype(dtype)
    zarr.create_array(tmp_path, data=values, chunks=(10, 2), **layout)
    expected = values[RUNS].astype(values.dtype.newbyteorder("="))
    assert_array_equal(open_data(tmp_path).read(RUNS)["samples"], expected, strict=True)


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": (20, 3)}])
def test_a_missing_chunk_among_runs(tmp_path, layout):
    array = zarr.create_array(tmp_path, data=VALUES, chunks=(10, 3), fill_value=-1, **layout)
    array[20:30] = -1
    assert_array_equal(open_data(tmp_path).read(RUNS)["samples"], array[...][RUNS])
    with pytest.raises(ValueError, match=r"is missing.*strict=False"):
        open_data(tmp_path, strict=True).read(RUNS)


def test_a_damaged_chunk_among_runs(tmp_path):
    zarr.create_array(tmp_path, data=VALUES, chunks=(10, 3))
    (tmp_path / "c/2/0").write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"a chunk of .* could not be read"):
        open_data(tmp_path).read(RUNS)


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
            reader = open_data(path, coordinates=False)
            for rows in [np.arange(len(expected)), np.array([4, 0, 4, 2])]:
                assert_array_equal(
                    reader.read(rows)["samples"], expected[rows], strict=True, err_msg=str(path)
                )
            compared += 1
    assert compared >= 40


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (20,)}])
@pytest.mark.parametrize("dtype", ["int32", str])
def test_strict_fails_on_a_missing_chunk(tmp_path, layout, dtype):
    array = zarr.create_array(tmp_path, shape=(40,), dtype=dtype, chunks=(10,), **layout)
    array[:10] = np.arange(1, 11).astype(dtype)
    strict = open_data(tmp_path, strict=True)
    assert strict[9]["samples"] == array[9]
    for row in (10, 39):  # In the sharded array: a chunk that its shard lacks, and a missing shard.
        assert open_data(tmp_path)[row]["samples"] == array.fill_value
        with pytest.raises(ValueError, match=r"is missing.*strict=False"):
            strict[row]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("inside", [".", "sky.zarr"])
def test_a_zipped_folder(tmp_path, version, inside):
    group = zarr.open_group(tmp_path / "sky.zarr", mode="w", zarr_format=version)
    group.create_array("a/b", data=VALUES, chunks=(10, 3), shards=(20, 3) if version == 3 else None)
    root = tmp_path / "sky.zarr" if inside == "." else tmp_path
    path = shutil.make_archive(tmp_path / "sky", "zip", root, inside)
    with ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/.zgroup", "left by macOS")
        archive.writestr("notes.npy", "not an array")
    reader = pickle.loads(pickle.dumps(open_data(path, strict=True)))
    assert_array_equal(reader.read(ROWS)["a/b"], VALUES[ROWS], strict=True)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_store_gives_the_last_of_a_rewritten_key(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        array = zarr.create_array(store, data=VALUES, chunks=(10, 3))
        array[:10] = 7
        array.attrs["scale_factor"] = 2.0
    assert open_data(tmp_path / "a.zip").read([0, 10])["samples"].tolist() == [[14, 14, 14], [60, 62, 64]]


@pytest.mark.parametrize("index", ["start", "end"])
def test_strict_reads_the_index_of_shards_in_a_zip_store(tmp_path, index):
    values = np.arange(1, 36).reshape(7, 5)
    values[6, 4] = 0  # a chunk of nothing but the fill value, which is not stored
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(
            store, data=values, chunks=(2, 2), shards={"shape": (4, 4), "index_location": index}
        )
    reader = open_data(tmp_path / "a.zip", strict=True)
    assert_array_equal(reader.read([5, 0, 3])["samples"], values[[5, 0, 3]])
    with pytest.raises(ValueError, match=r"is missing.*c/1/1"):
        reader[6]


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "f2", "c8", "U1", "S4", "M8[s]", [("a", "i4"), ("b", "f4")]]
)
def test_strict_tells_any_value_from_a_gap_in_a_zip_store(tmp_path, version, dtype):
    values = np.arange(1, 257).reshape(128, 2).astype(dtype)
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        options = {"zarr_format": version, "config": {"write_empty_chunks": True}}
        zarr.create_array(store, shape=(128, 3), dtype=dtype, chunks=(64, 1), **options)[:, :2] = values
    reader = open_data(tmp_path / "a.zip", strict=True, dimension=1)
    whole = open_data(tmp_path / "a.zip", dimension=1)
    np.testing.assert_equal(reader.read([1, 0]), whole.read([1, 0]))
    with pytest.raises(ValueError, match=r"is missing.*0[./]2"):
        reader.read([0, 2])


def test_structured_arrays_in_a_group(tmp_path):
    records = np.array([(1, 2.5)], [("n", "i4"), ("x", "f4")])
    zarr.open_group(tmp_path, mode="w", zarr_format=2).create_array("t", data=records)
    assert open_data(tmp_path)[0] == {"t/n": 1, "t/x": 2.5}
    assert open_data(tmp_path, fields={"labels": "t/n"})[0] == {"labels": 1}


def test_an_absurd_chunk_or_sample_is_refused(tmp_path):
    zarr.create_array(tmp_path / "chunk", shape=(4, 10**6, 10**6), dtype="uint8", chunks=(1, 10**6, 10**6))
    with pytest.raises(ValueError, match="past the limit of 8 GiB"):
        open_data(tmp_path / "chunk")
    zarr.create_array(tmp_path / "row", shape=(4, 10**6, 10**6), dtype="uint8", chunks=(1, 10, 10))
    with pytest.raises(ValueError, match=r"past the limit of 8 GiB.*patches"):
        open_data(tmp_path / "row")[0]


def add_as_xarray(group, name, data, dimensions, fill=None, **attributes):
    """The metadata that xarray 2026.9 writes."""
    if group.metadata.zarr_format == 2:
        options = {"fill_value": fill, "attributes": {**attributes, "_ARRAY_DIMENSIONS": dimensions}}
    else:
        if isinstance(fill, float):
            fill = base64.b64encode(struct.pack("<d", fill)).decode()
        marks = {} if fill is None else {"_FillValue": fill}
        options = {"dimension_names": dimensions, "attributes": attributes | marks}
    group.create_array(name, data=data, **options)


@pytest.mark.parametrize("version", [2, 3])
def test_xarrays_coordinates_and_encodings(tmp_path, version):
    group = zarr.open_group(tmp_path, mode="w", zarr_format=version)
    add_as_xarray(group, "time", np.arange(3), ["time"], bounds="spans")
    add_as_xarray(group, "spans", np.ones((3, 2)), ["time", "side"])
    add_as_xarray(group, "height", np.array(2.0), [])
    add_as_xarray(group, "count", np.arange(3), ["time"], coordinates="height")
    add_as_xarray(group, "rain", np.float32([0, 1e20, -9]), ["time"], 1e20, missing_value=-9)
    add_as_xarray(group, "heat", np.int16([0, 4, -1]), ["time"], -1, scale_factor=0.5, add_offset=270.0)
    add_as_xarray(group, "level", np.int8([-2, -1, 3]), ["time"], -1, _Unsigned="true")
    add_as_xarray(group, "wet", np.int8([1, 0, 1]), ["time"], dtype="bool")
    expected = {
        "count": np.arange(3),
        "heat": np.array([270, 272, np.nan]),
        "level": np.float32([254, np.nan, 3]),
        "rain": np.float32([0, np.nan, np.nan]),
        "wet": np.array([True, False, True]),
    }
    columns = open_data(tmp_path).read([0, 1, 2])
    assert list(columns) == list(expected)
    for name, values in expected.items():
        assert_array_equal(columns[name], values, strict=True)
    assert open_data(tmp_path, fields={"when": "time"})[2] == {"when": 2}

    add_as_xarray(group, "land", np.ones(3), ["lat"])
    assert list(open_data(tmp_path).fields) == list(expected)
    with pytest.raises(ValueError, match=r"first dimension .*'lat' in 'land'"):
        open_data(tmp_path, coordinates=False)


def test_a_cube_from_xarray_leaves_out_its_coordinates(shared):
    reader = open_data(shared / "formats/zarr/xcube/2.zarr")
    assert list(reader.fields) == ["c2rcc_flags", "conc_chl", "conc_tsm", "kd489", "quality_flags"]
