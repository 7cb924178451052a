"""Folders of images and their masks, and folders of one array a file."""

import gzip
import pickle
from pathlib import Path

import nibabel
import numpy as np
import pytest

from headrace.stages import Loader, open_data
from support.pictures import file_of

NUMBERS = (1, 2, 10)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, values, affine=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in name:
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), name)
    elif name.endswith(".npz"):
        np.savez_compressed(name, **values if isinstance(values, dict) else {"scan": values})
    elif name.endswith(".npy"):
        np.save(name, values)
    else:
        Path(name).write_bytes(file_of(values))


def fill(*patterns, numbers=NUMBERS):
    """Each file holds its number, plus 100 if it is of the second pattern."""
    for side, pattern in enumerate(patterns):
        for number in numbers:
            save(pattern.format(number), np.full((6, 8), 100 * (side % 2) + number, np.uint8))


def firsts(reader):
    return {
        name: [int(np.ravel(x)[0]) for x in rows] for name, rows in reader.read(range(len(reader))).items()
    }


@pytest.mark.parametrize(
    ("opened", "images", "masks"),
    [
        (".", "images/{}.jpg", "masks/{}.png"),
        (".", "Images/a.b/v1.{}.jpg", "Ground Truth/a.b/v1.{}_mask.png"),
        (".", "JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        (".", "img/img_{}.png", "labels/mask_{}.png"),
        (".", "images/{}.jpg", "annotations/trimaps/{}.png"),
        (".", "train/{}_L.jpg", "train_masks/{}_L_mask.gif"),
        (".", "imagesTr/la_{}_0000.nii.gz", "labelsTr/la_{}.nii.gz"),
        (".", "images/{}.npy", "masks/{}.png"),
        (".", "{}_sat.jpg", "{}_mask.png"),
        (".", "case/{}.tif", "case/{}_mask.tif"),
        (".", "image_{}.png", "mask_{}.png"),
        (".", "case{}/image.png", "case{}/mask.png"),
        (".", "train_{}.bmp", "train_{}_anno.bmp"),
        (".", "01/{}.png", "01_masks/{}.png"),
        (".", "Original/{}.png", "Ground Truth/{}.png"),
        (".", "Task1-2_Input/ISIC_{}.jpg", "Task1_GroundTruth/ISIC_{}_segmentation.png"),
        ("val", "val/images/{}.jpg", "val/masks/{}.png"),
        ("img_dir/val", "img_dir/val/{}.jpg", "ann_dir/val/{}.png"),
        ("val_images", "val_images/{}.jpg", "val_masks/{}.png"),
        (
            "leftImg8bit/val",
            "leftImg8bit/val/ulm/{}_leftImg8bit.png",
            "gtFine/val/ulm/{}_gtFine_labelIds.png",
        ),
    ],
)
def test_images_and_masks_are_matched_by_name(opened, images, masks):
    fill(f"set/{images}", f"set/{masks}")
    reader = open_data(f"set/{opened}")
    read = firsts(reader)
    assert sorted(zip(read["samples"], read["labels"], strict=True)) == [(x, 100 + x) for x in NUMBERS]
    assert reader[0]["labels"].shape == (6, 8)
    option = eval(f"dict({reader.earlier_reading[0].partition(' reads ')[0]})")
    assert open_data(f"set/{opened}", **option)[0].get("labels", np.int64(0)).shape == ()


@pytest.mark.parametrize("extra", ["images/7.png", "masks/7.png"])
def test_a_file_without_its_partner_is_an_error(extra):
    fill("set/images/{}.png", "set/masks/{}.png")
    fill(f"set/{extra}", numbers=[7])
    with pytest.raises(ValueError, match=f"{extra}' has no partner"):
        open_data("set")
    assert len(open_data("set", classes=["images", "masks"])) == 7
    assert max(firsts(open_data("set", fields={"samples": "samples"}))["samples"]) == 10


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ([f"{x}/{part}/{{}}.png" for part in ("train", "val") for x in ("images", "masks")], "images/train'"),
        ([f"{part}_{x}/{{}}.png" for part in ("train", "val") for x in ("images", "masks")], "train_images'"),
        ([f"{kind}/{x}/{{}}.png" for kind in ("ill", "well") for x in ("images", "masks")], "masks would be"),
        (["images/{}.png", "masks/{}.png", "images/{}.jpg"], "the same partner"),
        (["A/{}.png", "B/{}.png", "label/{}.png"], "'A', 'B' .* each have masks in 'label'"),
        (
            [f"0{n}{x}{{}}.tif" for n in (1, 2) for x in ("/t", "_GT/SEG/man_seg", "_ST/SEG/man_seg")],
            "01_GT' holds masks for '01'.*set/01'",
        ),
        (["01/t{}.tif", "01_GT/TRA/man_track{}.tif"], "01_GT' holds masks for '01'"),
    ],
)
def test_layouts_that_would_mix_things_are_refused(patterns, message):
    fill(*(f"set/{pattern}" for pattern in patterns))
    with pytest.raises(ValueError, match=message):
        open_data("set")


def test_one_of_several_folders_of_masks_is_chosen_by_name():
    fill("set/images/{}.png", "set/masks/{}.png", "set/labels/{}.png")
    assert list(open_data("set").fields) == ["samples", "labels", "masks"]
    assert firsts(open_data("set", fields={"labels": "masks"})) == {"labels": [101, 110, 102]}


def test_classes_may_be_named_after_masks():
    fill("set/with_mask/{}_with_mask.png", "set/without_mask/{}_without_mask.png", "set/photos/{}.png")
    assert open_data("set").fields["labels"].classes == ("photos", "with_mask", "without_mask")
    for *names, suffix in [("hat", "mask", "jpg"), ("mask", "unmasked", "png"), ("clutter", "target", "png")]:
        fill(*(f"{names[0]}/{name}/{{}}.{suffix}" for name in names))
        assert open_data(names[0]).fields["labels"].classes == tuple(names)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".nii", ".nii.gz"])
def test_class_folders_of_arrays_give_one_sample_a_file(suffix):
    volumes = np.random.default_rng(0).normal(size=(4, 3, 5, 6)).astype("float32")
    for name, volume in zip(["ill/a", "ill/b", "well/a", "well/deep/c"], volumes, strict=True):
        save(f"train/{name}{suffix}", np.asfortranarray(volume))
    save(f"val/well/a{suffix}", volumes[0, :2])
    save(f"val/well/b{suffix}", volumes[0])
    reader = pickle.loads(pickle.dumps(open_data("train")))
    assert (reader.fields["samples"].shape, reader.fields["labels"].classes) == ((3, 5, 6), ("ill", "well"))
    (batch,) = Loader(reader, 4, shuffle=False)
    np.testing.assert_array_equal(batch["samples"].numpy(), volumes, strict=True)
    assert batch["labels"].tolist() == [0, 0, 1, 1]
    ragged = open_data("val")
    assert (ragged.fields["samples"].shape, ragged[0]["labels"]) == ((None, 5, 6), 1)
    np.testing.assert_array_equal(ragged[0]["samples"], volumes[0, :2])

    cut = Path(f"train/ill/b{suffix}")
    cut.write_bytes(cut.read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"ill/b{suffix}' could not be decoded"):
        open_data("train")[1]
    assert [len(batch["labels"]) for batch in Loader(open_data("train"), 4, skip_bad=1)] == [3]


def test_the_arrays_of_an_npz_are_fields():
    for number, kind in enumerate(["ill", "well"]):
        save(f"set/{kind}/a.npz", {"scan": np.full(3, 5 + number), "age": np.int64(40 + number)})
    assert firsts(open_data("set")) == {"scan": [5, 6], "age": [40, 41], "labels": [0, 1]}


def test_pickles_and_arrays_of_other_ranks_are_refused():
    fill("set/ill/{}.npy", "set/well/{}.npy")
    save("set/well/1.npy", np.array([{}]))
    with pytest.raises(ValueError, match="pickled"):
        open_data("set")[3]
    save("set/well/1.npy", np.zeros(3))
    with pytest.raises(ValueError, match=r"well/1\.npy.*not samples of one kind"):
        open_data("set")


def test_arrays_beside_images_are_left_out():
    fill("set/cat/{}.png", "set/cat/{}.npy", "flat/{}.png", "flat/features/{}.npy")
    assert firsts(open_data("set"))["samples"] == [1, 10, 2]
    assert firsts(open_data("flat")) == {"samples": [1, 10, 2]}


def test_nifti_is_scaled_as_nibabel_scales_it():
    image = nibabel.Nifti2Image(np.arange(24, dtype="int16").reshape(2, 3, 4), np.eye(4))
    image.header.set_slope_inter(0.5, -1024)
    Path("scans").mkdir()
    for name in "ab":
        Path(f"scans/{name}.nii.gz").write_bytes(gzip.compress(image.to_bytes()))
    expected = np.asanyarray(nibabel.load("scans/a.nii.gz").dataobj)
    assert expected.max() < 0
    for path, count in [("scans", 2), ("scans/*.nii.gz", 2), ("scans/a.nii.gz", 1)]:
        reader = open_data(path)
        assert len(reader) == count
        np.testing.assert_array_equal(reader[0]["samples"], expected, strict=True)


def test_a_mask_whose_axes_point_another_way_is_refused():
    fill("set/images/{}.nii", "set/labels/{}.nii")
    save("set/labels/2.nii", np.zeros((6, 8), np.uint8), np.diag([-1, 1, 1, 1]))
    with pytest.raises(ValueError, match=r"labels/2\.nii.*'LAS', 'RAS'"):
        open_data("set")
