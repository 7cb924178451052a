"""What the array formats share, checked on each of them."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from headrace.stages import open_data

ROWS = [4, 0, 4, 2]
ARRAYS = {
    "image": np.asfortranarray(np.arange(30, dtype=">f4").reshape(5, 2, 3)),
    "mass": np.arange(5, dtype=">i2") * 10,
    "kind": np.array(["owl", "émeu", "cat", "owl", "cat"]),
}


@pytest.fixture(params=["memory", "npz", "compressed npz", "zarr"])
def save(request, tmp_path):
    def save(**arrays):
        if request.param == "memory":
            return arrays
        if request.param == "zarr":
            group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
            for name, array in arrays.items():
                group.create_array(name, data=array)
            return tmp_path / "a.zarr"
        (np.savez if request.param == "npz" else np.savez_compressed)(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    return save


def test_arrays_keep_their_names_and_values(save):
    reader = open_data(save(**ARRAYS))
    columns = reader.read(ROWS)
    assert len(reader) == 5
    assert set(columns) == set(ARRAYS)
    assert_array_equal(columns["image"], ARRAYS["image"][ROWS].astype("=f4"), strict=True)
    assert_array_equal(columns["mass"], np.int16([40, 0, 40, 20]), strict=True)
    assert columns["kind"] == ["cat", "owl", "cat", "cat"]
    assert (reader.fields["image"].shape, reader.fields["image"].dtype) == ((2, 3), np.float32)


@pytest.mark.parametrize("rows", [[1, 2], [3, 1]])
def test_columns_are_new_writable_and_contiguous(save, rows):
    reader = open_data(save(**ARRAYS))
    image = reader.read(rows)["image"]
    assert image.flags.c_contiguous
    image[...] = -1
    assert_array_equal(reader.read(rows)["image"], ARRAYS["image"][rows])


def test_packing(save):
    reader = open_data(save(**ARRAYS), fields={"samples": ["mass", "image"], "responses": ["mass"]})
    assert_array_equal(reader.read([1])["samples"], np.float32([[10, 6, 7, 8, 9, 10, 11]]), strict=True)
    assert_array_equal(reader.read([1])["responses"], np.int16([[10]]), strict=True)
    assert reader.slice_points("samples") == [0, 1, 7]
    assert reader.fields["samples"].shape == (7,)


def test_no_rows_keep_their_shapes(save):
    fields = {"samples": ["mass", "image"], "image": "image", "kind": "kind"}
    columns = open_data(save(**ARRAYS), fields=fields).read([])
    assert (columns["samples"].shape, columns["image"].shape, columns["kind"]) == ((0, 7), (0, 2, 3), [])


@pytest.mark.parametrize("text", [ARRAYS["kind"], np.strings.encode(ARRAYS["kind"], "utf-8")])
def test_text_labels_become_sorted_class_numbers(save, text):
    reader = open_data(save(kind=text), fields={"labels": "kind", "name": "kind"})
    assert reader.fields["labels"].classes == ("cat", "owl", "émeu")
    assert_array_equal(reader.read(range(5))["labels"], np.int64([1, 2, 0, 1, 0]), strict=True)
    assert reader.read([1])["name"] == ["émeu"]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"samples": "imag"}, ValueError, "no array named 'imag'.*'image'"),
        ({"samples": "image", "labels": "short"}, ValueError, "5 rows in 'image'; 2 rows in 'short'"),
        (None, ValueError, "'scale' in .* 0-d"),
        ({"samples": ["mass", "kind"]}, TypeError, "'kind' in .* cannot be packed"),
        ({"samples": []}, TypeError, "a name or a list of names"),
        ({"samples": 3}, TypeError, "a name or a list of names"),
        (["image"], TypeError, "fields must map"),
        ({}, TypeError, "fields must map"),
    ],
)
def test_bad_fields(save, fields, error, message):
    data = save(**ARRAYS, short=np.arange(2), scale=np.array(2.0))
    with pytest.raises(error, match=message):
        open_data(data, fields=fields)
    assert len(open_data(data, fields={"samples": "image"})) == 5


def test_unknown_option(save):
    with pytest.raises(TypeError, match="no option 'feilds'"):
        open_data(save(**ARRAYS), feilds={})


def test_a_pickled_reader_reads_on_several_threads(save):
    reader = pickle.loads(pickle.dumps(open_data(save(**ARRAYS))))
    with ThreadPoolExecutor(4) as pool:
        masses = pool.map(lambda row: reader[row % 5]["mass"], range(20))
    assert list(masses) == [0, 10, 20, 30, 40] * 4
