"""A workload is a file `_NAME.py` that defines `WORKLOAD`, and whose name is in `NAMES` or is `gpu`."""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

NAMES = ("loading", "training")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

#: Numbers that describe an epoch's work. `samples` is always among them.
Facts: TypeAlias = dict[str, float]
Setting: TypeAlias = Mapping[str, Any]
#: Called after each batch, with its size. A turn may end in it.
Tick: TypeAlias = Callable[[int], None]


@dataclass(frozen=True)
class Source:
    """Where the data is, and how many of its samples to use, if not all."""

    folder: str
    samples: int | None
    device: str = "cpu"


class Epoch(Protocol):
    def __call__(self, tick: Tick, *, inspect: bool) -> Facts:
        """Run one whole epoch. With `inspect` it is not timed, and gathers the facts that cost time."""


@dataclass(frozen=True)
class Contender:
    name: str
    #: Takes a `Source`, and one of the settings as keywords.
    prepare: Callable[..., Epoch]
    #: All are tried, and the fastest competes.
    settings: Sequence[Setting] = ({},)
    #: The ratio of Headrace's speed to this contender's that the project aims for.
    target: float | None = None


@dataclass(frozen=True)
class Workload:
    title: str
    #: Headrace comes first.
    contenders: Sequence[Contender]
    #: How far a fact may be from Headrace's. Those not named here must be equal.
    tolerances: Mapping[str, float]
    #: Waits for work that is only queued, which would otherwise go on off the clock when a turn has ended.
    settle: Callable[[], None] = lambda: None


def load(name: str) -> Workload:
    workload: Workload = importlib.import_module(f"._{name}", __package__).WORKLOAD
    return workload
