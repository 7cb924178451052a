"""Which of the user's code a loader gives to worker processes."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from torch.utils.data import Dataset

from ...store import DataStore
from ...store._internal import group_of, usable_memory
from .._data._reader import Reader
from .._data._rows import is_dataset, reads_async
from .._data._turn import is_thread_safe
from .._processes import Headcount, Pool, Recipe
from .._views._view import leaves
from ._options import Options
from ._streams import expects_loops_thread, is_stream


def pool_for(given: Any, reader: Any, options: Options) -> Pool | None:
    """The pool, unless everything runs on threads. `reader` was made of what the loader was `given`."""
    processes, stored = options.processes, isinstance(options.store, DataStore)
    if processes != "auto" and processes > 0:
        if options.workers.inline:
            raise ValueError(
                f"workers=0 runs everything on the loop's own thread, so processes={processes} could not be "
                "used. Leave out one of them."
            )
        read = [] if is_stream(reader) else _leaves_for_workers(reader, stored=stored)
        if not read and options.batching.only_cuts:
            return None
    elif expects_loops_thread(reader) and options.batching.runs_users_code:
        read, processes = [], 0  # they may share objects with the stream
    elif not (is_stream(reader) or stored) and _is_from_torch(given, reader, options):
        read = list(range(len(leaves(reader))))
    elif options.batching.needs_seeder:  # a thread would share the global generators with the loop
        read = []
    else:
        return None
    ranks, timeout = options.ranks, options.persistence.timeout
    headcount = Headcount(
        0 if options.workers.inline else None if processes == "auto" else processes,
        group_of(ranks).cores,
        usable_memory() // 2 // ranks.local_size,
        at_least=1 if timeout else 0,  # only in a worker can any call be ended
    )
    transforms, nested = options.batching.transforms, not (options.collate_fn or options.stages)
    recipe = Recipe(reader, transforms, options.collate_fn, options.seed, read, options.persistence, nested)
    return Pool(recipe, headcount)


def _is_from_torch(given: Any, reader: Any, options: Options) -> bool:
    """Whether it has code that was written for `DataLoader`, and so expects a process to itself."""
    found = leaves(reader)
    if any(map(_needs_a_loop, found)):
        return False
    if any(is_dataset(leaf) and not is_thread_safe(leaf) for leaf in found):
        return True
    # A `TensorDataset` is read as arrays, but its `collate_fn` is such code.
    collates = options.collate_fn is not None and not is_thread_safe(options.collate_fn)
    return collates and isinstance(given, Dataset) and isinstance(reader, Reader)


def _leaves_for_workers(reader: Any, *, stored: bool) -> list[int]:
    """The places, among the reader's leaves, of those that workers would read.

    Built-in readers release the GIL and async ones share a loop, so those stay here if they can.
    """
    found = leaves(reader)
    waiting = list(filter(_needs_a_loop, found))
    own = [place for place, x in enumerate(found) if not (isinstance(x, Reader) or _needs_a_loop(x))]
    if stored or not own:
        return own
    if waiting:
        raise ValueError(
            f"{type(waiting[0]).__name__} is async and must be read in this process, but it is joined with "
            f"{type(found[own[0]]).__name__}, which would be read in worker processes. Pass "
            "store=DataStore(), which reads each by itself, or leave out processes=."
        )
    return list(range(len(found)))


def _needs_a_loop(leaf: Any) -> bool:
    return reads_async(leaf) or isinstance(leaf, AbstractAsyncContextManager)
