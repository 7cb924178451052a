import json
import signal
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

from headrace.scripts import main
from headrace.stages import open_data
from support import warm

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(command):
    source, *options = command.split()
    assert main(["convert", source, "out.zarr", *options]) == 0
    return open_data("out.zarr")


@pytest.fixture
def refusal(capsys):
    def run(command):
        before = set(Path().iterdir())
        assert main(["convert", *command.split()]) == 1
        assert set(Path().iterdir()) == before
        return capsys.readouterr().err

    return run


def assert_same(converted, original):
    assert list(converted.fields.items()) == list(original.fields.items())
    rows = RNG.permutation(len(original))
    assert len(converted) == len(rows)
    found = converted.read(rows)
    for name, column in original.read(rows).items():
        assert type(found[name]) is type(column)
        assert_array_equal(found[name], column, strict=True)
        assert converted.slice_points(name) == original.slice_points(name)


def save_images(sizes):
    for number, size in enumerate(sizes):
        folder = Path("photos", ["owl", "cat"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (number * 40, 9, 200)).save(folder / f"{number}.png")


def test_every_kind_of_field_comes_back_across_blocks_and_shards(monkeypatch):
    # At their real sizes, a second shard of text would take hundreds of megabytes.
    monkeypatch.setattr("headrace.scripts._new_store._SHARD_BYTES", 2**14)
    monkeypatch.setattr("headrace.scripts._reading._BLOCK_VALUES", 5000)
    monkeypatch.setattr("headrace.scripts._convert._MOST_CHUNK_BYTES", 0)
    arrays = {
        "samples": RNG.normal(size=(101, 20, 30)).astype(">f4"),
        "labels": RNG.choice(["owl", "émeu"], 101),
        "../a b": [f"é{row}" * row for row in range(101)],
        "A_b": np.zeros(101, bool),
        "zarr.json": np.arange(101).astype("M8[D]"),
        "blank": np.full((101, 2), ""),
        "none": np.zeros((101, 0), np.float16),
    }
    np.savez("in.npz", **arrays)
    assert_same(convert("in.npz"), open_data("in.npz"))
    group = zarr.open_group("out.zarr", mode="r")
    assert (group["samples"].chunks, group["samples"].shards) == ((3, 20, 30), (6, 20, 30))
    assert_array_equal(group["samples"][...], arrays["samples"])
    assert sorted(path.name for path in Path().iterdir()) == ["in.npz", "out.zarr"]


def test_chosen_fields_keep_their_classes_and_slice_points():
    np.savez("in.npz", a=np.ones((3, 2, 2)), b=[7, 8, 9], kind=["owl", "emu", "owl"], unused=[1])
    converted = convert("in.npz --samples a,b --labels kind")
    assert_same(converted, open_data("in.npz", fields={"samples": ["a", "b"], "labels": "kind"}))
    assert converted.slice_points("samples") == [0, 4, 5]
    renumbered = open_data("out.zarr", classes=["owl", "ant", "emu"])
    assert renumbered.read([0, 1])["labels"].tolist() == [0, 2]


@pytest.mark.parametrize(("other", "kept"), [("labels", ["samples", "labels"]), ("c", ["samples"])])
def test_samples_alone_keep_an_obvious_target(other, kept):
    np.savez("in.npz", a=[1.0], b=[2.0], **{other: [0]})
    assert list(convert("in.npz --samples a,b").fields) == kept


def test_images_are_scaled_and_cropped(refusal):
    save_images([(30, 20), (16, 40), (8, 8)])
    assert "(3, 40, 16) in sample 0 and (3, 20, 30) in sample 1" in refusal("photos out.zarr")
    converted = convert("photos --size 10")
    assert converted.fields["labels"].classes == ("cat", "owl")
    columns = converted.read([0, 1, 2])
    assert columns["labels"].tolist() == [0, 1, 1]
    colours = np.uint8([[40, 9, 200], [0, 9, 200], [80, 9, 200]])
    assert_array_equal(columns["samples"], np.tile(colours[..., None, None], (10, 10)), strict=True)


@pytest.mark.parametrize(("shape", "stored"), [((12, 24, 3), (3, 6, 6)), ((12, 24), (6, 6))])
def test_arrays_of_images_keep_their_centre(shape, stored):
    images = np.zeros((2, *shape), np.uint8)
    images[:, :, 4:20] = 200
    np.savez("in.npz", samples=images, name=["a", "b"])
    columns = convert("in.npz --size 6").read([0, 1])
    assert_array_equal(columns["samples"], np.full((2, *stored), 200, np.uint8), strict=True)
    assert columns["name"] == ["a", "b"]


def test_refusals_leave_nothing_and_touch_nothing(refusal):
    np.save("in.npy", [1, 2])
    np.save("empty.npy", np.zeros((0, 2)))
    Path("folder.zarr").mkdir()
    Path("link.zarr").symlink_to("absent")
    for out in ("in.npy", "folder.zarr", "link.zarr"):
        assert "never overwritten" in refusal(f"in.npy {out}")
    assert np.load("in.npy").tolist() == [1, 2]
    assert "no samples" in refusal("empty.npy out.zarr")
    assert "--size scales the images" in refusal("in.npy out.zarr --size 4")
    zarr.create_array("bad.zarr", data=np.arange(1, 21), chunks=(10,))
    Path("bad.zarr/c/1").write_bytes(b"damaged")
    assert "sample 10 cannot be read" in refusal("bad.zarr out.zarr")


def test_a_lost_or_damaged_shard_and_a_later_version_are_errors():
    np.savez("in.npz", zeros=np.zeros(5), noise=RNG.normal(size=500).reshape(5, 100))
    assert convert("in.npz")[4]["zeros"] == 0
    shard = Path("out.zarr/noise/c/0/0")
    shard.write_bytes(shard.read_bytes()[:500] + bytes(8) + shard.read_bytes()[508:])
    with pytest.raises(ValueError, match="noise' could not be read"):
        open_data("out.zarr")[4]
    Path("out.zarr/zeros/c/0").unlink()
    with pytest.raises(ValueError, match="zeros' is missing"):
        open_data("out.zarr")[4]
    metadata = json.loads(Path("out.zarr/zarr.json").read_text())
    metadata["attributes"]["headrace"]["version"] = 2
    Path("out.zarr/zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="version 2 of Headrace's layout"):
        open_data("out.zarr")


def test_memory_does_not_grow_with_the_data(monkeypatch):
    monkeypatch.setattr("headrace.scripts._new_store._SHARD_BYTES", 2**22)
    np.lib.format.open_memmap("in.npy", "w+", np.uint8, (1000, 2**16))
    tracemalloc.start()
    try:
        assert len(convert("in.npy")) == 1000
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


KILLED_AT_METADATA = """
import os, signal, sys
from headrace.scripts import main

def die(event, arguments):
    if event == "open" and ".partial-" in (path := str(arguments[0])) and path.endswith("zarr.json"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
main(["convert", "in.npy", "out.zarr"])
"""


def test_a_killed_conversion_leaves_nothing_that_opens_and_can_be_run_again(capsys):
    np.save("in.npy", RNG.normal(size=(100, 100)))
    assert subprocess.run([*warm.python(), "-c", KILLED_AT_METADATA]).returncode == -signal.SIGKILL
    (left,) = Path().glob("out.zarr*")
    assert [file.relative_to(left).as_posix() for file in left.rglob("*") if file.is_file()] == [
        "samples/c/0/0"
    ]
    with pytest.raises(ValueError):
        open_data(left)
    assert_same(convert("in.npy"), open_data("in.npy"))
    assert left.name in capsys.readouterr().out
    assert len(open_data("out.zarr*")) == 100
