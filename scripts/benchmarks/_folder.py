"""torchvision's `ImageFolder`, unchanged: JPEG files with the usual training transforms."""

from dataclasses import replace
from pathlib import Path

from . import _unchanged
from ._photos import BATCH, DEVIATION, MEAN, SIDE, TOLERANCES, epoch_files
from ._workload import Source

_SAMPLES, _CLASSES = 384 * _unchanged.SCALE, 8


def _link_files(source: Source) -> None:
    for number, file in enumerate(epoch_files(replace(source, samples=source.samples or _SAMPLES))):
        link = Path(source.scratch, f"class{number % _CLASSES}", f"{number}.jpg")
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(file.resolve())


def _arguments(source: Source) -> _unchanged.Arguments:
    from torchvision import datasets, transforms

    augment = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    finish = [transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
    return datasets.ImageFolder(source.scratch, transforms.Compose(augment + finish)), BATCH, None


WORKLOAD = _unchanged.workload(
    "Unchanged ImageFolder: JPEG files to 224 px with a random resized crop, flip and normalisation, in "
    "batches of 32, for two epochs with the start",
    _link_files,
    _arguments,
    _unchanged.summary_of_pair,
    target=1,
    tolerance=TOLERANCES["mean value"],
)
