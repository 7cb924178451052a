"""What a script that was written for torch's `DataLoader` brings along, and what to write in its place."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Subset

from ...store import Ranks
from ...store._internal import group_of
from .._data._torch_views import part_beneath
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


def has_subset(reader: Any) -> bool:
    return any(
        type(leaf) is Subset or (type(leaf) is ConcatDataset and any(map(has_subset, leaf.datasets)))
        for leaf in leaves(reader)
    )


def compare_subsets(reader: Any, ranks: Ranks) -> None:
    """Raise on all ranks if torch's `Subset`s hold other samples on one. All ranks call it."""
    if ranks.size == 1 or not has_subset(reader) or not len(reader):
        return
    everyones = group_of(ranks).meetings.meet("making a Loader of a torch Subset", chosen_rows(reader))
    for rank, rows in enumerate(everyones):
        if rows != everyones[0]:
            raise ValueError(
                f"The dataset is a Subset with other samples on rank {rank} than on rank 0, so samples would "
                f"be repeated and missed, and held-out ones trained on. {UNSEEDED_SPLIT}. Seed it, or use "
                "headrace.stages.split. Give every rank the whole dataset: the loader shares it out."
            )
