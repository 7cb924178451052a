import io
import pickle
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy import nan
from numpy.testing import assert_equal
from PIL import Image

from headrace.stages import Loader, open_data
from headrace.store import DataStore


@pytest.fixture
def write(tmp_path):
    def write_columns(columns, name="t.parquet", row_group_size=2, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, row_group_size=row_group_size, **options)
        return path

    return write_columns


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    ("column", "dtype", "shape", "expected"),
    [
        (pa.array([1, 2, 3], pa.int8()), "int8", (), [1, 2, 3]),
        ([1, 2, None], "float64", (), [1, 2, nan]),
        ([True, False, None], "float64", (), [1, 0, nan]),
        (np.float16([1.5, 2, nan]), "float16", (), [1.5, 2, nan]),
        ([Decimal("0.57"), None, Decimal("-1.10")], "float64", (), [0.57, nan, -1.1]),
        ([None, None, None], "float64", (), [nan, nan, nan]),
        ([date(2024, 1, 5)] * 3, "M8[D]", (), np.array(["2024-01-05"] * 3, "M8[D]")),
        (pa.array([0, 1, None], pa.timestamp("ms", "UTC")), "M8[ms]", (), np.array([0, 1, "NaT"], "M8[ms]")),
        (["b", None, "a"], str, (), ["b", "", "a"]),
        (pa.array(["b", "b", "a"]).dictionary_encode(), str, (), ["b", "b", "a"]),
        ([b"\xff", b"", None], object, (), [b"\xff", b"", None]),
        ([[1, 2], [3, 4], [5, 6]], "int64", (2,), [[1, 2], [3, 4], [5, 6]]),
        (pa.array([[1], [2], [3]], pa.list_(pa.float32(), 1)), "float32", (1,), [[1], [2], [3]]),
        ([[[1, 2]], [[3, 4]], [[5, None]]], "float64", (1, 2), [[[1, 2]], [[3, 4]], [[5, nan]]]),
        ([[1, 2], [3, 4], [5]], "int64", (None,), [[1, 2], [3, 4], [5]]),
        ([[1], [2], []], "int64", (None,), [[1], [2], []]),
        ([[1], None, [2, 3]], "int64", (None,), [[1], [], [2, 3]]),
        ([["a"], [], ["b", "c"]], object, (None,), [["a"], [], ["b", "c"]]),
    ],
)
def test_types(write, column, dtype, shape, expected, statistics):
    reader = open_data(write({"x": column}, write_statistics=statistics))
    assert (reader.fields["x"].dtype, reader.fields["x"].shape) == (np.dtype(dtype), shape)
    order = [2, 0, 2, 1]
    found = reader.read(order)["x"]
    assert_equal(list(found), [expected[index] for index in order])
    if isinstance(found, np.ndarray):
        assert found.dtype == dtype and found.flags.writeable
    assert len(reader.read([])["x"]) == 0


@pytest.mark.parametrize("store", [None, DataStore()])
def test_a_loader_gets_packed_fields_and_classes(write, store):
    rows = range(7)
    path = write(
        {"a": rows, "v": [[row, -row] for row in rows], "kind": list("bababab"), "s": list("tuvwxyz")}
    )
    reader = open_data(path, fields={"samples": ["a", "v"], "labels": "kind", "s": "s"})
    assert reader.chunks.tolist() == [0, 2, 4, 6]
    assert reader.slice_points("samples") == [0, 1, 3]
    assert reader.fields["labels"].classes == ("a", "b")
    (batch,) = Loader(pickle.loads(pickle.dumps(reader)), 7, store=store)
    order = batch.indices.tolist()
    assert batch["samples"].tolist() == [[row, row, -row] for row in order]
    assert batch["labels"].tolist() == [1 - row % 2 for row in order]
    assert batch["s"] == ["tuvwxyz"[row] for row in order]


def test_only_the_row_groups_asked_for_are_read(write):
    path = write({"x": [1.0, 2.0, 3.0, 4.0]}, use_dictionary=False)
    data, start = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(0).data_page_offset
    data[start : start + 8] = b"\xff" * 8
    path.write_bytes(data)
    reader = open_data(path)
    assert reader.read([1, 0])["x"].tolist() == [2, 1]
    with pytest.raises(ValueError, match=r"'x' in row group 1 of .*t\.parquet' is damaged"):
        reader.read([2])


def test_struct_members_are_columns_and_pandas_index_is_left_out(write):
    reader = open_data(
        write({"p": [{"x": 1, "y": "a"}, None], "a.b": [1, None], "__index_level_0__": [7, 9]})
    )
    assert_equal(reader.read([0, 1]), {"p.x": [1, nan], "p.y": ["a", ""], "a.b": [1, nan]})


def test_missing_values_are_placed(write):
    path = write({"v": [[1.0], [2.0], [3.0, 4.0], [5.0, nan]], "n": [1, 2, 3, 4], "k": ["a", "b", None, "a"]})
    assert open_data(path).first_missing().startswith("row 4 (counted from 1), column 'v' of")
    assert open_data(path).first_missing("n") is None
    with pytest.raises(ValueError, match=r"label in row 3 \(counted from 1\), column 'k'"):
        open_data(path, fields={"labels": "k"})


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a", "b", None]),
        pa.array(["a", "b", None]).dictionary_encode(),
        pa.array(["a", "b", None], pa.string_view()),
    ],
)
def test_a_null_string_is_never_a_class(write, column, tmp_path):
    path = write({"kind": column})
    with pytest.raises(ValueError, match=r"label in row 3 .* is missing"):
        open_data(path, fields={"labels": "kind"})
    np.savez(tmp_path / "copy.npz", labels=open_data(path).read(range(3))["kind"])
    with pytest.raises(ValueError, match="are empty"):
        open_data(tmp_path / "copy.npz")
    assert open_data(tmp_path / "copy.npz", classes=["a", "b", ""])[2]["labels"] == 2


def test_large_integers_beside_nulls_are_not_rounded(write):
    with pytest.raises(ValueError, match="lose digits"):
        open_data(write({"id": [2**53 + 1, None]})).read([0])


def test_a_folder_of_parts(write, tmp_path):
    write({"x": [3, None]}, "year=2024/kind=a%20b/part-10.parquet")
    write({"x": [1, 2, 5]}, "year=2024/kind=a%20b/part-2.parquet")
    write({"x": pa.array([], pa.int64())}, "year=2025/kind=c/part-0.parquet")
    write({"x": [4]}, "year=2025/kind=c/part-1.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "._part-2.parquet").write_text("not data")
    reader = open_data(tmp_path, fields={"x": "x", "year": "year", "labels": "kind"})
    assert_equal(
        reader.read(range(6)),
        {"x": [1, 2, 5, 3, nan, 4], "year": [2024] * 5 + [2025], "labels": [0] * 5 + [1]},
    )
    assert reader.fields["labels"].classes == ("a b", "c")
    assert reader.chunks.tolist() == [0, 2, 3, 5]


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("test-0.parquet", {"x": [1]}, "'test', 'train'"),
        ("train-1.parquet", {"x": ["a"]}, "not parts of one"),
    ],
)
def test_a_folder_of_different_tables_is_refused(write, tmp_path, name, columns, message):
    write({"x": [1]}, "train-0.parquet")
    write(columns, name)
    with pytest.raises(ValueError, match=message):
        open_data(tmp_path)


def test_a_cut_off_or_changed_file_is_named(write):
    path = write({"x": [1.0, 2.0]})
    reader = open_data(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(OSError, match="changed after it was opened"):
        reader.read([0])
    with pytest.raises(ValueError, match=r"t\.parquet' is cut off"):
        open_data(path)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: {"bytes": data, "path": "a.png"}])
def test_image_files_in_a_column_are_decoded(write, wrap):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    files = [io.BytesIO() for _ in pixels]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file, "PNG")
    path = write({"image": [wrap(file.getvalue()) for file in files]})
    (batch,) = Loader(open_data(path, fields={"samples": "image"}), 3, shuffle=False)
    assert_equal(batch["samples"].numpy(), pixels.transpose(0, 3, 1, 2))


def as_read(value):
    if isinstance(value, list):
        return [nan if item is None else item for item in value]
    if isinstance(value, datetime):
        return np.datetime64(value)
    return nan if value is None else float(value) if isinstance(value, Decimal) else value


def test_files_from_other_programs_read_as_pyarrow_reads_them(shared):
    paths = sorted((shared / "formats" / "parquet").glob("*.parquet"))
    assert len(paths) >= 8
    for path in paths:
        reader, expected = open_data(path), pq.read_table(path).to_pydict()
        found = reader.read(range(len(reader)))
        assert list(found) == list(expected)
        for name, cells in expected.items():
            is_objects = reader.fields[name].dtype == object
            assert_equal(list(found[name]), cells if is_objects else list(map(as_read, cells)))


@pytest.mark.parametrize(("permutation", "axes"), [(None, (0, 1, 2, 3)), ([2, 0, 1], (0, 3, 1, 2))])
def test_tensors_keep_their_shape(permutation, axes, tmp_path):
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=permutation)
    flat = pa.FixedSizeListArray.from_arrays(np.arange(5 * 24, dtype=np.int32), 24)
    tensors = pa.ExtensionArray.from_storage(kind, flat)
    pq.write_table(pa.table({"x": tensors}), tmp_path / "a.parquet", row_group_size=2)
    found = open_data(tmp_path / "a.parquet").read([4, 0, 3])["x"]
    # By the format's definition: for this permutation, pyarrow's to_numpy_ndarray repeats some values.
    expected = np.arange(5 * 24, dtype=np.int32).reshape(5, 2, 3, 4).transpose(axes)
    np.testing.assert_array_equal(found, expected[[4, 0, 3]], strict=True)
