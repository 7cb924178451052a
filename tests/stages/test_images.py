import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from headrace.stages._data._encoded import Undecodable
from headrace.stages._data._images import EncodedImage
from support.pictures import encoded, exif_of, file_of, mean_error, planes_of, scene

KINDS = [
    ("JPEG", {}),
    ("JPEG", {"progressive": True}),
    ("PNG", {}),
    ("WEBP", {}),
    ("BMP", {}),
    ("GIF", {}),
    ("TIFF", {}),
    ("TIFF", {"compression": "tiff_lzw"}),
]


def decode(data, reading=None):
    return EncodedImage(bytes(data), "picture", reading).decode()


def pillows(data):
    return planes_of(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_each_format_gives_pillows_values(kind, options):
    modes = {"JPEG": ["CMYK"], "PNG": ["1", "P", "LA", "RGBA"], "TIFF": ["CMYK", "RGBA"]}.get(kind, [])
    for mode in ["RGB", "L", *modes]:
        data = file_of(Image.fromarray(scene()).convert(mode), kind, **options)
        pixels = decode(data)
        assert pixels.dtype == np.uint8 and pixels.flags.carray
        assert mean_error(pixels, pillows(data)) < 0.1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_comes_upright(kind):
    for orientation in range(1, 9):
        stored = Image.fromarray(scene())
        options = {} if kind == "TIFF" else {"quality": 100}
        data = file_of(stored, kind, exif=exif_of(orientation), **options)
        stored.getexif()[0x0112] = orientation
        assert mean_error(decode(data), planes_of(ImageOps.exif_transpose(stored))) < 6


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bits_are_scaled_to_rgb(kind, dtype):
    values = np.array([[0, 257, 300, 32896, 65535]], dtype)
    assert decode(file_of(values, kind), "rgb").tolist() == [[[0, 1, 1, 128, 255]]] * 3


def test_floats_are_refused_rather_than_clipped():
    with pytest.raises(Undecodable, match="floats"):
        decode(file_of(np.full((2, 2), 1000, np.float32), "TIFF"), "rgb")


def test_alpha_is_dropped():
    assert encoded(np.array([[[10, 20, 30, 0]]], np.uint8)).decode().ravel().tolist() == [10, 20, 30]


def test_other_programs_files(shared):
    paths = [*(shared / "formats/png").iterdir(), *(shared / "formats/exif").iterdir()]
    assert len(paths) > 40
    for path in paths:
        with Image.open(path) as picture:
            if picture.mode == "I;16":
                expected = np.stack([np.rint(np.asarray(picture) / 257)] * 3)
            else:
                expected = planes_of(ImageOps.exif_transpose(picture).convert("RGBA"))[:3]
        assert mean_error(decode(path.read_bytes(), "rgb"), expected) < 0.01, path


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_a_file_cut_anywhere_is_refused_silently(kind, options, capfd):
    data = file_of(scene(), kind, **options)
    for length in range(200, len(data) - 4, len(data) // 40):
        reason = "GIF data is damaged|" * (kind == "GIF") + f"the file ends after {length:,} bytes"
        with pytest.raises(Undecodable, match=reason):
            decode(data[:length])
    for length in range(200):
        with pytest.raises(Undecodable):
            decode(data[:length])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("kind", "options"), [KINDS[0], KINDS[2], KINDS[-1]])
def test_damage_in_the_middle_is_refused_silently(kind, options, capfd):
    data = bytearray(file_of(scene(120, 160), kind, **options))
    # A JPEG has no checksum, so only damage that upsets the decoder shows.
    data[len(data) // 2 : len(data) // 2 + 400] = b"\xfe" * (9 if kind == "JPEG" else 400)
    with pytest.raises(Undecodable, match="damaged"):
        decode(data)
    assert capfd.readouterr().err == ""


def test_harmless_habits_of_cameras_are_read():
    data = file_of(scene(), "JPEG")
    table = data.index(b"\xff\xdb")
    for odd in [
        data + b"a video follows",
        data[:-2] + bytes(40) + data[-2:],
        data[:table] + b"\0\0\0" + data[table:],
        data[:2] + b"\xff\xe1\0\x0cExif\0\0II*\0" + data[2:],
    ]:
        assert mean_error(decode(odd), decode(data)) < 0.1


def test_stray_bytes_among_the_pixels_are_damage():
    data = file_of(scene(), "JPEG", progressive=True)
    last_scan = data.rindex(b"\xff\xc4")
    with pytest.raises(Undecodable, match="extraneous"):
        decode(data[:last_scan] + b"\x55" * 40 + data[last_scan:])


def test_absurd_sizes_are_refused_from_the_header():
    jpeg, png, bmp = (bytearray(file_of(scene(), kind)) for kind in ("JPEG", "PNG", "BMP"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    struct.pack_into(">II", png, 16, 60000, 60000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into("<II", bmp, 18, 60000, 60000)
    for data in (jpeg, png, bmp):
        with pytest.raises(Undecodable, match=r"60,000 x 60,000 pixels.*89,000,000"):
            decode(data)


def test_what_is_no_image_is_shown():
    with pytest.raises(Undecodable, match="starts with b'<html>"):
        decode(b"<html>Not found</html>")
