"""Training ResNet-50 in bfloat16 from JPEG files. On the CPU it is tiny, and only tries the code."""

import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from headrace.stages import Loader, merge, open_data, subset
from headrace.trainer import Model, Trainer

from ._fashion import Pair
from ._photos import Photos, as_tensor, jpeg_files, recipe
from ._workload import CORES, Contender, Epoch, Facts, Source, Tick, Workload

_CLASSES = 1000


class _Job:
    """What every contender trains, and on what. It gathers the facts of the epoch that is inspected."""

    def __init__(self, source: Source) -> None:
        from torchvision.models import resnet50

        self.device = torch.device(source.device)
        self.batch, self.side, steps = (2, 32, 2) if source.device == "cpu" else (128, 224, 100)
        self.steps = max(1, source.samples // self.batch) if source.samples else steps
        self.samples = self.steps * self.batch
        # A small folder is gone through several times in an epoch. The labels are made up.
        self.files = jpeg_files(source.folder)[: self.samples]
        self.choices = np.arange(self.samples) % len(self.files)
        self.labels = np.arange(self.samples) % _CLASSES
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        self.network: nn.Module = resnet50().to(self.device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=1e-3, momentum=0.9)
        self._seen: list[tuple[torch.Size, torch.Tensor]] = []

    def dataset(self) -> Photos:
        return Photos(
            [self.files[choice] for choice in self.choices], self.labels.tolist(), self.side, as_tensor
        )

    def epochs(self, train: Callable[[bool], object]) -> Epoch:
        """`train` is told whether to stop after one epoch, or go on until the process is ended."""

        def epoch(tick: Tick, *, inspect: bool) -> Facts:
            self._tick, self._inspecting = tick, inspect
            train(inspect)
            shapes, means = zip(*self._seen, strict=True)
            return {
                "samples": sum(shape[0] for shape in shapes),
                "values": sum(shape.numel() for shape in shapes),
                "mean value": float(torch.stack(means).mean()),
            }

        return epoch

    def loss(self, network: nn.Module, samples: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._inspecting:
            self._seen.append((samples.shape, samples.mean()))
        loss = functional.cross_entropy(network(samples), labels)
        self._tick(len(labels))
        return loss


def why_not(folder: str | None, *, on_cpu: bool) -> str | None:
    if not (on_cpu or torch.cuda.is_available()):
        return "torch finds no GPU"
    return None if folder else "it needs --photos DIR, a folder of JPEG files"


def choose_source(folder: str, samples: int | None, *, on_cpu: bool) -> Source:
    """Check the folder before any contender starts, and say what the figures will be from."""
    where = "the CPU, at a size whose figures mean nothing" if on_cpu else torch.cuda.get_device_name()
    print(f"\ngpu: {len(jpeg_files(folder)):,} JPEG files, on {where}", flush=True)
    return Source(folder, samples, "cpu" if on_cpu else "cuda")


def _headrace(source: Source) -> Epoch:
    job = _Job(source)
    reader = merge(subset(open_data(job.files), indices=job.choices), {"labels": job.labels})
    loader = Loader(reader, job.batch, transforms=recipe(job.side))

    def step(network: nn.Module, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return job.loss(network, batch["samples"], batch["labels"])

    model = Model(job.network, step, optimizer=job.optimizer)
    trainer = Trainer({"train": loader}, device=job.device, precision="bfloat16", progress=False)
    return job.epochs(lambda once: trainer.train(model, epochs=1 if once else sys.maxsize))


def _plain_loop(job: _Job, batches: Callable[[], Iterable[Pair]]) -> Epoch:
    def train(once: bool) -> None:
        for _ in range(1 if once else sys.maxsize):
            for batch in batches():
                job.optimizer.zero_grad()
                with torch.autocast(job.device.type, torch.bfloat16):
                    loss = job.loss(job.network, *(x.to(job.device, non_blocking=True) for x in batch))
                torch.autograd.backward(loss)
                job.optimizer.step()

    return job.epochs(train)


def _resident(source: Source) -> Epoch:
    job = _Job(source)
    samples, labels = (
        x.to(job.device) for x in next(iter(DataLoader(job.dataset(), job.batch, shuffle=True)))
    )
    return _plain_loop(job, lambda: repeat((samples, labels), job.steps))


def _dataloader(source: Source, workers: int) -> Epoch:
    job = _Job(source)
    pin = job.device.type == "cuda"
    loader = DataLoader(
        job.dataset(), job.batch, shuffle=True, num_workers=workers, pin_memory=pin, persistent_workers=True
    )
    return _plain_loop(job, lambda: loader)


def _settle() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


_WORKERS = [{"workers": count} for count in sorted({min(CORES, 8), min(CORES, 32)})]

WORKLOAD = Workload(
    "Training ResNet-50 in bfloat16: JPEG files, with random resized crop, flip and normalisation",
    [
        Contender("Headrace", _headrace),
        Contender("Plain loop, one batch that stays on the device", _resident, target=0.95),
        Contender("DataLoader, torchvision", _dataloader, _WORKERS),
    ],
    # Each draws its own crops, and one has only a single batch of them.
    tolerances={"mean value": 1},
    settle=_settle,
)
