"""Image files made for tests."""

import io

import numpy as np
from PIL import Image

from headrace.stages._data._images import EncodedImage


def scene(height=40, width=56, seed=0):
    """(height, width, 3) pixels with smooth blobs, so that a shift or a turn shows."""
    blobs = np.random.default_rng(seed).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return np.asarray(Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC))


def file_of(picture, kind="PNG", **options):
    stream = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(stream, kind, **options)
    return stream.getvalue()


def encoded(picture, kind="PNG", place="picture", **options):
    return EncodedImage(file_of(picture, kind, **options), place)


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def planes_of(picture):
    return np.asarray(picture).transpose(2, 0, 1)


def mean_error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()
