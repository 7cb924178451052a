"""What a workload is, and the list of them.

It is a file `_NAME.py`, with a line in `WORKLOADS`. The file defines either `WORKLOAD`, whose contenders take
turns in processes of their own, or `measure(source, rounds, seconds)`, which returns `Comparison`s and texts.
"""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias


class Needs(NamedTuple):
    fashion: bool = False
    photos: bool = False
    two_ranks: bool = False
    newer_python: bool = False


WORKLOADS = {
    "loading": Needs(fashion=True),
    "cold": Needs(fashion=True),
    "zarr": Needs(fashion=True),
    "hdf5": Needs(fashion=True),
    "remote": Needs(),
    "csv": Needs(),
    "spill": Needs(),
    "vectors": Needs(),
    "passes": Needs(),
    "bounds": Needs(),
    "maps": Needs(newer_python=True),
    "cells": Needs(newer_python=True),
    "jpeg": Needs(photos=True),
    "stored": Needs(photos=True),
    "gil": Needs(photos=True),
    "decoded": Needs(photos=True),
    "waiting": Needs(),
    "paths": Needs(photos=True),
    "processes": Needs(),
    "training": Needs(fashion=True),
    "ddp": Needs(fashion=True, two_ranks=True),
    "exchange": Needs(two_ranks=True),
    "checkpoint": Needs(),
    "verdict": Needs(fashion=True),
    "tuning": Needs(fashion=True),
    "pictures": Needs(fashion=True),
    "folder": Needs(photos=True),
    "text": Needs(),
    "tokens": Needs(),
    "trillion": Needs(),
    "gpu": Needs(photos=True),
}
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
    #: A folder of JPEG files.
    photos: str | None = None
    #: An empty folder that all contenders see, and that goes when the workload ends.
    scratch: str = ""
    #: A Python 3.12 or later, with the peers that need one.
    newer_python: str = ""
    #: Whether workloads on large data keep their files out of the page cache.
    uncached: bool = False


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
    #: How many times as long as usual a turn is.
    turn: float = 1.0
    #: Runs once, before any contender starts: for writing files into the scratch folder.
    set_up: Callable[[Source], None] = lambda source: None
    #: Whether an `Epoch` is a whole job of some seconds, which ticks at its end and leaves nothing running.
    whole_jobs: bool = False
    #: The most memory that Headrace aims to take, as a multiple of the last contender's.
    memory_target: float | None = None


def module(name: str) -> ModuleType:
    return importlib.import_module(f"._{name}", __package__)


def load(name: str) -> Workload:
    workload: Workload = module(name).WORKLOAD
    return workload
