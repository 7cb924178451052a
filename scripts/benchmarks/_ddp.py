"""Training LeNet on two CPU ranks, beside torch's DistributedDataParallel on gloo."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from mpi4py import MPI
from torch import distributed, nn
from torch.nn import functional

from headrace.trainer import Model, Trainer

from . import _fashion
from ._results import Comparison, Result
from ._training import lenet, step
from ._two_ranks import now, timed
from ._workload import CORES, Source

_STEPS_PER_TURN = 50
_WORKERS = (0, 1)


def _ddp(source: Source, workers: int, threads: int) -> Callable[[], None]:
    """A function that takes one turn's steps."""
    network, optimizer = lenet(threads)
    module = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True, static_graph=True)
    loader = _fashion.vectorised_dataloader(
        source, workers, distributed.get_rank(), distributed.get_world_size()
    )
    batches: Iterator[_fashion.Pair] = itertools.chain.from_iterable(itertools.repeat(loader))

    def turn() -> None:
        for samples, labels in itertools.islice(batches, _STEPS_PER_TURN):
            optimizer.zero_grad()
            torch.autograd.backward(functional.cross_entropy(module(samples), labels))
            optimizer.step()

    return turn


class _Turns:
    """Headrace's step function. Every so many steps it ends that turn, and gives the peers theirs."""

    def __init__(self, peers: list[Callable[[], None]]) -> None:
        self._peers = peers
        self._start = 0.0
        self._steps = itertools.count(1)
        self.times: list[list[float]] = []

    def __call__(self, module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if next(self._steps) % _STEPS_PER_TURN == 0:
            self.times.append([now() - self._start, *map(timed, self._peers)])
            self._start = now()
        return step(module, batch)


def measure(source: Source, rounds: int, seconds: float) -> list[Comparison]:
    comm, threads = MPI.COMM_WORLD, max(1, CORES // 2)
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(comm.bcast(folder), "gloo").as_uri()
        distributed.init_process_group("gloo", meeting, rank=comm.rank, world_size=comm.size)
        turns = _Turns([_ddp(source, workers, threads) for workers in _WORKERS])
        network, optimizer = lenet(threads)
        loaders = {"train": _fashion.headrace_loader(source)}
        trainer = Trainer(loaders, device="cpu", progress=False)
        trainer.train(Model(network, turns, optimizer=optimizer), batches=(2 + rounds) * _STEPS_PER_TURN)
        distributed.destroy_process_group()
        comm.Barrier()
    samples = _STEPS_PER_TURN * _fashion.BATCH
    ours, *peers = [[samples / each for each in column] for column in zip(*turns.times[2:], strict=True)]
    results = [Result("Headrace", {}, None, ours)] + [
        Result("DDP on gloo, vectorised DataLoader", {"workers": workers}, 1.2, speeds)
        for workers, speeds in zip(_WORKERS, peers, strict=True)
    ]
    return [Comparison("Training LeNet on 2 ranks: global batches of 64, on the CPU", results)]
