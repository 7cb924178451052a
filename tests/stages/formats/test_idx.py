import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from headrace.stages import open_data

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
LABELS = np.uint8([3, 1, 200, 0])
FASHION = Path("/usr/share/datasets/fashion-mnist")


def idx(array, code=8):
    return struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape) + array.tobytes()


def write_pair(folder, part, count=4):
    (folder / f"{part}-images-idx3-ubyte").write_bytes(idx(IMAGES[:count]))
    (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx(LABELS[:count]))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
        ("train-images.idx3-ubyte", "train-labels.idx1-ubyte"),
        ("my-images-test-images.idx3-ubyte", "my-images-test-labels-idx1-ubyte.gz"),
    ],
)
def test_pairs(tmp_path, pack, images, labels):
    (tmp_path / images).write_bytes(pack(idx(IMAGES)))
    (tmp_path / labels).write_bytes(pack(idx(LABELS)))
    (tmp_path / f"._{images}").write_bytes(b"left by macOS")
    for path in [tmp_path / images, tmp_path]:
        columns = open_data(path).read([2, 0])
        assert_array_equal(columns["samples"], IMAGES[[2, 0], None], strict=True)
        assert_array_equal(columns["labels"], np.int64([200, 3]), strict=True)


@pytest.mark.parametrize(("code", "dtype"), [(9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")])
def test_types(tmp_path, code, dtype):
    (tmp_path / "values").write_bytes(idx(np.array([[1, -2], [3, 4]], ">" + dtype), code))
    assert_array_equal(open_data(tmp_path / "values")[0]["samples"], np.array([1, -2], dtype), strict=True)


def test_a_folder_opens_its_one_training_pair(tmp_path):
    write_pair(tmp_path, "t10k", 2)
    write_pair(tmp_path, "train", 3)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[:3])))
    assert len(open_data(tmp_path)) == 3
    write_pair(tmp_path, "letters-train")
    with pytest.raises(ValueError, match=r"'letters-train-images.*'t10k-images.*'train-images"):
        open_data(tmp_path)


def test_labels_that_are_missing_or_too_few(tmp_path, caplog):
    write_pair(tmp_path, "train")
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS[:3]))
    with pytest.raises(ValueError, match="4 rows in 'samples'; 3 rows in 'labels'"):
        open_data(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    assert list(open_data(tmp_path).fields) == ["samples"]
    assert "no labels file" in caplog.text


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_damaged_files(tmp_path, pack):
    whole = pack(idx(IMAGES))
    absurd = struct.pack(">4I", 0x803, *[2**32 - 1] * 3)
    cut = [whole[:size] for size in range(4, len(whole))]
    for content in [*cut, pack(idx(IMAGES)[:-1]), pack(idx(IMAGES) + b"x"), pack(absurd)]:
        (tmp_path / "a-images-idx3-ubyte").write_bytes(content)
        with pytest.raises(ValueError, match="a-images-idx3-ubyte' is cut off or damaged"):
            open_data(tmp_path)


@pytest.mark.skipif(not FASHION.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist():
    path = FASHION / "t10k-images-idx3-ubyte.gz"
    columns = open_data(path).read(range(10_000))
    assert columns["samples"].shape == (10_000, 1, 28, 28)
    assert columns["samples"].tobytes() == gzip.decompress(path.read_bytes())[16:]
    assert np.bincount(columns["labels"]).tolist() == [1000] * 10
