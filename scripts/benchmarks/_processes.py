"""A torch dataset in pure Python, unchanged, on as many worker processes in each loader."""

import random
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from headrace.stages import Loader

from ._workload import CORES, Contender, Epoch, Facts, Source, Tick, Workload

_BATCH, _SAMPLES, _WORDS, _VOCABULARY = 64, 8192, 128, 30_000
_PROCESSES = [{"processes": min(CORES, 8)}]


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
            tick(len(labels))
        return {"samples": count, "sum of labels": label_sum, "share masked": masked / count / _WORDS}

    return epoch


def _headrace(source: Source, processes: int = 0) -> Epoch:
    return _draining(Loader(_Sentences(source), _BATCH, processes=processes))


def _dataloader(source: Source, processes: int) -> Epoch:
    dataset = _Sentences(source)
    return _draining(
        DataLoader(dataset, _BATCH, shuffle=True, num_workers=processes, persistent_workers=True)
    )


WORKLOAD = Workload(
    "Worker processes: a pure-Python torch dataset that tokenises and masks text, in batches of 64",
    [
        Contender("Headrace", _headrace, _PROCESSES),
        Contender("DataLoader", _dataloader, _PROCESSES, 1),
        Contender("Headrace on threads", _headrace),
    ],
    {"share masked": 0.02},
)
