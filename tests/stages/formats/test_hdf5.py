import ctypes
import fcntl
import gc
import os
import pickle
import platform
import struct
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.stages import Loader, open_data
from headrace.stages._formats._hdf5 import _chunks

VALUES = np.random.default_rng(0).integers(0, 30_000, (23, 5, 7))
ROWS = [22, 0, 7, 7, 3, 4, 5, 21, 1]
MATLAB = b"MATLAB 7.3 MAT-file, Platform: GLNXA64"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def write(path, arrays, header=None, libver=None, **settings):
    with h5py.File(path, "w", userblock_size=header and 512, libver=libver) as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **settings)
    if header:
        with path.open("r+b") as file:
            file.write(header)
    return path


def everything(reader):
    return reader.read(np.arange(len(reader)))


def lists(reader):
    return {name: np.asarray(column).tolist() for name, column in everything(reader).items()}


def test_every_shared_file_reads_as_h5py_reads_it(shared):
    compared = 0
    for path in sorted((shared / "formats/hdf5").iterdir()):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            arrays = {name: file[name][...] for name in names if isinstance(file[name], h5py.Dataset)}
        if path.name == "netcdf4_classic.nc":
            del arrays["x"]  # a dimension, which has no values
        for name, expected in arrays.items():
            found = everything(open_data(path, fields={"x": name}))["x"]
            if expected.dtype.hasobject:
                assert found == [text.decode() for text in expected]
            else:
                assert found.dtype == expected.dtype.newbyteorder("=")
                np.testing.assert_array_equal(found, expected)
            compared += 1
        if path.name in ("fletcher32.hdf5", "resizable.hdf5"):
            with pytest.raises(ValueError, match="differ in length"):
                open_data(path)
        else:
            assert set(open_data(path).fields) <= set(arrays)
    assert compared > 55


DIRECT = [
    {},
    {"chunks": (4, 5, 7)},
    {"chunks": (4, 2, 3)},
    {"chunks": (1, 5, 7), "compression": "gzip"},
    {"chunks": (5, 3, 4), "compression": "gzip", "shuffle": True, "fletcher32": True},
    {"chunks": (23, 5, 7), "fletcher32": True, "maxshape": (None, 5, 7)},
    {"chunks": (3, 3, 3), "compression": "gzip", "maxshape": (None, None, 7)},
]
INDIRECT = [
    {"chunks": (4, 2, 3), "compression": "lzf"},
    {"chunks": (4, 2, 3), "shuffle": True},
    {"chunks": (4, 2, 3), "compression": "gzip", "maxshape": (23, None, 7)},
]


@pytest.mark.parametrize("settings", DIRECT + INDIRECT)
@pytest.mark.parametrize(
    ("dtype", "header", "libver"), [(">i2", None, None), ("<f8", MATLAB, None), ("u1", b"notes", "latest")]
)
def test_layouts(path, settings, dtype, header, libver):
    reader = open_data(write(path, {"x": VALUES.astype(dtype)}, header, libver, **settings))
    for each in (reader, pickle.loads(pickle.dumps(reader))):
        found = each.read(ROWS)["x"]
        assert found.dtype == np.dtype(dtype).newbyteorder("=")
        assert found.flags.writeable
        np.testing.assert_array_equal(found, VALUES.astype(dtype)[ROWS])
    assert reader.read([])["x"].shape == (0, 5, 7)


@pytest.mark.parametrize("settings", DIRECT)
def test_reads_go_on_while_another_thread_holds_h5pys_lock(path, settings):
    reader = open_data(write(path, {"x": VALUES.astype(">i4")}, MATLAB, **settings))
    reader.read([0])
    with ThreadPoolExecutor(1) as pool, h5py._objects.phil:
        found = pool.submit(reader.read, ROWS).result(timeout=20)
    np.testing.assert_array_equal(found["x"], VALUES[ROWS])


@given(st.binary(min_size=1, max_size=1500) | st.integers(1, 1500).map(lambda count: b"\xff" * count))
def test_checksums_agree_with_hdf5s(data):
    with h5py.File("memory", "w", driver="core", backing_store=False) as file:
        array = file.create_dataset("x", data=np.frombuffer(data, "u1"), chunks=len(data), fletcher32=True)
        stored = array.id.read_direct_chunk((0,))[1]
    assert _chunks.undo([(3, ())], 0, stored, len(data)).tobytes() == data
    assert _chunks.undo([(3, ())], 0, bytes([stored[0] ^ 1]) + stored[1:], len(data)) is None


def test_a_call_inflates_each_chunk_once_even_for_several_members(path, monkeypatch):
    table = np.rec.fromarrays([np.arange(23), np.arange(23) / 2], names="a,b")
    reader = open_data(write(path, {"table": table}, chunks=(10,), compression="gzip"))
    calls, undo = [], _chunks.undo
    monkeypatch.setattr(_chunks, "undo", lambda *arguments: calls.append(1) or undo(*arguments))
    assert reader.read([1, 22, 2, 21])["b"].tolist() == [0.5, 11, 1, 10.5]
    assert len(calls) == 2
    assert reader.chunks.tolist() == [0, 10, 20]


@pytest.mark.parametrize("settings", [{}, {"chunks": (2, 2)}, {"chunks": (2, 2), "compression": "gzip"}])
def test_what_was_never_written_is_the_fill_value_and_ordinary_data(path, settings):
    with h5py.File(path, "w") as file:
        file.create_dataset("empty", (5, 3), "i2", fillvalue=-9, **settings)
        file.create_dataset("part", (5, 3), "i2", fillvalue=-9, **settings)[2, 2] = 1
        expected = {name: array[...].tolist() for name, array in file.items()}
    assert lists(open_data(path)) == expected


def test_a_chunk_that_skipped_its_filter(path):
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", (2,), "<i2", chunks=(2,), compression="gzip")
        array.id.write_direct_chunk((0,), b"\1\0\2\0", filter_mask=1)
    assert lists(open_data(path)) == {"x": [1, 2]}


@pytest.mark.parametrize("settings", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_damaged_chunk_is_named_and_the_others_read(path, settings):
    write(path, {"x": VALUES}, chunks=(10, 5, 7), **settings)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    with path.open("r+b") as file:
        file.seek(offset + 40)
        file.write(b"damage")
    reader = open_data(path)
    np.testing.assert_array_equal(reader[22]["x"], VALUES[22])
    with pytest.raises(OSError, match=r"chunk at \(10, 0, 0\) of 'x' in .*data.h5.* damaged"):
        reader[12]


def test_netcdf_attributes_and_coordinates(path):
    arrays = {"t": np.int16([[2, -1], [-2, 4]]), "time": [0, 1], "lat": [1, 2, 3], "edges": [0], "crs": 0}
    with h5py.File(write(path, arrays), "a") as file:
        file["time"].make_scale()
        file["time"].attrs["bounds"] = "edges"
        file["t"].attrs.update(_FillValue=[-1], missing_value=-2, scale_factor=0.5, add_offset=10.0)
        file["t"].attrs["coordinates"] = np.bytes_("lat")
    found = everything(open_data(path))
    assert list(found) == ["t"]
    np.testing.assert_array_equal(found["t"], [[11, np.nan], [np.nan, 12]])
    assert lists(open_data(path, fields={"y": "lat"})) == {"y": [1, 2, 3]}


def test_compound_enum_text_and_ragged_data(path):
    inner = [("x", ">f4", (2,)), ("name", h5py.string_dtype())]
    with h5py.File(path, "w") as file:
        file["deep/table"] = np.array([(1, ([1, 2], "é")), (2, ([3, 4], ""))], [("id", "u1"), ("at", inner)])
        file["state"] = np.array([7, 0], h5py.enum_dtype({"off": 0, "on": 7}, "i1"))
        file["flag"], file["kind"], file["note"] = [True, False], np.array([b"owl", b"emu"]), ["ü", "b"]
        file.create_dataset("pairs", (2,), np.dtype(("i2", (2,))))[...] = [[1, 2], [3, 4]]
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2, 3]
    reader = open_data(path)
    found = reader.read([1, 0, 0])
    assert [row.tolist() for row in found.pop("ragged")] == [[], [1, 2, 3], [1, 2, 3]]
    assert reader.fields["ragged"].shape == (None,)
    assert open_data(path, fields={"x": "ragged"}).sample_bytes == 6
    assert {name: np.asarray(column[:2]).tolist() for name, column in found.items()} == {
        "deep/table/id": [2, 1],
        "deep/table/at/x": [[3, 4], [1, 2]],
        "deep/table/at/name": ["", "é"],
        "state": [0, 7],
        "flag": [False, True],
        "kind": ["emu", "owl"],
        "note": ["b", "ü"],
        "pairs": [[3, 4], [1, 2]],
    }
    packed = open_data(path, fields={"samples": ["/deep/table/at/x", "state"], "labels": "kind"})
    assert lists(packed) == {"samples": [[1, 2, 7], [3, 4, 0]], "labels": [1, 0]}
    assert lists(open_data(path, group="deep", fields={"y": "id"})) == {"y": [1, 2]}


def test_types_that_hdf5_converts_are_not_read_raw(path):
    with h5py.File(path, "w") as file:
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        narrow.set_offset(2)
        h5py.h5d.create(file.id, b"x", narrow, h5py.h5s.create_simple((2,)))
        file["x"][...] = [-3, 5]
    assert lists(open_data(path)) == {"x": [-3, 5]}


def test_links_and_virtual_datasets(path, caplog):
    other = write(path.with_name("other.h5"), {"x": [1, 2], "y": [3, 4]}, compression="gzip")
    with h5py.File(path, "w") as file:
        file["far"], file["near"] = h5py.ExternalLink("other.h5", "x"), h5py.SoftLink("/far")
        file["loop"], file["gone"] = h5py.SoftLink("/"), h5py.SoftLink("/nowhere")
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource("other.h5", "y", (2,))
        file.create_virtual_dataset("joined", layout)
    assert lists(open_data(path)) == {"far": [1, 2], "near": [1, 2], "joined": [3, 4]}
    assert "'gone'" in caplog.text
    other.unlink()
    with pytest.raises(FileNotFoundError, match=r"'other\.h5' is missing"):
        open_data(path, fields={"x": "joined"})


def refuse_locks(number):
    """From now on the kernel fails this thread's `flock` with that errno, as some mounts do."""
    flock = {"x86_64": 73, "aarch64": 32}.get(platform.machine())
    # A seccomp program: load the call's number, compare it, and fail or allow.
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, flock or 0), (6, 0, 0, 0x50000 | number), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, libc = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None)
    no_new_privileges, set_seccomp = map(ctypes.c_ulong, (38, 1, 0, 0, 0)), (22, ctypes.c_ulong(2), program)
    if sys.platform != "linux" or not flock or libc.prctl(*no_new_privileges) or libc.prctl(*set_seccomp):
        pytest.skip("this system cannot make flock fail")


def write_referring(path):
    write(path.with_name("other.h5"), {"x": [1, 2]}, compression="lzf")
    with h5py.File(write(path, {"own": [3, 4]}, compression="gzip"), "a") as file:
        file["far"] = h5py.ExternalLink("other.h5", "x")
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource("other.h5", "x", (2,))
        file.create_virtual_dataset("joined", layout)
    return {"own": [3, 4], "far": [1, 2], "joined": [1, 2]}


@pytest.mark.parametrize("number", [37, 524])
def test_a_mount_without_locks_is_read(path, number):
    def read():
        refuse_locks(number)
        with pytest.raises(OSError, match="unable to lock"):
            h5py.File(path)
        return lists(open_data(path))

    expected = write_referring(path)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(read).result() == expected


def test_a_file_that_the_script_has_open_without_a_lock_is_read(path):
    expected = write_referring(path)
    with h5py.File(path, locking=False):
        assert lists(open_data(path)) == expected


@pytest.mark.parametrize("fields", [None, {"x": "far"}, {"x": "joined"}])
def test_a_linked_file_that_cannot_be_locked_is_neither_missing_nor_damaged(path, fields):
    write_referring(path)
    other = h5py.File(path.with_name("other.h5"), locking=False)
    with other, pytest.raises(OSError, match="HDF5_USE_FILE_LOCKING=FALSE"):
        everything(open_data(path, fields=fields))


def test_a_file_that_another_program_is_writing_is_refused(path):
    with write(path, {"x": [1]}).open() as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="locked by a program that is writing it"):
            open_data(path)


def test_groups_as_samples_in_natural_order(path):
    with h5py.File(path, "w") as file:
        file["metadata/version"] = 3
        for number in (10, 2, 1):
            group = file.create_group(f"s{number}")
            group["in/x"], group["y"], group.attrs["kind"] = (
                np.full(2, number, ">i2"),
                number,
                f"k{number % 2}",
            )
            group["y"].attrs["scale_factor"] = float(number)
    assert lists(open_data(path)) == {"in/x": [[1, 1], [2, 2], [10, 10]], "y": [1, 4, 100]}
    reader = pickle.loads(pickle.dumps(open_data(path, fields={"samples": ["in/x", "y"], "labels": "kind"})))
    assert lists(reader) == {"samples": [[1, 1, 1], [2, 2, 4], [10, 10, 100]], "labels": [1, 0, 0]}
    assert lists(open_data(path, fields={"x": "s2/in/x"})) == {"x": [2, 2]}


def test_large_arrays_in_groups(path):
    large = np.arange(2**16).reshape(256, 256)
    write(path, {"all/a/x": large, "all/b/x": -large}, compression="gzip")
    np.testing.assert_array_equal(open_data(path, group="all", samples="groups")[1]["x"], -large)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"s2/x": [1, 2, 3]}, r"shape \(3,\) in the group 's2' of .*data.h5', but \(2,\) in .* 's0'"),
        ({"s2/x": [0.5, 1]}, r"type float64 in the group 's2' .* but int64 in .* 's0'"),
        ({"s2/y": [1, 2]}, r"group 's2' .* has no 'x'"),
    ],
)
def test_a_group_that_differs_names_both_samples(path, odd, message):
    reader = open_data(write(path, {"s0/x": [1, 2], "s1/x": [3.0, 4.0]} | odd))
    assert reader.read([0, 1])["x"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match=message):
        reader[2]


def test_splits_are_not_taken_for_samples(path):
    write(path, {"train/x": [1, 2, 3], "test/x": [4]})
    with pytest.raises(ValueError, match=r"differ in length.*group='test'"):
        open_data(path)
    with pytest.raises(ValueError, match=r"no array named 'x'.*'train/x'"):
        open_data(path, fields={"samples": "x"})
    assert lists(open_data(path, group="train")) == {"x": [1, 2, 3]}


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_many_files_hold_few_handles(tmp_path, compression):
    for number in range(90):
        write(tmp_path / f"{number}.h5", {"x": [number]}, compression=compression)
    gc.collect()
    before = len(list(Path("/proc/self/fd").iterdir()))
    reader = open_data(tmp_path / "*.h5")
    start = threading.Barrier(3)
    with ThreadPoolExecutor(3, initializer=start.wait) as pool:
        assert list(pool.map(lists, [reader] * 3)) == [{"x": list(range(90))}] * 3
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + 64


def test_a_loader_shuffles_it(path):
    write(path, {"x": VALUES}, chunks=(4, 5, 7), compression="gzip")
    batches = list(Loader(open_data(path), 8))
    assert sorted(index for batch in batches for index in batch.indices) == list(range(23))
    for batch in batches:
        np.testing.assert_array_equal(batch["x"], VALUES[batch.indices])


def test_a_file_that_changes_is_not_trusted(path):
    reader = open_data(write(path, {"x": [1, 2]}, compression="gzip"))
    reader[0]
    write(path, {"x": VALUES}, compression="gzip")
    with pytest.raises(OSError, match="changed after it was opened"):
        reader[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shape": (2,), "dtype": h5py.ref_dtype}, "references"),
        ({"shape": (2, 2**20, 2**20), "dtype": "f4", "chunks": (1, 8, 8)}, "past the limit"),
        ({"shape": (2,), "dtype": "f4", "compression": 499, "allow_unknown_filter": True}, "filter 499"),
        ({"shape": (2,), "dtype": h5py.vlen_dtype(np.dtype("i4").newbyteorder())}, "bytes swapped"),
        ({"data": 3}, "single value"),
        ({"data": h5py.Empty("f4")}, "single value"),
        ({"data": np.array([b"\xe9"])}, "not UTF-8"),
    ],
)
def test_refusals_name_the_array_and_the_file(path, settings, message):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", **settings)
    with pytest.raises((TypeError, ValueError), match=rf"'x' in .*data\.h5.*{message}"):
        open_data(path)[0]


def test_a_file_that_is_cut_off(path):
    os.truncate(write(path, {"x": VALUES}), 3000)
    with pytest.raises(OSError, match=r"data\.h5.*cut off"):
        open_data(path)


def test_a_tar_of_hdf5_files_is_not_taken_for_a_user_block(path):
    archive = path.with_suffix(".tar")
    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(write(path, {"x": [1]}), "a.h5")
    assert archive.read_bytes()[512:516] == b"\x89HDF"
    assert list(open_data(archive).fields) == ["h5"]
