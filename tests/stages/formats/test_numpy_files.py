import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from headrace.stages import open_data


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_large_arrays_are_read_in_place(tmp_path, order, dtype, suffix):
    array = np.arange(4200 * 1024).reshape(4200, 1024).astype(dtype, order=order)
    path = tmp_path / f"a.{suffix}"
    (np.save if suffix == "npy" else np.savez)(path, array)
    assert peak_bytes(lambda: open_data(path).read([4199, 0])) < 2**20
    reader = open_data(path)
    expected = array[[4199, 0, 7]].astype(dtype[1:])
    assert_array_equal(reader.read([4199, 0, 7])["samples"], expected, strict=True)
    assert reader.read([])["samples"].shape == (0, 1024)
    assert_array_equal(reader.chunks, np.arange(0, 4200, 2**20 // array[0].nbytes))
    assert reader.on_storage
    assert len(pickle.dumps(reader)) < 10_000


def test_structured_columns(tmp_path):
    records = np.array([((1, 2), "b"), ((3, 4), "a")], [("place", ">f4", 2), ("kind", "U1")])
    np.save(tmp_path / "a.npy", records)
    columns = open_data(tmp_path / "a.npy", fields={"samples": "place", "labels": "kind"}).read([1, 0])
    assert_array_equal(columns["samples"], np.float32([[3, 4], [1, 2]]), strict=True)
    assert columns["labels"].tolist() == [0, 1]


def test_pickled_arrays_are_refused_only_when_used(tmp_path):
    objects = np.array([{}, {}])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", x=np.arange(2), notes=objects)
    for name in ["a.npy", "a.npz"]:
        with pytest.raises(ValueError, match="pickled"):
            open_data(tmp_path / name)
    reader = open_data(tmp_path / "a.npz", fields={"samples": "x"})
    assert reader[1] == {"samples": 1}
    assert not reader.on_storage


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez_compressed)])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, name, save):
    save(tmp_path / name, np.arange(4))
    whole = (tmp_path / name).read_bytes()
    for size in range(len(whole)):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=name):
            open_data(tmp_path / name)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused_or_read_right(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, x=np.arange(3))
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            reader = open_data(path)
        except ValueError as error:
            assert "a.npz" in str(error)
        else:
            assert reader.read([0, 1, 2])["x"].tolist() == [0, 1, 2]


def test_an_absurd_header_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**40, 2**40)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match=r"header describes .* but it holds 0"):
        open_data(tmp_path / "a.npz")


def test_appended_arrays_are_not_silently_lost(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, np.arange(3))
        np.save(file, np.arange(3))
    with pytest.raises(ValueError, match="several times"):
        open_data(tmp_path / "a.npy")


def test_a_file_that_shrinks_gives_an_error_and_can_be_opened_again(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.arange(10_000))
    reader = open_data(path)
    assert reader[9999] == {"samples": 9999}
    os.truncate(path, 200)
    with pytest.raises(OSError, match="changed after it was opened"):
        reader[9999]
    np.save(path, -np.arange(20_000))
    assert open_data(path)[19_999] == {"samples": -19_999}


@pytest.mark.filterwarnings("ignore:Stored array in format 3")
def test_wide_tables_and_names_in_any_script(tmp_path):
    names = ["温度", "é\\", *(f"column {number}" for number in range(900))]
    np.save(tmp_path / "a.npy", np.array([tuple(range(902))], [(name, ">i2") for name in names]))
    assert open_data(tmp_path / "a.npy")[0] == dict(zip(names, range(902), strict=True))


def test_nested_columns_of_a_named_structured_array(tmp_path):
    records = np.array([(1, (2.5, [3, 4]))], [("n", ">i4"), ("at", [("x", "f4"), ("yz", "i2", 2)])])
    np.savez(tmp_path / "a.npz", t=records, other=[0])
    assert list(open_data(tmp_path / "a.npz").fields) == ["t/n", "t/at/x", "t/at/yz", "other"]
    reader = open_data(tmp_path / "a.npz", fields={"samples": ["t/at/x", "t/at/yz"]})
    assert reader[0]["samples"].tolist() == [2.5, 3, 4]


def test_a_file_replaced_by_one_of_the_same_size_is_not_read_under_the_old_header(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(4, dtype=np.int32))
    os.utime(path, (1, 1))
    reader = open_data(path)
    np.save(path, np.arange(4, dtype=np.float32))
    with pytest.raises(OSError, match="changed after it was opened"):
        reader[1]
