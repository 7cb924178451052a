"""Loading alone: the loop takes each batch and does nothing with it."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from . import _fashion
from ._fashion import BATCH, DEVIATION, MEAN, PADDING, SIDE, Pair, Vectorised
from ._workload import Contender, Epoch, Facts, Source, Tick, Workload


def _draining(batches: Callable[[], Iterable[Pair]]) -> Epoch:
    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        if inspect:
            return _inspect(batches())
        count = 0
        for _, labels in batches():
            count += (size := len(labels))
            tick(size)
        return {"samples": count}

    return epoch


def _inspect(batches: Iterable[Pair]) -> Facts:
    """Facts that change if samples, the crop, the flip or the normalisation are left out."""
    count = steps = label_sum = 0
    total = torch.zeros(SIDE, SIDE, dtype=torch.float64)
    for samples, labels in batches:
        if samples.dtype != torch.float32 or samples.shape != (len(labels), 1, SIDE, SIDE):
            raise ValueError(f"a batch holds {samples.dtype} of shape {tuple(samples.shape)}")
        count, steps, label_sum = count + len(labels), steps + 1, label_sum + int(labels.sum())
        total += samples.sum((0, 1))
    average = total / count
    return {
        "samples": count,
        "batches": steps,
        "sum of labels": label_sum,
        "mean pixel": float(average.mean()),
        "right half less left half": float(average[:, SIDE // 2 :].mean() - average[:, : SIDE // 2].mean()),
    }


def _headrace(source: Source) -> Epoch:
    loader = _fashion.headrace_loader(source)
    return _draining(lambda: ((batch["samples"], batch["labels"]) for batch in loader))


class _Pictures(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, source: Source, transform: Callable[[Any], torch.Tensor]) -> None:
        self._images, labels = _fashion.arrays(source)
        self._labels: list[int] = labels.tolist()
        self._transform = transform

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._transform(self._images[index]), self._labels[index]


def _torchvision(source: Source, images: str) -> Epoch:
    from PIL import Image
    from torchvision import transforms
    from torchvision.transforms import v2

    first: Callable[[Any], Any]
    if images == "PIL":  # as torchvision's own FashionMNIST gives them
        api, first, to_float = transforms, Image.fromarray, transforms.ToTensor()
    else:  # as its guide to performance advises
        api, first, to_float = v2, _as_tensor, v2.ToDtype(torch.float32, scale=True)
    augment = [api.RandomCrop(SIDE, padding=PADDING), api.RandomHorizontalFlip()]
    transform = transforms.Compose([first, *augment, to_float, api.Normalize([MEAN], [DEVIATION])])
    loader = DataLoader(
        _Pictures(source, transform), BATCH, shuffle=True, num_workers=2, persistent_workers=True
    )
    return _draining(lambda: loader)


def _as_tensor(image: Any) -> torch.Tensor:
    return torch.from_numpy(image[None])


def _dataloader(source: Source, workers: int = 0) -> Epoch:
    loader = _fashion.vectorised_dataloader(source, workers)
    return _draining(lambda: loader)


def _spdl(source: Source, threads: int, thread_queue: bool) -> Epoch:
    from spdl.pipeline import PipelineBuilder

    dataset = Vectorised(source)
    # One pipeline serves all epochs, so that it too prefetches across their ends.
    pipeline = (
        PipelineBuilder()
        .add_source(itertools.chain.from_iterable(itertools.repeat(dataset.order)))
        .pipe(dataset.__getitem__, concurrency=threads, output_order="input")
        .add_sink(32)
        .build(num_threads=threads, use_thread_output_queue=thread_queue)
    )
    pipeline.start()
    return _draining(lambda: (pipeline.get_item() for _ in range(len(dataset.order))))


def _bare_loop(source: Source) -> Epoch:
    dataset = Vectorised(source)
    return _draining(lambda: dataset)


_WORKERS = [{"workers": count} for count in _fashion.WORKER_COUNTS]
_THREADS = [
    {"threads": count, "thread_queue": queue} for count in _fashion.WORKER_COUNTS for queue in (False, True)
]

WORKLOAD = Workload(
    "Loading alone: Fashion-MNIST in batches of 64, with random crop, flip and normalisation",
    [
        Contender("Headrace", _headrace),
        Contender(
            "DataLoader, torchvision, 2 workers", _torchvision, [{"images": "PIL"}, {"images": "tensor"}], 25
        ),
        Contender("DataLoader, vectorised, with workers", _dataloader, _WORKERS, 2),
        # With no workers a DataLoader is the bare loop and a wrapper, so the bare loop's target covers it.
        Contender("DataLoader, vectorised, no workers", _dataloader),
        Contender("SPDL, vectorised", _spdl, _THREADS, 2),
        Contender("Bare loop, vectorised", _bare_loop, target=0.8),
    ],
    tolerances={"mean pixel": 0.02, "right half less left half": 0.08},
)
