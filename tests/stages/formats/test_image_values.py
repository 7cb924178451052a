"""Images that are not 8-bit photographs keep their values."""

import io
import pickle
import tarfile
from pathlib import Path

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image, ImageOps

from headrace.stages import Loader, open_data
from headrace.stages import transforms as T
from headrace.store import DataStore
from support.pictures import exif_of, file_of, planes_of, scene
from support.ranks import reports

SEED = 19
CLASSES = np.random.default_rng(SEED).choice(np.uint8([0, 1, 2, 255]), (4, 40, 56))
DEPTHS = np.random.default_rng(SEED).integers(0, 2**16, (4, 40, 56), np.uint16)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def tar(name, files):
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for member, data in files.items():
            header = tarfile.TarInfo(member)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return name


def palette(classes, kind="PNG"):
    picture = Image.fromarray(classes)
    picture.putpalette(bytes(range(256))[::-1] * 3)
    return file_of(picture, kind, optimize=False)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def only(data, **options):
    save({"one.img": data})
    reader = open_data("one.img", **options)
    ((name, value),) = reader[0].items()
    field = reader.fields[name]
    assert field.dtype == value.dtype and value.flags.carray
    assert all(said in (None, length) for said, length in zip(field.shape, value.shape, strict=True))
    return value


def assert_same(got, expected):
    np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


def scenes(container):
    """Photographs with palette or grey masks as `labels`, and with depths as `responses`."""
    columns = {
        "images": [file_of(scene(seed=row), "JPEG") for row in range(4)],
        "masks": [palette(x) if row % 2 else file_of(x) for row, x in enumerate(CLASSES)],
        "depth": list(map(file_of, DEPTHS)),
    }
    fields = dict(zip(["samples", "labels", "responses"], columns, strict=True))
    if container == "folders":
        save({f"set/{name}/{row}.png": x for name, files in columns.items() for row, x in enumerate(files)})
        return open_data("set")
    if container == "parquet":
        pq.write_table(pa.table(columns), "set.parquet", row_group_size=3)
        return open_data("set.parquet", fields=fields)
    shards = [
        tar(f"{row}.{container}", {f"{row}.{name}.png": files[row] for name, files in columns.items()})
        for row in range(4)
    ]
    return open_data(shards, fields={field: f"{name}.png" for field, name in fields.items()})


@pytest.mark.parametrize("container", ["folders", "tar", "tgz", "parquet"])
def test_masks_and_depths_keep_their_values_through_every_store(container):
    reader = pickle.loads(pickle.dumps(scenes(container)))
    assert [(x.shape, x.dtype) for x in reader.fields.values()] == [
        ((3, None, None), np.uint8),
        ((None, None), np.uint8),
        ((1, None, None), np.uint16),
    ]
    assert "images='rgb'" in reader.earlier_reading[-1]
    photographs = reader.read(range(4))["samples"]
    for store in (None, DataStore(), DataStore(decoded=True)):
        loader = Loader(reader, 4, shuffle=False, store=store, transforms=[T.RandomHorizontalFlip(1)])
        for (batch,) in (loader, loader):
            assert_same(batch["samples"], photographs[..., ::-1])
            assert_same(batch["labels"], CLASSES[..., ::-1])
            assert_same(batch["responses"], DEPTHS[:, None, :, ::-1])


def test_every_rank_gets_the_values(tmp_path, engine):
    scenes("folders"), scenes("tgz")
    script = """
        from headrace.stages import Loader, open_data
        shards = open_data("*.tgz", fields={"labels": "masks.png", "responses": "depth.png"})
        report([
            [[int(x.numpy().sum()) for x in (b["labels"], b["responses"])] for _ in range(2) for b in loader]
            for reader in (open_data("set"), shards)
            for loader in [Loader(reader, 2, store=DataStore(decoded=x)) for x in (False, True)]
        ])
    """
    expected = sorted([[int(x.sum()), int(y.sum())] for x, y in zip(CLASSES, DEPTHS, strict=True)] * 2)
    for first, second in zip(*reports(2, script, tmp_path, engine=engine), strict=True):
        assert sorted(first + second) == expected


def test_a_list_of_16_bit_images_is_cropped_and_scaled_by_its_range():
    save({f"{row}.png": file_of(x[: 40 - row]) for row, x in enumerate(DEPTHS)})
    Path("list.txt").write_text("".join(f"{row}.png {row}\n" for row in range(4)))
    (batch,) = Loader(
        open_data("list.txt"), 4, shuffle=False, transforms=[T.CenterCrop((36, 56)), T.ToFloat()]
    )
    np.testing.assert_allclose(batch["samples"][0, 0], DEPTHS[0, 2:38] / 65535, rtol=1e-6)


@pytest.mark.parametrize("bands", [2, 4, 13])
def test_bytes_in_other_than_three_bands_take_the_image_path(bands):
    values = np.random.default_rng(bands).integers(0, 256, (bands, 12, 12), np.uint8)
    save({f"{x}.tif": tiff(values[:, x:-x], photometric="minisblack") for x in (1, 2)})
    (batch,) = Loader(open_data("*.tif"), 2, transforms=[T.CenterCrop((8, 12)), T.ToFloat()])
    np.testing.assert_allclose(batch["samples"], np.stack([values[:, 2:-2] / 255] * 2), rtol=1e-6)


def test_generated_tiffs_read_as_tifffile_reads_them():
    rng = np.random.default_rng(SEED)
    for _ in range(80):
        dtype = rng.choice(["u1", "u2", "i2", "i4", "u4", "f2", "f4", "f8"])
        pages, bands = rng.choice([1, 1, 2, 5]), rng.choice([1, 2, 3, 4, 13])
        values = (rng.random((pages, bands, 17, 35)) * 250).astype(dtype)
        layout = rng.choice(["contig", "separate"]) if bands > 1 else None
        stored = np.moveaxis(values, 1, -1) if layout == "contig" else values
        data = tiff(
            stored.squeeze(),
            photometric="rgb" if bands in (3, 4) and rng.random() < 0.5 else "minisblack",
            planarconfig=layout,
            compression=rng.choice([None, "lzw", "zlib", "zstd"]),
            tile=(16, 16) if rng.random() < 0.3 else None,
            byteorder=rng.choice(["<", ">"]),
            bigtiff=rng.random() < 0.3,
            metadata=rng.choice([None, {}]),
        )
        expected = tifffile.imread(io.BytesIO(data))
        expected = np.moveaxis(expected, -1, -3) if layout == "contig" else expected
        if expected.ndim == 2:
            expected = np.stack([expected] * (3 if dtype == "u1" else 1))
        assert_same(only(data), expected)


def test_stacks_keep_their_pages_and_leave_out_their_previews():
    values = DEPTHS.reshape(2, 2, 40, 56)
    for kind in ("imagej", "ome"):
        assert_same(only(tiff(values, **{kind: True}, metadata={"axes": "ZCYX"})), values)
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for page in DEPTHS:
            writer.write(page)
        writer.write(CLASSES[0, :8, :8], subfiletype=1)
    assert_same(only(file.getvalue()), DEPTHS)
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(DEPTHS[0])
        writer.write(DEPTHS[0, :8])
    with pytest.raises(ValueError, match="pages make no one array"):
        only(file.getvalue())


@pytest.mark.parametrize("options", [{"imagej": True}, {"metadata": None, "compression": "zlib"}, {}])
def test_a_stack_that_is_cut_off_never_gives_fewer_pages(options):
    data = tiff(DEPTHS[:, :8, :8], photometric="minisblack", **options)
    for length in range(8, len(data), 23):
        try:
            assert_same(only(data[:length]), DEPTHS[:, :8, :8])
        except ValueError as error:
            assert "file ends after" in str(error) or "damaged" in str(error)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "GIF"])
def test_a_palette_gives_numbers_as_a_target_and_colours_as_a_picture(kind):
    data = palette(CLASSES[0], kind)
    assert_same(only(data, fields={"mask": "samples"}), CLASSES[0])
    assert_same(only(data, images="stored"), CLASSES[:1])
    colours = planes_of(Image.open(io.BytesIO(data)).convert("RGB"))
    assert_same(only(data), colours)
    assert_same(only(data, fields={"mask": "samples"}, images="rgb"), colours)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_masks_of_one_bit_and_turned_ones(kind):
    assert_same(only(file_of(CLASSES[0] > 1, kind), fields={"labels": "samples"}), np.uint8(CLASSES[0] > 1))
    for orientation in range(1, 9):
        picture = Image.fromarray(DEPTHS[0])
        data = file_of(picture, kind, exif=exif_of(orientation))
        picture.getexif()[0x0112] = orientation
        assert_same(only(data)[0], np.asarray(ImageOps.exif_transpose(picture)))


def test_a_colour_png_keeps_all_16_bits():
    data = bytes(imagecodecs.png_encode(np.ascontiguousarray(np.moveaxis(DEPTHS, 0, -1))))
    assert_same(only(data), DEPTHS[:3])
    assert_same(only(data, images="stored"), DEPTHS)


def test_other_programs_files_read_as_pillow_reads_them(shared):
    for path in [*(shared / "formats/png").iterdir(), *(shared / "formats/exif").iterdir()]:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened)
        got, target = (only(path.read_bytes(), fields={x: "samples"}) for x in ("samples", "labels"))
        if picture.mode in ("1", "L", "P", "I;16"):
            assert target.tolist() == np.asarray(picture).astype(int).tolist(), path
        assert got.dtype == (np.uint16 if path.stem.endswith("16") else np.uint8), path
        if picture.mode != "I;16":  # Of the other 16-bit files, Pillow has only the upper bytes.
            upper = got >> 8 if got.dtype == np.uint16 else got
            assert np.abs(upper.astype(int) - planes_of(picture.convert("RGBA"))[:3]).mean() < 0.01, path


@pytest.mark.parametrize("place", [0, 13, 29])
@pytest.mark.parametrize("stray", [file_of(DEPTHS[0]), tiff(CLASSES[:3], photometric="minisblack")])
def test_a_stray_among_photographs_is_named_with_the_remedy(stray, place):
    files = {f"set/{row:02}.png": file_of(scene() if row % 5 else CLASSES[0]) for row in range(30)}
    save(files | {f"set/{place:02}.png": stray})
    reader, resize = open_data("set"), [T.Resize((8, 8))]
    assert_same(reader[5]["samples"], CLASSES[[0, 0, 0]])
    with pytest.raises(ValueError, match=rf"sample {place} .*{place:02}\.png.*unlike most.*images='rgb'"):
        list(Loader(reader, 30, transforms=resize))
    for loader, count in [
        (Loader(reader, 30, transforms=resize, skip_bad=1), 29),
        (Loader(open_data("set", images="rgb"), 30, transforms=resize), 30),
    ]:
        assert [len(batch["samples"]) for batch in loader] == [count]


def test_bytes_widen_among_16_bit_targets_but_not_among_16_bit_pictures():
    files = [
        *map(file_of, DEPTHS),
        file_of(CLASSES[0]),
        file_of(np.dstack([CLASSES[1]] * 3)),
        file_of(scene()),
    ]
    save({f"set/{row}.png": data for row, data in enumerate(files)})
    with pytest.raises(ValueError, match=r"4\.png.*uint8 in 1 band.*uint16 in 1 band"):
        open_data("set")[4]
    targets = open_data("set/*.png", fields={"labels": "samples"})
    assert_same(targets.read(range(6))["labels"], np.concatenate([DEPTHS, CLASSES[:2]]))
    with pytest.raises(ValueError, match=r"6\.png.*3 band"):
        targets[6]


def test_members_that_name_no_role_are_told_by_what_they_hold():
    grey = file_of(CLASSES[0])
    for name, picture in [("colour.tar", scene()), ("scan.tar", CLASSES[1])]:
        sample = open_data(tar(name, {"a.jpg": file_of(picture, "JPEG"), "a.png": grey}))[0]
        assert_same(sample["png"], CLASSES[0])
        assert len(sample["jpg"]) == 3
    stereo = open_data(tar("b.tar", {f"{key}.{x}.png": grey for key in "ab" for x in ("left", "right")}))
    assert [value.shape for value in stereo[0].values()] == [(3, 40, 56)] * 2
    assert not getattr(stereo, "earlier_reading", ())


def test_the_option_is_checked():
    np.save("a.npy", CLASSES)
    with pytest.raises(ValueError, match="'auto', 'rgb', 'stored'"):
        open_data("a.npy", images="grey")
    with pytest.raises(TypeError, match="has no images"):
        open_data("a.npy", images="rgb")
    save({"set/cat/a.png": file_of(DEPTHS[0])})
    assert open_data("set", fields={"labels": "labels"}, images="rgb")[0] == {"labels": 0}
