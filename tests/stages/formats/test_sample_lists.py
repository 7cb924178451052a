import h5py
import numpy as np
import pytest
from PIL import Image

from headrace.stages import Loader, open_data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name, values in {"a.h5": {"s0": 0, "s1": 1, "s2": 2}, "b.h5": {"s0": 10}}.items():
        with h5py.File(folder / name, "w") as file:
            for group, value in values.items():
                file[f"{group}/x"], file[f"{group}/y"] = [value, value], -value
    with h5py.File(folder / "padded.h5", "w") as file:
        for number in range(8, 12):
            file[f"{number:03}/x"] = [number, number]
    rows = np.arange(8).repeat(2).reshape(8, 2)
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=rows, chunks=(3, 2), compression="gzip")
    np.save(folder / "a.npy", rows)
    for name, grey in {"a.png": 10, "b c.png": 20}.items():
        Image.new("L", (4, 3), grey).save(folder / name)
    (folder / "y.txt").write_text("b c.png 3\na.png 5\ns0 7\ns1 8\ns2 9\nb.h5/s0 4\na.npy 6\n")
    return folder


@pytest.fixture
def write(folder, tmp_path):
    def write(text, name="list.txt"):
        lines = [str(folder) if line == "d" else line for line in text.split(" / ")]
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write


def contents(reader):
    """The first number of each sample, and the labels."""
    columns = reader.read(np.arange(len(reader)))
    values = columns.get("x", columns.get("samples"))
    return [row.flat[0] for row in values], columns["labels"].tolist() if "labels" in columns else None


PICTURES = "SINGLE-SAMPLE / 2 / d / y.txt / a.png / b c.png"
GROUPS = "CONDUIT_HDF5_INCLUSION / 3 1 2 / d / a.h5 2 1 s2 s0 / b.h5 1 0 s0"
LABELLED = "MULTI-SAMPLE_INCLUSION / 3 1 2 / d / y.txt / a.h5 2 1 s0 s2 / b.h5 1 0 s0"


@pytest.mark.parametrize(
    ("text", "values", "labels"),
    [
        (PICTURES, [10, 20], [5, 3]),
        (LABELLED, [0, 2, 10], [7, 9, 4]),
        ("multi-sample_exclusion / 2 1 1 / d / y.txt / a.h5 2 1 s1", [0, 2], [7, 9]),
        ("MULTI-SAMPLE_EXCLUSION / 6 2 1 / d / y.txt / a.npy 6 2 7 1", [0, 2, 3, 4, 5, 6], [6] * 6),
        ("MULTI-SAMPLE_INCLUSION_V2 / 5 1 / d / a.npy 5 0 3 ... 6", [0, 3, 4, 5, 6], None),
        ("MULTI-SAMPLE_INCLUSION_V2 / 6 1 / d / rows.h5 6 7 0 ... 1 ... 4", [7, 0, 1, 2, 3, 4], None),
        ("MULTI-SAMPLE_INCLUSION_V2 / 3 1 / d / padded.h5 3 008 ... 010", [8, 9, 10], None),
        (GROUPS, [2, 0, 10], None),
        ("CONDUIT_HDF5_EXCLUSION / 3 1 2 / d / a.h5 2 1 s1 / b.h5 1 0", [0, 2, 10], None),
        ("CONDUIT_HDF5_EXCLUSION / 3 1 2 / d / b.h5 0 1 s0 / a.h5 3 0", [0, 1, 2], None),
        ("CONDUIT_HDF5_EXCLUSION / 8 0 1 / d / rows.h5 8 0", list(range(8)), None),
    ],
)
def test_each_type_keeps_the_lists_order_however_it_was_saved(write, text, values, labels):
    path = write(text)
    assert contents(open_data(path)) == (values, labels)
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b" \r\n\r\n").rstrip())
    assert contents(open_data(path)) == (values, labels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MULTI-SAMPLE_INCLUSION_V3 / 1 1 / d", "none of SINGLE-SAMPLE"),
        ("SINGLE-SAMPLE / 2 / d", "ends before the line with its label file"),
        ("SINGLE-SAMPLE / 2 1 / d / y.txt", "line 2 .* these counts there: files"),
        ("SINGLE-SAMPLE / 0 / d / y.txt", "lists no files"),
        ("SINGLE-SAMPLE / 3 / d / y.txt / a.png", "says it has 3 files, but 1 lines"),
        ("SINGLE-SAMPLE / 1 / nowhere / y.txt / a.png", "base folder 'nowhere'"),
        ("SINGLE-SAMPLE / 1 / d / z.txt / a.png", "label file 'z.txt'"),
        ("SINGLE-SAMPLE / 1 / d / a.png / a.png", "line 1 .* a name and a whole number"),
        ("SINGLE-SAMPLE / 2 / d / y.txt / a.png / z.png", "no line for 'z.png'"),
        ("SINGLE-SAMPLE / 1 / d / y.txt / a.npy", "holds arrays"),
        ("CONDUIT_HDF5_INCLUSION / 3 1 1 / d / a.h5 2 1 s0 s2", "3 included samples, but .* add up to 2"),
        ("CONDUIT_HDF5_INCLUSION / 2 0 1 / d / a.h5 2 1 s0 s2", "0 excluded samples, but .* add up to 1"),
        ("CONDUIT_HDF5_INCLUSION / 2 1 1 / d / a.h5 2 1 s0", "line 4 .* includes 2 samples, but has 1 ids"),
        ("CONDUIT_HDF5_INCLUSION / 2 1 1 / d / a.h5 s0 s1", "must be: file, included, excluded, ids"),
        ("CONDUIT_HDF5_INCLUSION / 2 1 1 / d / a.h5 2 1 s0 s7", "'s7', but 'a.h5' has no such"),
        ("CONDUIT_HDF5_INCLUSION / 2 1 1 / d / a.h5 2 1 s0 s0", "'s0' more than once"),
        ("CONDUIT_HDF5_INCLUSION / 2 1 1 / d / z.h5 2 1 s0 s1", "z.h5', which is not a file"),
        ("CONDUIT_HDF5_INCLUSION / 1 0 1 / d / a.png 1 0 0", "neither HDF5 nor .npy"),
        ("CONDUIT_HDF5_EXCLUSION / 1 1 1 / d / a.h5 1 1 s0", "'a.h5' has 3 groups"),
        ("CONDUIT_HDF5_EXCLUSION / 5 3 1 / d / a.npy 5 3 1 ... 3", "only inclusion lists"),
        ("CONDUIT_HDF5_EXCLUSION / 0 1 1 / d / b.h5 0 1 s0", "includes no samples"),
        ("MULTI-SAMPLE_INCLUSION_V2 / 1 1 / d / a.npy 1 8", "go from 0 to 7"),
        ("MULTI-SAMPLE_INCLUSION_V2 / 3 1 / d / a.npy 3 5 ... 3", "to a greater one"),
        ("MULTI-SAMPLE_INCLUSION_V2 / 4 1 / d / a.npy 4 2 1 ... 3", "'2' more than once"),
        (f"MULTI-SAMPLE_INCLUSION_V2 / {10**15} 1 / d / a.npy {10**15} 1 ... {10**15}", "has 8 rows"),
    ],
)
def test_a_faulty_list_is_refused_with_the_cause(write, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        open_data(write(text))


def test_max_files_opens_no_others(write):
    assert contents(open_data(write(GROUPS.replace("b.h5", "absent.h5")), max_files=1)) == ([2, 0], None)
    assert contents(open_data(write(PICTURES), max_files=1)) == ([10], [5])


def test_fields_choose_arrays_and_the_source_of_labels(write):
    path = write(LABELLED)
    assert contents(open_data(path, fields={"samples": "x"})) == ([0, 2, 10], [7, 9, 4])
    assert contents(open_data(path, fields={"samples": "x", "labels": "labels"}))[1] == [7, 9, 4]
    assert contents(open_data(path, fields={"samples": "x", "labels": "y"}))[1] == [0, -2, -10]
    assert open_data(path, fields={"samples": ["x", "y"]}).slice_points("samples") == [0, 2, 3]


def test_each_trainer_may_have_its_own_list(write):
    first, _ = write(GROUPS, "t0_train.txt"), write(PICTURES, "t1_train.txt")
    common = first.with_name("train.txt")
    assert [len(open_data(common, **options)) for options in ({}, {"trainer": 0}, {"trainer": 1})] == [
        3,
        3,
        2,
    ]
    with pytest.raises(FileNotFoundError, match=r"trainer 2 has no list .*t2_train\.txt"):
        open_data(common, trainer=2)
    assert len(open_data(write(GROUPS, "for_all.txt"), trainer=5)) == 3


def test_a_relative_base_folder_is_beside_the_list(write, tmp_path):
    (tmp_path / "near").mkdir()
    np.save(tmp_path / "near/a.npy", [[4], [5]])
    assert contents(open_data(write("MULTI-SAMPLE_INCLUSION_V2 / 1 1 / near / a.npy 1 1"))) == ([5], None)


def test_chunks_follow_the_files(write):
    assert open_data(write("MULTI-SAMPLE_INCLUSION_V2 / 5 1 / d / rows.h5 5 1 ... 4 7")).chunks.tolist() == [
        0,
        2,
        4,
    ]


@pytest.mark.parametrize(("text", "labels"), [(PICTURES, [5, 3]), (LABELLED, [7, 9, 4])])
def test_a_loader_reads_it(write, text, labels):
    (batch,) = Loader(open_data(write(text)), 4, shuffle=False)
    assert batch["labels"].tolist() == labels
