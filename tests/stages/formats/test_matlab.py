"""Each test runs on a file that scipy wrote, and on one in the layout of version 7.3."""

import pickle
import struct
from pathlib import Path
from uuid import uuid4

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from headrace.stages import Loader, open_data

#: Files that MATLAB itself wrote.
REAL = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
CLASSES = {"float64": "double", "float32": "single", "complex128": "double", "bool": "logical"}
BOTH = {"samples": "X", "labels": "y"}


def numbers(*shape, dtype=float):
    return np.random.default_rng(shape).integers(0, 200, shape).astype(dtype)


def cells(*values):
    vector = np.empty((len(values), 1), object)
    for place, value in enumerate(values):
        vector[place, 0] = value
    return vector


def put(group, name, value, **settings):
    if scipy.sparse.issparse(value):
        node, kind = group.create_group(name), "double"
        node.update({"data": value.data, "ir": value.indices, "jc": value.indptr})
        node.attrs["MATLAB_sparse"] = value.shape[0]
    elif isinstance(value, dict) or np.asarray(value).dtype.names:
        node, kind = group.create_group(name), "struct"
        for member in value if isinstance(value, dict) else value.dtype.names:
            put(node, member, value[member], **settings)
            if not isinstance(value, dict):
                del node[member].attrs["MATLAB_class"]
    else:
        value = np.asarray(value)
        kind = CLASSES.get(value.dtype.name, value.dtype.name)
        if value.dtype.kind == "U":
            lines = np.atleast_1d(value).tolist()
            kind, value = "char", np.array([np.frombuffer(x.encode("utf-16-le"), "<u2") for x in lines])
        value = np.atleast_2d(value)
        if value.dtype == object:
            kept = group.file.require_group("#refs#")
            references = [put(kept, uuid4().hex, cell).ref for cell in value.flat]
            kind, value = "cell", np.array(references, h5py.ref_dtype).reshape(value.shape)
        elif value.dtype.kind in "bc":
            value = value.view("u1" if kind == "logical" else [("real", "f8"), ("imag", "f8")])
        if value.size:
            node = group.create_dataset(name, data=value.T, **settings)
        else:
            node = group.create_dataset(name, data=np.array(value.shape, np.uint64))
            node.attrs["MATLAB_empty"] = 1
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node


def save_hdf5(path, variables, **settings):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value, **settings)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


@pytest.fixture(params=["7", "7.3", "7.3 gzip"])
def save(request, tmp_path):
    def save(name="data.mat", **variables):
        if request.param == "7":
            scipy.io.savemat(tmp_path / name, variables, do_compression=True)
        else:
            save_hdf5(tmp_path / name, variables, compression=request.param[4:] or None)
        return tmp_path / name

    return save


def everything(reader):
    return pickle.loads(pickle.dumps(reader)).read(np.arange(len(reader)))


@pytest.mark.parametrize(
    ("size", "labels", "dimension", "axis"),
    [
        ((6, 3), (6, 1), None, 0),
        ((6, 9), (1, 6), None, 0),
        ((9, 6), (1, 6), None, 1),
        ((3, 6), (6, 1), None, 1),
        ((8, 7, 3, 5), (5, 1), None, 3),
        ((5, 8, 8), (1, 5), None, 0),
        ((6, 3), None, None, 0),
        ((8, 8, 5), None, None, 2),
        ((4, 5, 3, 9), None, None, 3),
        ((4, 4), (4, 1), 0, 0),
        ((4, 4), (4, 1), -1, 1),
        ((3, 5, 4), (5, 1), 1, 1),
        ((6, 3), None, 1, 1),
        ((1, 4), (1, 1), None, 0),
    ],
)
def test_samples_keep_matlabs_order_of_axes(save, size, labels, dimension, axis):
    variables = {"X": numbers(*size, dtype=np.uint8)} | ({"y": numbers(*labels)} if labels else {})
    reader = open_data(save(**variables), fields={name: name for name in variables}, dimension=dimension)
    found = everything(reader)
    np.testing.assert_array_equal(found["X"], np.moveaxis(variables["X"], axis, 0), strict=True)
    assert reader.fields["X"].shape == found["X"].shape[1:]
    assert reader.read([])["X"].shape == (0, *found["X"].shape[1:])
    if labels:
        np.testing.assert_array_equal(found["y"], variables["y"].ravel(), strict=True)


@pytest.mark.parametrize(
    "sizes",
    [
        [(4, 4)],
        [(4, 4), (4, 1)],
        [(5, 5, 5), (1, 5)],
        [(3, 6)],
        [(3, 6), (3, 6)],
        [(20, 8, 8)],
        [(5, 8, 9)],
        [(4, 9), (1, 7)],
    ],
)
def test_doubt_about_the_axis_is_refused(save, sizes):
    path = save(**{name: numbers(*size) for name, size in zip("Xy", sizes, strict=False)})
    with pytest.raises(ValueError, match=rf"'X' is {'x'.join(map(str, sizes[0]))}.*dimension="):
        open_data(path)


def test_every_class_has_its_meaning(save):
    flags, waves = numbers(3, 2) > 99, numbers(3, 2) + 1j
    path = save(
        run={"flags": flags, "inner": {"waves": waves}, "title": "a single value", "rate": 50.0},
        padded=np.array(["owl ", "emu ", "kiwi"]),
        words=cells("größe ", "", "b"),
        scores=cells(1.0, 2.0, 3.0),
        nothing=np.zeros((0, 0)),
    )
    found = everything(open_data(path))
    np.testing.assert_array_equal(found.pop("run/flags"), flags, strict=True)
    np.testing.assert_array_equal(found.pop("run/inner/waves"), waves, strict=True)
    assert found.pop("scores").tolist() == [1, 2, 3]
    assert found == {"padded": ["owl", "emu", "kiwi"], "words": ["größe ", "", "b"]}
    named = open_data(path, fields={"samples": "run.flags", "labels": "padded"})
    assert named.fields["labels"].classes == ("emu", "kiwi", "owl")
    assert list(open_data(path, group="run").fields) == ["flags", "inner/waves"]


def test_a_struct_array_has_a_sample_in_each_element(save):
    images = [numbers(4, 5, 3, dtype=np.uint8), numbers(2, 5, dtype=np.uint8)]
    trials = np.array([[(images[0], "owl"), (images[1], "emu")]], [("image", object), ("kind", object)])
    reader = open_data(save(trials=trials), fields={"samples": "trials.image", "labels": "trials.kind"})
    found = everything(reader)
    assert reader.fields["samples"].shape == (None, 5, None)
    assert [row.tolist() for row in found["samples"]] == [images[0].tolist(), images[1][..., None].tolist()]
    assert found["labels"].tolist() == [1, 0]


def test_files_join_and_feed_a_loader(save):
    parts = [numbers(count, 3) for count in (4, 2, 1)]
    paths = [save(f"{at}.mat", X=part, y=part[:, :1].copy()) for at, part in enumerate(parts)]
    batch = Loader(open_data(paths, fields=BOTH), 7, shuffle=False).peek()
    assert batch["samples"].tolist() == np.concatenate(parts).tolist()
    assert batch["labels"].tolist() == batch["samples"][:, 0].tolist()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (scipy.sparse.csc_matrix(np.eye(3)), r"a sparse matrix.*full\(\)"),
        (cells("a", 1.0, 2.0), "a cell or struct array"),
        (cells(cells("a", "b"), "b", "c"), "a cell or struct array"),
    ],
)
def test_what_is_not_read_is_named_and_can_be_left_out(save, value, message):
    path = save(X=numbers(3, 2), y=value)
    with pytest.raises(TypeError, match=f"'y' in .* is {message}"):
        open_data(path)
    assert len(open_data(path, fields={"samples": "X"})) == 3
    with pytest.raises(ValueError, match=r"no array named 'Z'\. It holds 'X', 'y'"):
        open_data(path, fields={"samples": "Z"})


def test_a_file_that_is_cut_off_is_named(save):
    path = save(X=numbers(300, 20))
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises((ValueError, OSError), match=r"data\.mat.*cut off or damaged"):
        open_data(path)


def test_as_hdf5_gives_the_stored_arrays_and_is_named_where_that_differs(tmp_path):
    variables = {"X": numbers(4, 5, 6), "y": numbers(1, 6), "a": numbers(3, 6), "b": numbers(2, 6)}
    path = save_hdf5(tmp_path / "data.mat", variables)
    stored = everything(open_data(path, as_hdf5=True))
    assert all(np.array_equal(stored[name], value.T) for name, value in variables.items())
    assert "as_hdf5=True" in open_data(path, fields=BOTH).earlier_reading[0]
    assert not open_data(path, fields={"a": "a", "b": "b"}).earlier_reading


@pytest.mark.parametrize("version", ["4.2c_SOL2", "6.1_SOL2", "7.4_GLNX86"])
def test_files_that_matlab_wrote(version):
    def read(name, **options):
        return everything(open_data(REAL / f"{name}_{version}.mat", **options))[name]

    angles = np.arange(9) * np.pi / 4
    np.testing.assert_allclose(read("testcomplex"), np.exp(1j * angles), atol=1e-15)
    expected = np.array([[1.0, 2, 3, 4, 5], [2, 0, 0, 0, 0], [3, 0, 0, 0, 0]])
    np.testing.assert_array_equal(read("testmatrix", dimension=0), expected, strict=True)
    assert read("teststringarray") == ["one", "two", "three"]


def test_matlabs_own_hdf5_and_objects():
    found = everything(open_data(REAL / "testhdf5_7.4_GLNX86.mat"))
    np.testing.assert_allclose(found["testdouble"], np.arange(9) * np.pi / 4)
    with pytest.raises(TypeError, match="is an object"):
        open_data(REAL / "testobject_7.4_GLNX86.mat")


def test_a_table_in_the_default_format_is_refused_by_its_name(tmp_path):
    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    scipy.io.savemat(path := tmp_path / "data.mat", {"X": numbers(3, 2)})
    plain = path.read_bytes()
    names = b"".join(element(1, name) for name in (b"T", b"MCOS", b"table"))
    path.write_bytes(plain + element(14, element(6, struct.pack("<II", 17, 0)) + names + plain[128:]))
    with pytest.raises(TypeError, match=r"'T' in .* is an object, such as a table.*table2array"):
        open_data(path, fields={"samples": "T"})
    assert len(open_data(path, fields={"samples": "X"})) == 3
