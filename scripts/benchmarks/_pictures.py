"""torchvision's `FashionMNIST`, unchanged: small PIL images."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import _fashion, _unchanged
from ._fashion import BATCH, DEVIATION, MEAN, PADDING, SIDE
from ._workload import Source

_SAMPLES = 9_000 * _unchanged.SCALE


def _write_files(source: Source) -> None:
    """As torchvision leaves them after a download. It insists on the test files too."""
    folder = Path(source.scratch, "FashionMNIST", "raw")
    folder.mkdir(parents=True)
    images, labels = _fashion.arrays(replace(source, samples=source.samples or _SAMPLES))
    for name, array in {"images-idx3": images, "labels-idx1": labels.astype(np.uint8)}.items():
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        for part in ("train", "t10k"):
            (folder / f"{part}-{name}-ubyte").write_bytes(header + array.tobytes())


def _arguments(source: Source) -> _unchanged.Arguments:
    from torchvision import datasets, transforms

    augment = [transforms.RandomCrop(SIDE, padding=PADDING), transforms.RandomHorizontalFlip()]
    finish = [transforms.ToTensor(), transforms.Normalize([MEAN], [DEVIATION])]
    return datasets.FashionMNIST(source.scratch, transform=transforms.Compose(augment + finish)), BATCH, None


WORKLOAD = _unchanged.workload(
    "Unchanged FashionMNIST: PIL images with a random crop, flip and normalisation, in batches of 64, for "
    "two epochs with the start",
    _write_files,
    _arguments,
    _unchanged.summary_of_pair,
    target=1.2,
    tolerance=0.02,
)
