"""Fashion-MNIST in shuffled batches of 64, with a random crop, a random flip and normalisation."""

import gzip
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from headrace.stages import Loader, open_data, subset
from headrace.stages import transforms as T

from ._workload import CORES, Source

BATCH, SIDE, PADDING = 64, 28, 4
MEAN, DEVIATION = 0.286, 0.353
WORKER_COUNTS = sorted({1, 2, min(CORES, 8), min(2 * CORES, 16)})

Pair: TypeAlias = tuple[torch.Tensor, torch.Tensor]

_IMAGES, _LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def headrace_loader(source: Source, workers: Any = "auto") -> Loader:
    reader: Any = open_data(Path(source.folder, _IMAGES))
    if source.samples is not None:
        reader = subset(reader, first=source.samples)
    return augmented(reader, workers)


def augmented(reader: Any, workers: Any = "auto") -> Loader:
    augment = [T.RandomCrop(SIDE, padding=PADDING), T.RandomHorizontalFlip()]
    transforms = [*augment, T.ToFloat(), T.Normalize([MEAN], [DEVIATION])]
    return Loader(reader, BATCH, transforms=transforms, workers=workers)


class OwnReader:
    """The arrays behind a reader as a user would write it."""

    def __init__(self, source: Source) -> None:
        self.images, self.labels = arrays(source)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        return {"samples": self.images[indices, None], "labels": self.labels[indices]}


def arrays(source: Source) -> tuple[NDArray[Any], NDArray[Any]]:
    """The images and labels, read without Headrace."""

    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress(Path(source.folder, name).read_bytes()), np.uint8, offset=header)

    images = read(_IMAGES, 16).reshape(-1, SIDE, SIDE)[: source.samples].copy()
    return images, read(_LABELS, 8)[: source.samples].astype(np.int64)


class Vectorised(Dataset[Pair]):
    """The hand-vectorised batch function: `self[indices]` is a finished batch, with no loop over samples."""

    def __init__(self, source: Source, rank: int = 0, ranks: int = 1) -> None:
        self._images, self._labels = arrays(source)
        self.reseed(0)
        self.order = Order(len(self._labels), rank, ranks)

    def reseed(self, worker: int) -> None:
        self._rng = np.random.default_rng([1, worker])

    def __getitem__(self, indices: NDArray[np.int64]) -> Pair:
        count = len(indices)
        padded = np.zeros((count, SIDE + 2 * PADDING, SIDE + 2 * PADDING), np.uint8)
        padded[:, PADDING:-PADDING, PADDING:-PADDING] = self._images[indices]
        top, left = self._rng.integers(0, 2 * PADDING + 1, (2, count))
        windows = sliding_window_view(padded, (SIDE, SIDE), axis=(1, 2))
        crops = windows[np.arange(count), top, left]
        flipped = self._rng.random(count) < 0.5
        crops[flipped] = crops[flipped, :, ::-1]
        samples = crops[:, None].astype(np.float32)
        samples *= 1 / (255 * DEVIATION)
        samples -= MEAN / DEVIATION
        return torch.from_numpy(samples), torch.from_numpy(self._labels[indices])

    def __iter__(self) -> Iterator[Pair]:
        """An epoch in a bare loop."""
        return map(self.__getitem__, self.order)


class Order:
    """Each loop gives a newly shuffled epoch, as one array of indices per batch."""

    def __init__(self, count: int, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._count = count
        self._rng = np.random.default_rng(0)

    def __len__(self) -> int:
        return math.ceil(self._count / BATCH)

    def __iter__(self) -> Iterator[NDArray[np.int64]]:
        order = self._rng.permutation(self._count)
        return (
            order[start + self._rank : start + BATCH : self._ranks] for start in range(0, self._count, BATCH)
        )


def vectorised_dataloader(source: Source, workers: int, rank: int = 0, ranks: int = 1) -> Iterable[Pair]:
    """A DataLoader that fetches whole batches and collates nothing."""
    dataset = Vectorised(source, rank, ranks)
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=dataset.order,
        num_workers=workers,
        worker_init_fn=dataset.reseed,
        persistent_workers=workers > 0,
        prefetch_factor=8 if workers else None,
    )
