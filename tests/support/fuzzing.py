"""Calls a build of the kernel with damaged files and odd jobs, and prints how many it wrote and refused.

A checksum of what it wrote follows.
"""

import io
import random
import sys
import zlib

import _kernel
import numpy as np
from PIL import Image

rng, values = random.Random(0), np.random.default_rng(0)
ODD = (-(2**63), -1, 0, 1, 3, 9, 65500, 2**27 + 1, 2**31, 2**63 - 1)


def jpeg_of(pixels):
    picture, file = Image.fromarray(pixels), io.BytesIO()
    options = {"progressive": rng.random() < 0.2, "restart_marker_blocks": rng.choice([0, 0, 3])}
    picture = picture.convert(rng.choice(["RGB"] * 6 + ["L", "CMYK"]))
    picture.save(file, "JPEG", quality=rng.randint(5, 100), subsampling=rng.randrange(3), **options)
    data = bytearray(file.getvalue())
    for _ in range(rng.choice([0, 0, 1, 1, 5])):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 30])] = rng.choice([b"", b"\xff", rng.randbytes(1)])
    return bytes(data[: rng.choice([None] * 9 + [rng.randrange(len(data) + 1)])])


def span(full, count):
    length, scaled = rng.randint(1, full), count + rng.choice([0, 0, 1, 40])
    return [rng.randrange(2), rng.randint(0, full - length), length, scaled, rng.randint(0, scaled - count)]


def batch_and_tables(channels):
    floats = rng.randrange(2)
    batch = np.empty((1, channels, rng.randint(1, 20), rng.randint(1, 20)), "f4" if floats else "u1")
    return batch, np.zeros(floats * channels * 256, "f4")


def render():
    is_file, swapped = rng.random() < 0.7, rng.randrange(2)
    rows, columns, channels = rng.randint(1, 90), rng.randint(1, 90), 3 if is_file else rng.randint(1, 4)
    pixels = values.integers(0, 256, (rows, columns, channels), np.uint8)
    batch, tables = batch_and_tables(channels)
    job = [
        rows,
        columns,
        swapped,
        rng.choice([1, 2, 4, 8]) if is_file else 1,
        rng.randrange(2),
        rng.randrange(2),
    ]
    job += span(columns if swapped else rows, batch.shape[2]) + span(
        rows if swapped else columns, batch.shape[3]
    )
    if rng.random() < 0.2:
        job[rng.randrange(len(job))] = rng.choice(ODD)
    image = (
        jpeg_of(pixels) if is_file else rng.choice([pixels, pixels[::-1, ::-1], np.asfortranarray(pixels)])
    )
    return [zlib.crc32(batch)] if _kernel.render([image], np.array(job), tables, batch)[0] else []


def shift():
    images = np.zeros((1, rng.randint(1, 5), rng.randint(1, 20), rng.randint(1, 20)), np.uint8)
    batch, tables = batch_and_tables(images.shape[1])
    shifts = np.array([rng.choice([rng.randint(-25, 25)] * 5 + [rng.choice(ODD)]) for _ in range(3)])
    _kernel.shift(images, shifts, np.ones(images.shape[1], np.uint8), tables, batch)
    assert batch.dtype != np.uint8 or batch.max() <= 1


if __name__ == "__main__":
    written = [checksum for _ in range(int(sys.argv[1])) for checksum in (shift(), render())[1]]
    print(len(written), int(sys.argv[1]) - len(written), sum(written))
