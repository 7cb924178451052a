"""Validation and test data number their classes as the training data beside them does."""

import io
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from headrace.stages import open_data
from support.pictures import file_of

ALL, SOME = ["cat", "emu", "owl"], ["owl", "cat"]
IMAGE = file_of(np.zeros((4, 4, 3), np.uint8))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    (folder := tmp_path / "a" / "b" / "c").mkdir(parents=True)
    monkeypatch.chdir(folder)


def write(name, labels):
    """Data in the format that the suffix names, or class folders."""
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".csv":
            path.write_text("mass,labels\n" + "".join(f"5,{label}\n" for label in labels))
        case ".txt":
            (path.parent / "a.png").write_bytes(IMAGE)
            path.write_text("".join(f"a.png {label}\n" for label in labels))
        case ".parquet":
            pq.write_table(pa.table({"labels": labels}), path)
        case ".npz":
            np.savez(path, labels=labels)
        case ".h5":
            with h5py.File(path, "w") as file:
                file["labels"] = labels
        case ".zarr":
            zarr.open_group(path, mode="w").create_array("labels", shape=len(labels), dtype=str)[:] = labels
        case ".tar":
            with tarfile.open(path, "w") as file:
                for row, label in enumerate(labels):
                    (member := tarfile.TarInfo(f"{row}.cls")).size = len(str(label))
                    file.addfile(member, io.BytesIO(str(label).encode()))
        case _:
            for label in labels:
                (path / label).mkdir(parents=True)
                (path / label / "a.png").write_bytes(IMAGE)


def labels_of(*arguments, **options):
    reader = open_data(*arguments, **options)
    return reader.read(range(len(reader)))["labels"].tolist()


@pytest.mark.parametrize("suffix", [".csv", ".txt", ".parquet", ".npz", ".h5", ".zarr", ".tar"])
def test_every_format_takes_the_training_numbering(suffix):
    write(f"train{suffix}", ALL)
    write(val := f"val{suffix}", SOME)
    assert labels_of(val) == [2, 0]
    assert open_data(val).fields["labels"].classes == tuple(ALL)
    assert labels_of(f"train{suffix}") == [0, 1, 2]
    assert "classes=['cat', 'owl']" in open_data(val).earlier_reading[0]
    assert labels_of(val, classes=["cat", "owl"]) == [1, 0]


@pytest.mark.parametrize(
    ("training", "val", "opened"),
    [
        (["pets_training.npz"], "pets_valid.npz", None),
        (["petsTrain.npz"], "petsTest.npz", None),
        (["trainset.npz"], "testset.npz", None),
        (["trainval.txt"], "test.txt", None),
        (["trainlist01.txt"], "testlist01.txt", None),
        (["train_train.csv"], "train_val.csv", None),
        (["train.csv"], "holdout.csv", None),
        (["train.csv"], "test_public.csv", None),
        (["train_labels.csv"], "dev_labels.csv", None),
        (["train/labels.csv"], "test/labels.csv", None),
        (["train/train.csv"], "test/test.csv", None),
        (["train-000.tar", "train-001.tar", "train-002.tar"], "val-000.tar", None),
        (["train-000.tar", "train-001.tar", "train-002.tar"], "val-000.tar", "val-{000..000}.tar"),
        (["train-000.tar", "train-001.tar", "train-002.tar"], "val.tar", ["val.tar"]),
        (["train_1.npz", "train_2.npz", "train_3.npz"], "test_1.npz", None),
        (
            ["train-00000-of-00002-9f1c30aa.parquet", "train-00001-of-00002-77b0e2cd.parquet"],
            "test-00000-of-00001-0badcafe.parquet",
            "*test*",
        ),
        (["train/part-0.npz", "train/part-1.npz"], "test/part-0.npz", None),
        (["train/cat.npz", "train/emu.npz", "train/owl.npz"], "test/owl.npz", "test/*.npz"),
        (["train/0.parquet", "train/1.parquet"], "test/0.parquet", "test"),
        (["train"], "val.txt", None),
        (["train"], "val/annotations.txt", None),
    ],
)
def test_the_training_data_is_found_by_its_name(training, val, opened):
    for at, name in enumerate(training):
        write(name, ALL[at :: len(training)])
    write(val, SOME)
    assert labels_of(opened or val) == [2, 0]


@pytest.mark.parametrize(
    ("training", "other", "val"),
    [
        ("cifar10_train.npz", "cifar100_train.npz", "cifar10_test.npz"),
        ("train_10.npz", "train_100.npz", "test_10.npz"),
        ("fold1_train.npz", "fold2_train.npz", "fold1_val.npz"),
        ("train.npz", "train_extra.npz", "val.npz"),
        ("train.npz", "trainval.npz", "val.npz"),
        ("train_b.npz", "train.npz", "val_b.npz"),
        ("pets_train", "cars_train", "pets_test"),
        ("train/images", "extra/images", "val/images"),
    ],
)
def test_other_data_beside_it_is_not_taken(training, other, val):
    write(training, ALL)
    write(other, ["ant", "cat"])
    write(val, SOME)
    assert sorted(labels_of(val)) == [0, 2]


@pytest.mark.parametrize("name", ["latest.npz", "values.npz", "other_val.npz", "test/train.npz"])
def test_unrelated_names_keep_their_own_numbering(name):
    for each in ("train.npz", "latrain.npz", "trainues.npz", "train/train.npz"):
        write(each, ALL)
    write(name, SOME)
    assert labels_of(name) == [1, 0]


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".tar"])
def test_numbers_are_names_where_the_training_data_has_them_as_names(suffix):
    write(training := f"train{suffix}", ["10", "2", "cat", "emu", "owl"])
    write(val := f"val{suffix}", [2, 10, 2])
    assert labels_of(val) == [1, 0, 1]
    assert open_data(val).fields["labels"] == open_data(training).fields["labels"]
    option = eval(f"dict({open_data(val).earlier_reading[0].partition(' numbers ')[0]})")
    assert labels_of(val, fields={"labels": "labels"}, **option) == [2, 10, 2]
    write(val, [4, 0])
    assert labels_of(val) == [4, 0]
    write(val, [2, 0])
    with pytest.raises(ValueError, match=r"may be names .* or their numbers"):
        open_data(val)


@pytest.mark.parametrize("val", ["val.txt", "val.tar"])
def test_numbers_beside_folders_that_number_them_otherwise_are_refused(val):
    write("train", ["0", "1", "2"])
    write(val, [2, 0, 5])
    assert labels_of(val) == [2, 0, 5]
    write("train", ["10", "5"])
    with pytest.raises(ValueError, match=r"may be names .* or their numbers"):
        open_data(val)
    assert labels_of(val, classes=open_data("train").fields["labels"].classes) == [3, 0, 4]


def test_the_classes_that_keep_a_shard_s_numbers_are_spelt_as_it_spells_them():
    write("train.tar", ["01", "02", "cat", "dog", "owl"])
    write("val.tar", ["01", "03"])
    with pytest.raises(ValueError, match=r"classes=\[str\(n\).zfill\(2\) for n in range\(4\)\]"):
        open_data("val.tar")
    assert labels_of("val.tar", classes=[str(n).zfill(2) for n in range(4)]) == [1, 3]


def test_shards_keep_their_numbers_and_are_not_mixed_with_shards_of_names():
    write("train-0.tar", [3, 7])
    write("val.tar", [7])
    assert (labels_of("train-0.tar"), labels_of("val.tar")) == ([3, 7], [7])
    write("train-1.tar", ["b", "a"])
    with pytest.raises(ValueError, match="classes"):
        open_data("train-*.tar")
    assert labels_of("train-*.tar", classes=["3", "7", "a", "b"]) == [0, 1, 3, 2]


def test_numbers_beside_numbers_stay_and_a_name_among_them_is_refused():
    write("train.txt", [2, 10])
    write("val.txt", [10])
    assert labels_of("val.txt") == [10]
    write("val.txt", [10, "cat"])
    with pytest.raises(ValueError, match="names among its numbers, such as 'cat'"):
        open_data("val.txt")


def test_both_parts_in_one_file():
    np.savez("pets.npz", y_train=ALL, y_test=SOME, test_result=SOME)
    assert labels_of("pets.npz", fields={"labels": "y_test"}) == [2, 0]
    assert labels_of("pets.npz", fields={"labels": "test_result"}) == [1, 0]
    with h5py.File("pets.h5", "w") as file:
        file["train/y"], file["val/y"] = ALL, SOME
    assert labels_of("pets.h5", fields={"labels": "val/y"}) == [2, 0]


def test_a_class_that_training_lacks_moves_no_other(caplog):
    write("train.csv", SOME)
    write("val.csv", ALL)
    assert labels_of("val.csv") == [0, 2, 1]
    assert "has the classes 'emu', which" in caplog.text
    assert labels_of(["train.csv", "val.csv"]) == [2, 0, 0, 1, 2]


def test_each_list_may_have_a_root_of_its_own():
    write("val_images/x.txt", [])
    Path("train.txt").write_text("".join(f"b.png {label}\n" for label in ALL))
    Path("val.txt").write_text("a.png owl\n")
    assert labels_of("val.txt", root="val_images") == [2]


def test_training_data_that_does_not_open_is_not_passed_over():
    write("val.csv", SOME)
    write("train.csv", ["cat", "", "owl"])
    with pytest.raises(ValueError, match=r"takes its numbering .*train\.csv.* is missing.* classes="):
        open_data("val.csv")
    Path("train.csv").write_text("mass,wing\n1,2\n")
    assert labels_of("val.csv") == [1, 0]


def test_a_folder_without_classes_takes_its_annotations_or_is_refused():
    write("train", ALL)
    write("val", ["images"])
    Path("val/images/b.png").write_bytes(IMAGE)
    with pytest.raises(ValueError, match="folder 'images', which is no class"):
        open_data("val")
    assert len(open_data("val", fields={"samples": "samples"})) == 2
    assert labels_of("val", classes=["images"]) == [0, 0]
    Path("val/README.txt").write_text("Two pets.\n")
    Path("val/val_annotations.txt").write_text("a.png\towl\t0\t1\t6\t7\nb.png\tcat\t2\t0\t7\t5\n")
    assert labels_of("val") == [2, 0]
    Path("val/val_annotations.txt").unlink()
    Path("val/labels.csv").write_text("file,label\na.png,emu\n")
    with pytest.raises(ValueError, match="no class"):
        open_data("val")
    Path("val/labels.csv").write_text("file,label\na.png,emu\nb.png,owl\n")
    assert labels_of("val") == [1, 2]


def test_a_lone_class_needs_a_name_that_may_be_one():
    write("test", ["unknown"])
    write("val", ["owl"])
    assert labels_of("val") == [0]
    with pytest.raises(ValueError, match="no class"):
        open_data("test")
