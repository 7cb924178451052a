"""A torch dataset in pure Python, unchanged, over whole epochs after the first."""

import random
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from headrace.stages import Loader

from ._workload import CORES, Contender, Epoch, Facts, Source, Tick, Workload

_BATCH, _SAMPLES, _WORDS, _VOCABULARY = 64, 8192, 128, 30_000
_WORKERS = [{"workers": count} for count in (CORES, CORES + 1)]


class _Sentences(Dataset[tuple[torch.Tensor, int]]):
    """Hashes each word's letters into a token, and masks some tokens at random."""

    def __init__(self, source: Source) -> None:
        rng = random.Random(0)
        words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(5000)]
        self._texts = [" ".join(rng.choices(words, k=_WORDS)) for _ in range(source.samples or _SAMPLES)]

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        tokens = []
        for word in self._texts[index].split():
            token = 0
            for letter in word:
                token = (token * 31 + ord(letter)) % _VOCABULARY
            tokens.append(-1 if random.random() < 0.15 else token)
        return torch.tensor(tokens), index % 10


def _draining(loader: Iterable[Any]) -> Epoch:
    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        count = label_sum = masked = 0
        for tokens, labels in loader:
            count += len(labels)
            if inspect:
                label_sum, masked = label_sum + int(labels.sum()), masked + int((tokens < 0).sum())
        # A turn ends only here. Stopped in a loop, Headrace would see a slow step, and use fewer workers.
        tick(count)
        return {"samples": count, "sum of labels": label_sum, "share masked": masked / count / _WORDS}

    return epoch


def _headrace(source: Source, **options: Any) -> Epoch:
    return _draining(Loader(_Sentences(source), _BATCH, **options))


def _dataloader(source: Source, workers: int) -> Epoch:
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    dataset = _Sentences(source)
    return _draining(DataLoader(dataset, _BATCH, shuffle=True, num_workers=workers, persistent_workers=True))


WORKLOAD = Workload(
    "Worker processes: a pure-Python torch dataset that tokenises and masks text, in batches of 64",
    [
        Contender("Headrace", _headrace),
        Contender("DataLoader", _dataloader, _WORKERS, 1),
        Contender("Headrace without workers", _headrace, [{"processes": 0}]),
    ],
    {"share masked": 0.02},
)
