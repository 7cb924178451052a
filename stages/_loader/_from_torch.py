"""What a script that was written for torch's `DataLoader` brings along, and what to write in its place."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from ...store import Ranks
from ...store._internal import group_of
from .._data._reader import Reader
from .._data._torch_views import part_beneath
from .._processes import reach_of
from .._views._view import leaves, plan_reads

UNSEEDED_SPLIT = "random_split draws anew in each process, unless it is given a seeded generator="
#: So many samples tell one random choice from another.
_COMPARED = 5

_REMEDIES = {
    "num_workers": "Leave it out, since workers tune themselves, or pass processes=N.",
    "pin_memory": "Leave it out, or pass device= to get batches on the GPU.",
    "prefetch_factor": "Leave it out. Prefetching tunes itself, within memory=.",
    "persistent_workers": "Leave it out. Workers start in milliseconds, and see what changed between epochs.",
    "sampler": "Leave out a DistributedSampler, since ranks share each batch by themselves. "
    "For another kind, pass order= or a subset().",
    "batch_sampler": "Pass order=ByLength(...), or a function of (seed, epoch, step).",
    "generator": "Pass seed=.",
    "worker_init_fn": "Workers are seeded for you. Open files and connections in the reader's __enter__.",
    "multiprocessing_context": "Leave it out. Worker processes are always forked.",
    "in_order": "Leave it out. Batches always come in order.",
}


def refuse_arguments(names: Iterable[str], known: Collection[str]) -> None:
    """Raise if there are any. All are named at once, since a script usually has several."""
    if faults := [f"Loader has no argument {name!r}. {_remedy(name, known)}".strip() for name in names]:
        raise TypeError("\n".join(faults))


def _remedy(name: str, known: Collection[str]) -> str:
    return _REMEDIES.get(name) or "".join(f"Did you mean {x!r}?" for x in get_close_matches(name, known, 1))


def refuse_data_loader(reader: Any) -> None:
    if isinstance(reader, DataLoader):
        raise TypeError("Loader takes the place of a DataLoader, and cannot wrap one. Pass its .dataset.")


def chosen_rows(reader: Any) -> list[list[int]]:
    """Where a few evenly spread samples lie in the readers beneath all views, torch's own included."""
    samples = np.unique(np.linspace(0, len(reader) - 1, _COMPARED).astype(np.int64))
    reads = plan_reads(reader, samples).reads
    return [[part_beneath(leaf, row)[1] for row in indices.tolist()] for leaf, indices in reads]


def datasets_beneath(reader: Any) -> list[Any]:
    """The readers at the bottom of all views, torch's own included."""
    if type(reader) is Subset:
        return datasets_beneath(reader.dataset)
    parts = reader.datasets if type(reader) is ConcatDataset else leaves(reader)
    return [each for part in parts for each in ([part] if part is reader else datasets_beneath(part))]


def agreed_subsets(reader: Any, ranks: Ranks) -> dict[str, list[str]]:
    """A few indices of each torch `Subset` that the user's datasets refer to, by the path to it.

    All ranks call it, and raise if one has others.
    """
    if not (own := [leaf for leaf in leaves(reader) if not isinstance(leaf, Reader)]):
        return {}
    found = reach_of({f"dataset {number}": leaf for number, leaf in enumerate(own, 1)}).found
    parts = ((path, vars(x).get("indices")) for path, x in found if issubclass(type(x), Subset))
    lists = ((path, x) for path, x in parts if isinstance(x, Sequence | np.ndarray | torch.Tensor) and len(x))
    # A function's global or variable may be anything of the script's that has an attribute's name.
    lengths = set(map(len, own))
    lists = ((path, x) for path, x in lists if "'s " not in path or len(x) in lengths)
    marks = {path: _some_of(x) for path, x in islice(lists, _COMPARED)}
    everyones = group_of(ranks).meetings.meet("making a Loader", marks)
    for rank, theirs in enumerate(everyones):
        if which := other_choice(theirs, everyones[0]):
            raise ValueError(
                f"The dataset has a Subset with other samples on rank {rank} than on rank 0, so samples "
                f"would be repeated and missed, and held-out ones trained on. {UNSEEDED_SPLIT}. Seed it, or "
                "use headrace.stages.split. Give every rank the whole dataset: the loader shares it out. "
                f"{which}."
            )
    return marks


def _some_of(indices: Any) -> list[str]:
    """As text, since a dataset's keys need not be numbers."""
    chosen = (indices[place] for place in np.linspace(0, len(indices) - 1, _COMPARED).astype(int).tolist())
    return [str(x.tolist() if hasattr(x, "tolist") else x) for x in chosen]


def other_choice(given: object, own: Mapping[str, list[str]]) -> str | None:
    """Sentences about the first `Subset` that differs, if one does."""
    for path, indices in own.items():
        if isinstance(given, Mapping) and given.get(path, indices) != indices:
            return f"It is {path}. If it is meant to differ, keep its indices in a list instead"
    return None
