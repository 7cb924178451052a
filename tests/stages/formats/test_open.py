import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

from headrace.stages import open_data


def values(reader):
    return reader.read(range(len(reader)))["samples"].tolist()


def test_globs_are_in_natural_order_and_lists_in_their_own(tmp_path):
    for number in [10, 2, 1]:
        np.save(tmp_path / f"part{number}.npy", [number, -number])
    (tmp_path / "._part1.npy").write_bytes(b"left by macOS")
    assert values(open_data(tmp_path / "*.npy")) == [1, -1, 2, -2, 10, -10]
    assert values(open_data([tmp_path / "part10.npy", f"{tmp_path}/part?.npy"])) == [10, -10, 1, -1, 2, -2]


def test_files_share_one_class_numbering(tmp_path):
    np.savez(tmp_path / "1.npz", labels=["owl", "cat"])
    np.savez(tmp_path / "2.npz", labels=["owl", "ant"])
    reader = open_data(tmp_path / "*.npz")
    assert reader.fields["labels"].classes == ("ant", "cat", "owl")
    assert reader.read(range(4))["labels"].tolist() == [2, 1, 2, 0]


def test_the_odd_file_is_named(tmp_path):
    for number, width in enumerate([2, 2, 3]):
        np.save(tmp_path / f"{number}.npy", np.zeros((4, width)))
    with pytest.raises(ValueError, match=r"0\.npy' and .*2\.npy' do not match.*\(2,\).*\(3,\)"):
        open_data(tmp_path / "*.npy")


def test_many_files_hold_few_descriptors(tmp_path):
    for number in range(400):
        np.save(tmp_path / f"{number}.npy", [number])
    before = len(list(Path("/dev/fd").iterdir()))
    reader = open_data(tmp_path / "*.npy")
    assert values(reader) == list(range(400))
    assert len(list(Path("/dev/fd").iterdir())) <= before + 128


def test_odd_names_and_a_change_of_folder(tmp_path, monkeypatch):
    np.save(tmp_path / "scan [1] é.npy", [7])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    readers = [open_data("scan [1] é.npy"), open_data("~/scan [1] é.npy")]
    monkeypatch.chdir(tmp_path.parent)
    assert [values(reader) for reader in readers] == [[7], [7]]


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("absent.npy", FileNotFoundError, "matches 'absent.npy'"),
        ("*.npz", FileNotFoundError, r"matches '\*.npz'"),
        ("", FileNotFoundError, "empty string"),
        ("empty.npy", ValueError, "is empty"),
        ("page.npy", ValueError, r"no known format.*<html>\\x1b"),
        ("pipe", ValueError, "pipe or a device"),
        (".", ValueError, "with a glob"),
        ([], ValueError, "empty list"),
        ([1, 2], TypeError, "not int"),
    ],
)
def test_bad_paths(tmp_path, monkeypatch, path, error, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.npy").touch()
    Path("page.npy").write_bytes(b"<html>\x1b")
    os.mkfifo("pipe")
    with pytest.raises(error, match=message):
        open_data(path)


def test_zarr_libraries_load_only_for_zarr(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    code = (
        "import sys; from headrace.stages import open_data; open_data('a.npy')[0];"
        "print({'zarr', 'tensorstore'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set()\n"


def test_globs_skip_strays_and_max_files_leaves_the_rest_unopened(tmp_path):
    for number in [1, 2, 10]:
        np.save(tmp_path / f"{number}.npy", [number])
    (tmp_path / "__MACOSX").mkdir()
    for name in ["Thumbs.db", "._1.npy", "_SUCCESS", "__MACOSX/1.npy"]:
        (tmp_path / name).write_text("stray")
    assert values(open_data(tmp_path / "*")) == values(open_data(tmp_path / "**/*.npy")) == [1, 2, 10]
    (tmp_path / "11.npy").touch()
    assert values(open_data(tmp_path / "*", max_files=2)) == [1, 2]
    with pytest.raises(ValueError, match="max_files must be at least 1, not 0"):
        open_data(tmp_path / "*", max_files=0)


def test_max_files_is_not_ignored_for_one_folder(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(3))
    assert len(open_data(tmp_path / "*.zarr", max_files=1)) == 3
    with pytest.raises(TypeError, match="subset"):
        open_data(tmp_path / "a.zarr", max_files=1)


def test_given_classes_set_the_numbering(tmp_path):
    np.savez(tmp_path / "1.npz", labels=["owl", "cat"])
    np.savez(tmp_path / "2.npz", labels=["ant"])
    for source in [tmp_path / "*.npz", {"labels": np.array(["owl", "cat", "ant"])}]:
        reader = open_data(source, classes=["owl", "emu", "cat", "ant"])
        assert reader.fields["labels"].classes == ("owl", "emu", "cat", "ant")
        assert reader.read(range(3))["labels"].tolist() == [0, 2, 3]
    with pytest.raises(ValueError, match=r"2\.npz' has the classes 'ant'"):
        open_data(tmp_path / "*.npz", classes=["cat", "owl"])
    with pytest.raises(ValueError, match="more than once"):
        open_data(tmp_path / "2.npz", classes=["ant", "ant"])
    with pytest.raises(TypeError, match="a list of names"):
        open_data(tmp_path / "2.npz", classes="ant")
    with pytest.raises(ValueError, match="no field 'labels' of named classes"):
        open_data({"labels": np.arange(2)}, classes=["ant"])
