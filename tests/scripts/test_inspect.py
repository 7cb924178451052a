from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import Image

from headrace.scripts import main
from support.stripes import write_stripes


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        assert main(["inspect", *map(str, arguments)]) == status
        captured = capsys.readouterr()
        return [" ".join(line.split()) for line in (captured.out + captured.err).splitlines()]

    return run


def test_fields_chunks_and_class_counts(inspect):
    group = zarr.open_group("sky.zarr", mode="w")
    group.create_array("images", data=np.ones((10, 3, 8, 8), "uint8"), chunks=(4, 3, 8, 8))
    group.create_array("kind", data=np.array([5] * 7 + [2] * 3, "int16"))
    group.create_array("note", data=np.zeros(2))
    assert "--samples" in inspect("sky.zarr", status=1)[-1]
    lines = inspect("sky.zarr", "--samples", "images", "--labels", "kind", "--check")
    assert lines[0] == "sky.zarr: 10 samples"
    assert {"images (3, 8, 8) uint8", "kind () int16", "Chunks: 3, of 2 to 4 samples"} <= set(lines)
    assert {"2 3 30.0%", "5 7 70.0%", "All 10 samples can be read."} <= set(lines)


def test_a_table_with_text_and_missing_values(inspect, shared):
    lines = inspect(shared / "formats/csv/penguins.csv", "--labels", "species", "--check")
    assert {"island () text", "Adelie 152 44.2%", "Chinstrap 68 19.8%", "Gentoo 124 36.0%"} <= set(lines)
    assert "Samples with NaN or infinity in 'body_mass_g': 2, the first being sample 3" in lines
    assert "female 165 48.0%" in inspect(shared / "formats/csv/penguins.csv", "--labels", "sex")


def test_check_names_every_sample_that_fails(inspect):
    paths = write_stripes("photos", 10, (20, 30))
    bad = [paths[0], paths[7], paths[8], paths[19]]
    for path in bad:
        path.write_bytes(path.read_bytes()[:-100])
    assert inspect("photos")[0] == "photos: 20 samples"
    lines = inspect("photos", "--check", status=1)
    named = [line for line in lines if line.startswith("sample ")]
    assert [line.partition(":")[0] for line in named] == ["sample 0", "sample 7", "sample 8", "sample 19"]
    assert all(str(path) in line for path, line in zip(bad, named, strict=True))
    assert "4 of 20 samples cannot be read" in lines[-1]


def test_names_stay_text(capsys):
    np.savez("data.npz", **{"a\x1b[2J": np.zeros(2), "labels": ["x\x1b]0;\x07", "y\nz"]})
    assert main(["inspect", "data.npz"]) == 0
    printed = capsys.readouterr().out
    assert printed.replace("\n", "").isprintable()
    assert all(name in printed for name in (r"a\x1b[2J", r"x\x1b]0;\x07", r"y\nz"))


def test_the_picture_shows_a_batch_with_its_colours_and_augmentation(inspect):
    image = np.zeros((16, 16, 3), np.uint8)
    image[:, :8, 0] = image[:, 8:, 2] = 255
    np.savez("data.npz", photo=[image] * 30, labels=np.arange(30) % 2)
    assert "Saved 24 augmented images" in inspect("data.npz", "--picture", "batch.png")[-1]
    with Image.open("batch.png") as sheet:
        left_halves = {sheet.getpixel((118 * x + 34, 134 * y + 62)) for x in range(6) for y in range(4)}
    assert left_halves == {(255, 0, 0), (0, 0, 255)}


def test_a_picture_of_image_files_of_many_sizes(inspect):
    write_stripes("photos", 2, (70, 90))
    lines = inspect("photos", "--picture", "batch.png", "--image-size", "40")
    assert lines[-1] == "Saved 4 augmented images of shape (3, 40, 40) to batch.png"


def test_data_without_images_has_no_picture(inspect):
    np.save("data.npy", np.zeros((4, 3)))
    assert "no image" in inspect("data.npy", "--picture", "batch.png", status=1)[-1]
    assert not Path("batch.png").exists()


def test_a_picture_with_labels_from_a_member_that_is_no_default_field(inspect, shared):
    lines = inspect(shared / "formats/tar/sample.tgz", "--labels", "cls", "--picture", "batch.png")
    assert lines[-1] == "Saved 24 augmented images of shape (3, 28, 28) to batch.png"


def test_a_picture_leaves_out_a_damaged_image_and_names_it(inspect, caplog):
    bad = write_stripes("photos", 2, (20, 30))[1]
    bad.write_bytes(b"")
    lines = inspect("photos", "--picture", "batch.png")
    assert any(line.startswith("Saved 3 augmented images") for line in lines)
    assert str(bad) in "".join(lines) + caplog.text
