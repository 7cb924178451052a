"""The compiled kernel gives the values of the steps that it stands for, and survives any input."""

import logging
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from headrace.stages import transforms as T
from headrace.stages._data._encoded import Undecodable
from headrace.stages._data._images import EncodedImage
from headrace.stages.transforms import _kernel, _native
from headrace.stages.transforms._chain import Chain
from support.pictures import encoded, exif_of, mean_error, scene
from support.transforms import parcel_of, transformed

SIDES = st.integers(1, 70)
SCALING = {"interpolation": st.sampled_from(["bilinear", "bicubic"])}
FLIPS = st.lists(st.builds(T.RandomHorizontalFlip), max_size=1)
FINISHES = st.sampled_from([[], [T.ToFloat()], [T.ToFloat(), T.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))]])


class Counted:
    """The kernel, with a count of the rows that it has written."""

    rows = 0

    def render(self, *arguments):
        self.rows += sum(done := _kernel.render(*arguments))
        return done

    def shift(self, images, *arguments):
        _kernel.shift(images, *arguments)
        self.rows += len(images)


def both_ways(transforms, samples):
    """The batch with the kernel, which must have written all of it, and without."""
    with patch.object(_native, "_kernel", kernel := Counted()):
        fast = transformed(transforms, samples=samples)["samples"]
    assert kernel.rows == len(samples)
    with patch.object(_native, "_kernel", None), patch.object(_native, "_say_what_is_missing"):
        slow = transformed(transforms, samples=samples)["samples"]
    assert fast.dtype == slow.dtype
    return fast, slow


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@st.composite
def geometries(draw, height, width):
    """Steps that no JPEG of that size is reduced for."""
    size = draw(st.tuples(*(st.integers(max(height, width) // 5 + 1, 80),) * 2))
    smaller = draw(st.tuples(*(st.integers(1, side) for side in size)))
    before = draw(st.lists(st.builds(T.RandomCrop, st.integers(1, min(height, width))), max_size=1))
    scaling = draw(
        st.builds(T.Resize, st.just(size), **SCALING)
        | st.builds(T.RandomResizedCrop, st.just(size), **SCALING)
    )
    after = draw(st.sampled_from([[], [T.CenterCrop(smaller)], [T.RandomCrop(smaller)]]))
    scalings = draw(st.sampled_from([[scaling, *draw(FLIPS), *after], *[[]] * len(before)]))
    return [*draw(FLIPS), *before, *draw(FLIPS), *scalings, *draw(FLIPS), *draw(FINISHES)]


@settings(max_examples=200)
@given(SIDES, SIDES, st.integers(1, 8), st.sampled_from([0, 1, 2, "grey"]), st.booleans(), st.data())
def test_a_jpegs_region_has_the_values_of_the_whole(height, width, orientation, colour, progressive, data):
    picture = Image.fromarray(noise(height, width))
    picture, options = (picture.convert("L"), {}) if colour == "grey" else (picture, {"subsampling": colour})
    options |= {"progressive": progressive, "restart_marker_blocks": data.draw(st.sampled_from([0, 2]))}
    file = encoded(picture, "JPEG", exif=exif_of(orientation), **options)
    np.testing.assert_array_equal(*both_ways(data.draw(geometries(height, width)), [file] * 3))


@given(SIDES, SIDES, st.data())
def test_so_have_arrays_and_other_files(height, width, data):
    pixels = noise(height, width)
    rows = [
        encoded(pixels),
        np.ascontiguousarray(pixels.transpose(2, 0, 1)),
        pixels.transpose(2, 0, 1)[:, ::-1],
    ]
    np.testing.assert_array_equal(*both_ways(data.draw(geometries(height, width)), rows))


def test_so_have_photographs(shared):
    files = [EncodedImage(path.read_bytes(), path.name) for path in sorted((shared / "photos").glob("*.jpg"))]
    for transforms in (
        [T.RandomResizedCrop(224), T.RandomHorizontalFlip()],
        [T.Resize(256), T.CenterCrop(224)],
    ):
        np.testing.assert_array_equal(*both_ways(transforms, files))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_that_is_decoded_smaller_differs_by_rounding_alone(orientation):
    files = [encoded(scene(403, 331), "JPEG", exif=exif_of(orientation))] * 8
    crop, flip = T.RandomResizedCrop(12, scale=(0.1, 1)), T.RandomHorizontalFlip()
    # Without the kernel, a flip that comes first has the whole image decoded.
    assert 0 < mean_error(*both_ways([flip, crop], files)) < 2
    fast, slow = both_ways([crop, flip], files)
    assert np.abs(fast.astype(int) - slow).max() <= 1 and mean_error(fast, slow) < 0.1


@settings(max_examples=150)
@given(SIDES, st.integers(5, 40), st.lists(st.integers(0, 9), min_size=4, max_size=4), FINISHES, st.data())
def test_stacked_images_are_cropped_flipped_and_converted_in_one_pass(height, width, padding, finish, data):
    fill = data.draw(st.sampled_from([0, 7, (1, 2, 3)]))
    crop = T.RandomCrop(data.draw(st.tuples(SIDES, st.integers(5, 70))), padding, True, fill)
    rows = np.stack([noise(height, width, seed).transpose(2, 0, 1) for seed in range(6)])
    np.testing.assert_array_equal(*both_ways([*data.draw(FLIPS), crop, *data.draw(FLIPS), *finish], rows))


def test_images_without_a_channel_axis_too_and_arithmetic_along_another_axis_stays_right():
    rows, crop = noise(6, 30).reshape(6, 9, 10), T.RandomCrop(8, padding=2)
    np.testing.assert_array_equal(*both_ways([crop, T.ToFloat(), T.Normalize(0.5, 2)], rows))
    by_row = transformed([crop, T.ToFloat(), T.Normalize(range(8), 1)], samples=rows)["samples"]
    expected = transformed([crop], samples=rows)["samples"] / 255 - np.arange(8)[:, None]
    np.testing.assert_allclose(by_row, expected, atol=1e-6)


def test_what_the_kernel_cannot_do_changes_no_other_row():
    large = encoded(noise(403, 611), "JPEG")
    damaged = EncodedImage(large.data[:-3000] + large.data[-2:], "damaged below the crop")
    cmyk = encoded(Image.fromarray(noise(60, 60)).convert("CMYK"), "JPEG")
    for transforms, rows in [
        (
            [T.RandomHorizontalFlip(), T.Resize(48), T.RandomCrop(32, padding=2), T.ToFloat()],
            [large] * 12 + [cmyk],
        ),
        ([T.CenterCrop(32)], [damaged, encoded(noise(20, 20), "JPEG"), cmyk, damaged]),
    ]:
        singly = Chain(transforms, 0)(parcel_of({"samples": rows}, batch_size=1))
        expected = np.concatenate([batch.columns["samples"] for batch in singly])
        np.testing.assert_array_equal(transformed(transforms, samples=rows)["samples"], expected)


def test_a_file_that_is_cut_off_is_refused_though_the_crop_ends_before_that():
    cut = EncodedImage(encoded(scene(400, 40), "JPEG").data[:-100], "cut.jpg")
    with pytest.raises(Undecodable, match="the file ends after"):
        transformed([T.CenterCrop(8)], samples=[cut])


def test_without_the_kernel_one_line_says_how_to_get_it(caplog):
    _native._say_what_is_missing.cache_clear()
    with patch.multiple(_native, _kernel=None, _why_missing="no module", create=True):
        for _ in range(2):
            transformed([T.CenterCrop(8)], samples=[encoded(scene(), "JPEG")])
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING and "slower path" in message and "libjpeg-dev" in message


def fuzzed(folder, cases, *defines):
    source = Path(_native.__file__).with_name("_kernel.c")
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Wextra", "-Werror"]
    build = ["gcc", "-shared", "-fPIC", "-g", *checks, *defines, f"-I{sysconfig.get_path('include')}", source]
    subprocess.run([*build, "-o", folder / "_kernel.so", "-ljpeg", "-lm"], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # Python's own allocator would hide the ends of small buffers.
    sanitized = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, Path(__file__).parents[2] / "support/fuzzing.py", str(cases)]
    environment = os.environ | sanitized | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(map(int, done.stdout.split()))


def test_both_builds_agree_under_address_sanitizer_with_damaged_files_and_odd_jobs(tmp_path, long):
    cases = 100_000 if long else 1500
    written, refused, _ = found = fuzzed(tmp_path, cases)
    assert min(written, refused) > cases // 10
    assert fuzzed(tmp_path, cases, "-DPORTABLE") == found
