"""What the workloads on photographs share: the files, the recipe, and the check that all do the same work."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from headrace.stages import Loader, open_data
from headrace.stages import transforms as T
from headrace.store import DataStore

from ._fashion import Pair
from ._workload import CORES, Contender, Epoch, Facts, Source, Tick

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE, BATCH = 224, 32
_SAMPLES = 512
#: Each contender draws its own crops. Without antialiasing, neighbours differ by a fifth more.
TOLERANCES = {"mean value": 0.08, "deviation": 0.05, "log of the difference between neighbours": 0.08}


def jpeg_files(folder: str) -> list[Path]:
    files = sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise ValueError(f"there is no JPEG file under {folder!r}. Give --photos a folder of photographs.")
    return files


def epoch_files(source: Source) -> list[Path]:
    """Whole batches of files, some repeated if the folder is small. A file's label is its place here."""
    assert source.photos
    count = max(1, (source.samples or _SAMPLES) // BATCH) * BATCH
    return list(itertools.islice(itertools.cycle(jpeg_files(source.photos)), count))


def shuffled_batches(count: int) -> Iterator[list[int]]:
    """One epoch after another, so that a peer too prefetches across their ends."""
    for epoch in itertools.count():
        yield from np.random.default_rng(epoch).permutation(count).reshape(-1, BATCH).tolist()


def recipe(side: int) -> list[Any]:
    return [T.RandomResizedCrop(side), T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize(MEAN, DEVIATION)]


def reader(source: Source) -> Any:
    listed = Path(source.scratch, "photos.txt")
    listed.write_text(
        "".join(f"{file.resolve()} {label}\n" for label, file in enumerate(epoch_files(source)))
    )
    return open_data(listed)


def headrace(source: Source, store: DataStore | Literal["auto"] | None) -> Epoch:
    loader, files = Loader(reader(source), BATCH, transforms=recipe(SIDE), store=store), epoch_files(source)
    return draining(
        ((batch["samples"], batch["labels"]) for _ in itertools.count() for batch in loader), files
    )


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """The recipe in torchvision's second API. `load` turns one of the `images` into a tensor or PIL image."""

    def __init__(self, images: Sequence[Any], labels: Sequence[int], side: int, load: Callable[[Any], Any]):
        from torchvision.transforms import v2

        self._images, self._labels = images, labels
        augment = [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip()]
        finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, DEVIATION)]
        self._load, self._transform = load, v2.Compose([*augment, *finish])

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._transform(self._load(self._images[index])), self._labels[index]


def as_tensor(file: Path) -> torch.Tensor:
    """As torchvision's guide to performance advises."""
    from torchvision.io import ImageReadMode, decode_image

    pixels: torch.Tensor = decode_image(str(file), ImageReadMode.RGB)
    return pixels


def as_picture(file: Path) -> Any:
    """As torchvision's `ImageFolder` does."""
    from PIL import Image

    with Image.open(file) as picture:
        return picture.convert("RGB")


def dataloader(images: Sequence[Any], load: Callable[[Any], Any], workers: int = CORES) -> Epoch:
    dataset = Photos(images, range(len(images)), SIDE, load)
    loader = DataLoader(dataset, batch_sampler=shuffled_batches(len(images)), num_workers=workers)
    return draining(iter(loader), images)


def torchvision_from_files(target: float) -> Contender:
    def prepare(source: Source, images: str, workers: int) -> Epoch:
        return dataloader(epoch_files(source), as_picture if images == "PIL" else as_tensor, workers)

    settings = [{"images": kind, "workers": n} for kind in ("tensor", "PIL") for n in (CORES, CORES + 1)]
    return Contender("DataLoader, torchvision", prepare, settings, target)


def draining(batches: Iterator[Pair], files: Sequence[Any]) -> Epoch:
    """An epoch takes as many of the endless `batches` as `files` fill, and does nothing with them."""

    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        taken = itertools.islice(batches, len(files) // BATCH)
        if inspect:
            return _inspect(taken)
        count = 0
        for _, labels in taken:
            count += len(labels)
            tick(len(labels))
        return {"samples": count}

    return epoch


def _inspect(batches: Iterable[Pair]) -> Facts:
    """Facts that change if samples, the crop, antialiasing or the normalisation are left out."""
    seen: set[int] = set()
    figures = []
    for samples, labels in batches:
        if samples.dtype != torch.float32 or samples.shape != (BATCH, 3, SIDE, SIDE):
            raise ValueError(f"a batch holds {samples.dtype} of shape {tuple(samples.shape)}")
        seen.update(labels.flatten().tolist())
        lines = samples.numpy()[:, :, ::8]
        figures.append([lines.mean(), lines.std(), np.abs(np.diff(lines)).mean()])
    mean, deviation, difference = np.mean(figures, axis=0).tolist()
    return {
        "samples": len(seen),
        "mean value": mean,
        "deviation": deviation,
        "log of the difference between neighbours": float(np.log(difference)),
    }
