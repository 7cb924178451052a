"""What to write in place of the arguments that only torch's `DataLoader` has."""

from collections.abc import Iterable

_REMEDIES = {
    "num_workers": "Leave it out, since threads tune themselves, or pass processes=N for Python-heavy code.",
    "pin_memory": "Leave it out, or pass device= to get batches on the GPU.",
    "prefetch_factor": "Leave it out. Prefetching tunes itself, within memory=.",
    "persistent_workers": "Leave it out. Workers always last across epochs.",
    "sampler": "Leave out a DistributedSampler, since ranks share each batch by themselves. "
    "For another kind, pass order= or a subset().",
    "batch_sampler": "Pass order=ByLength(...), or a function of (seed, epoch, step).",
    "generator": "Pass seed=.",
    "worker_init_fn": "Workers are seeded for you. Open files and connections in the reader's __enter__.",
    "multiprocessing_context": "Leave it out. Worker processes are always spawned.",
    "in_order": "Leave it out. Batches always come in order.",
}


def refuse_arguments(names: Iterable[str]) -> None:
    """Raise if there are any. All are named at once, since a script usually has several."""
    if faults := [f"Loader has no argument {name!r}. {_REMEDIES.get(name, '')}".strip() for name in names]:
        raise TypeError("\n".join(faults))
