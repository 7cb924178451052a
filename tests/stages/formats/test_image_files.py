import os
import pickle

import numpy as np
import pytest

from headrace.stages import Loader, open_data
from headrace.stages import transforms as T
from support.pictures import file_of


def write(root, *names):
    """Each image is filled with its place among `names`."""
    for value, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(file_of(np.full((6, 8, 3), value, np.uint8)))


def contents(reader):
    columns = reader.read(np.arange(len(reader)))
    labels = columns["labels"].tolist() if "labels" in columns else None
    return columns["samples"][:, 0, 0, 0].tolist(), labels, labels and reader.fields["labels"].classes


def test_class_folders(tmp_path):
    root = tmp_path / "data"
    write(root, "cat/a.JPG", "cat/deep/b.png", "cat/no extension", "owl/c.dat", "../far/d.png", "cover.png")
    write(root, ".cache/x.png", "__MACOSX/cat/._a.JPG", "cat/._a.JPG", "cat/.DS_Store", "owl/Thumbs.db")
    (root / "owl/notes.txt").write_text("BM is not a bitmap")
    (root / "empty").mkdir()
    (root / "yak").symlink_to(tmp_path / "far")
    (root / "owl/loop").symlink_to(root)
    reader = pickle.loads(pickle.dumps(open_data(root)))
    assert contents(reader) == ([0, 1, 2, 3, 4], [0, 0, 0, 1, 2], ("cat", "owl", "yak"))
    (batch,) = Loader(reader, 5, shuffle=False, transforms=[T.Resize((4, 4))])
    assert batch["samples"][:, 2, 3, 3].tolist() == [0, 1, 2, 3, 4]


def test_flat_folders_and_globs_have_no_labels(tmp_path):
    write(tmp_path, "a.png", "b.png")
    assert contents(open_data(tmp_path)) == contents(open_data(tmp_path / "*.png")) == ([0, 1], None, None)


def test_one_numbering_where_a_class_is_missing(tmp_path):
    write(tmp_path, "train/cat/a.png", "train/owl/b.png", "test/owl/c.png", "extra/owl/d.png")
    assert contents(open_data(tmp_path / "test")) == ([2], [1], ("cat", "owl"))
    assert contents(open_data(tmp_path / "extra", classes=["cat", "owl"])) == ([3], [1], ("cat", "owl"))
    with pytest.raises(ValueError, match="'cat'"):
        open_data(tmp_path / "train", classes=["owl"])


def test_a_class_that_training_lacks_moves_no_other(tmp_path, caplog):
    write(tmp_path, "train/cat/a.png", "train/owl/b.png", "test/emu/c.png", "test/owl/d.png", "val/yak/e.png")
    write(tmp_path, "val/gnu/f.png")
    assert contents(open_data(tmp_path / "test")) == ([2, 3], [2, 1], ("cat", "owl", "emu"))
    assert "has the classes 'emu', which" in caplog.text
    assert contents(open_data(tmp_path / "val")) == ([0, 4], [0, 1], ("gnu", "yak"))
    assert "numbered separately" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/a.png", "val/cat/b.png"], "'train', 'val', which look like parts"),
        (["pets/cat/a.png", "pets/owl/b.png"], "their one class"),
        (["a.png", "small/a.png"], "in no class folder"),
    ],
)
def test_doubtful_layouts_are_refused(tmp_path, names, message):
    write(tmp_path, *names)
    with pytest.raises(ValueError, match=message):
        open_data(tmp_path)
    assert contents(open_data(tmp_path, fields={"samples": "samples"})) == ([0, 1], None, None)


def test_train_can_be_a_class(tmp_path):
    write(tmp_path, "bus/a.png", "train/b.png")
    assert open_data(tmp_path).fields["labels"].classes == ("bus", "train")


def test_a_broken_file_is_listed_and_then_named(tmp_path):
    write(tmp_path, "a.png")
    (tmp_path / "b.jpg").write_bytes(b"")
    with pytest.raises(ValueError, match=r"sample 1 \(.*b\.jpg\) could not be decoded: the file is empty"):
        list(Loader(open_data(tmp_path), 2))


def test_a_failed_download_in_a_glob_can_be_skipped(tmp_path):
    write(tmp_path, "a.jpg", "c.jpg")
    (tmp_path / "b.jpg").write_text("<html>Not found</html>")
    (batch,) = Loader(open_data(tmp_path / "*.jpg"), 3, shuffle=False, skip_bad=1)
    assert batch.indices.tolist() == [0, 2]


def test_readers_share_a_listing_until_something_changes(tmp_path):
    def settle():
        for path in [tmp_path, *tmp_path.rglob("*")]:
            os.utime(path, (1e9, 1e9))

    write(tmp_path, "train/cat/a.png", "train/owl/b.png", "test/owl/deep/c.png")
    (tmp_path / "list.txt").write_text("train/cat/a.png 1\n")
    for name, change, labels in [
        ("test", lambda: write(tmp_path, "test/owl/deep/d.png"), [1, 1]),
        ("test", lambda: write(tmp_path, "train/emu/e.png"), [2, 2]),
        ("list.txt", lambda: (tmp_path / "list.txt").write_text("train/cat/a.png 2\n"), [2]),
    ]:
        settle()
        first = open_data(tmp_path / name)
        second = open_data(tmp_path / name, fields={"labels": "labels"})
        assert getattr(second, "_reader", second)._listing is getattr(first, "_reader", first)._listing
        change()
        assert contents(open_data(tmp_path / name))[1] == labels
