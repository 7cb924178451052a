"""Images whose class survives any crop and a horizontal flip."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_stripes(folder, count, sides, *, classes=("across", "down"), seed=0):
    """`count` JPEGs for each class, with noisy stripes that run its way and sides in the range `sides`."""
    rng, paths = np.random.default_rng(seed), []
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            rows, columns = np.indices(rng.integers(*sides, 2, endpoint=True))
            wave = np.sin((rows if name == "across" else columns) * 0.6 + rng.uniform(0, 7))
            pixels = 128 + wave[..., None] * rng.uniform(50, 90, 3) + rng.normal(0, 8, (*wave.shape, 3))
            paths.append(Path(folder, name, f"{number:03}.jpg"))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(paths[-1])
    return paths
