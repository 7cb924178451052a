"""What the loader must know of Hugging Face's streams, whether it is given one or a dataset wraps one."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from ..._processes import reach_of

MODULE = "datasets.iterable_dataset"
#: NumPy takes 128 bits from the system where it is given no seed.
_LARGEST_SEED = 2**64


def is_hugging_faces(value: object) -> bool:
    return type(value).__module__ == MODULE


def is_split(stream: Any) -> bool:
    return bool(getattr(stream, "_distributed", None))


def part_of(stream: Any, rank: int, size: int) -> Any:
    """Better than being a worker, as which a shuffled stream cannot load its own state."""
    return import_module("datasets.distributed").split_dataset_by_node(stream, rank, size)


def hides_samples(source: object) -> bool:
    """Whether it has a shuffle buffer, which its state leaves out."""
    return any(getattr(step, "buffer_size", 1) > 1 for step in _steps(source))


def chance_seed(source: object) -> str | None:
    """The seed that this process happened to get, if its order was left to chance."""
    for step in _steps(source):
        if isinstance(generator := getattr(step, "generator", None), np.random.Generator):
            seed = getattr(generator.bit_generator.seed_seq, "entropy", None)
            if isinstance(seed, int) and seed >= _LARGEST_SEED:
                return hex(seed)
    return None


def _steps(source: object) -> list[Any]:
    return list(filter(is_hugging_faces, reach_of({"": source}).objects)) if MODULE in sys.modules else []
