"""`Loader`: its arguments, and the calls that its core carries out."""

import sys
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import Any, Literal, Never, Self

import torch
from numpy.typing import ArrayLike

from ...pipeline import Stage, Statistics
from ...pipeline._internal import DEFAULT_MEMORY, as_stages, byte_count, whole_number
from ...store import world
from ...store._internal import as_ranks, group_of
from .._data._columns import Indices
from .._fetching._persistence import persistence_for
from .._fetching._stores import StoreSetting
from .._fetching._workers import Workers, WorkersSetting
from .._orders import ByChunk, ByLength, Mixture, Weighted
from ..transforms._batching import Batching, Collate
from ._core import Core
from ._from_torch import refuse_arguments, refuse_data_loader
from ._options import Options, RanksSetting, SameStream, checked_same_stream, named_device
from ._other_trainers import refusal
from ._sampler import BatchSampler, Sampler
from ._schedule import Position
from ._stages import OWN_STAGES, UserStage
from ._streams import is_stream

OrderFunction = Callable[[int, int, int], ArrayLike]


class Loader:
    """Batches of a reader's samples, read and transformed ahead of the loop that takes them.

    Each loop over it is a new epoch. The samples of a batch and their random transforms depend only on the
    seed, the epoch and the step.

    Args:
        reader: An object with `__len__` and either `read(indices)` or `__getitem__(index)`, plain or async;
            an array, or a dict or tuple of arrays; or this rank's stream, an iterable with no length.
        batch_size: The samples in a batch, over all ranks.
        shuffle: Whether each epoch has a random order of its own.
        seed: Fixes the order and the transforms' randomness.
        order: Replaces the shuffle: `Weighted`, `Mixture`, `ByLength`, `ByChunk`, a list of indices, or a
            pure function of (seed, epoch, step) that returns that global batch's indices.
        shuffle_buffer: For a stream, how many of a rank's samples are shuffled together.
        same_stream: For ranks that all have the same stream: `"share"` gives each sample to one of them,
            `"workers"` makes them a torch dataset's workers, and `"accept"` lets each have all samples.
        transforms: Built-in transforms, `PerSample` functions and functions of a batch, applied in turn.
            Also torchvision's, in the list or as a `Compose`.
        collate_fn: Makes a batch from the list of its samples, as in torch.
        stages: Further `Stage`s after the transforms. Each gets and returns one batch: a dict of arrays, or
            what `collate_fn` made.
        store: A `DataStore` that keeps the samples, or None. `"auto"` keeps those of a built-in file
            reader if they fit in memory.
        device: Where to put the tensors. On a GPU they are ready for the stream that is current in the loop.
        drop_last: Whether to leave out a last batch that is short.
        skip_bad: How many distinct unreadable samples may be left out. Each is named in the log.
        timeout: Seconds after which one call to the reader counts as having raised `TimeoutError`.
        retries: How often a call to the reader that raises is made again, after a pause that doubles.
        workers: How many reads and transforms run at once: one number, or `{"read": n, "transform": m}`.
            With 0, everything runs on the loop's own thread when a batch is asked for, for debugging.
        processes: How many worker processes run your reader, the transforms and `collate_fn`. With `"auto"`
            a dataset that has `__getitem__` gets as many as it needs, and any other reader none.
        memory: The bytes that prefetched batches may take. Each stage may hold one however large it is.
        ranks: The ranks that share each batch; by default all. Also a torch.distributed group, or a
            `DeviceMesh` of one dimension. Each of them must make this loader.
    """

    #: With this, Accelerate's `skip_first_batches` gets as far as the samplers, whose error has the remedy.
    prefetch_factor = None

    def __init__(
        self,
        reader: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        order: ByChunk | ByLength | Mixture | Weighted | ArrayLike | OrderFunction | None = None,
        shuffle_buffer: int = 0,
        same_stream: SameStream = "auto",
        transforms: Iterable[Any] = (),
        collate_fn: Collate | None = None,
        stages: Iterable[Stage | Callable[[Any], Any]] = (),
        store: StoreSetting = "auto",
        device: torch.device | str | int | None = None,
        drop_last: bool = False,
        skip_bad: int = 0,
        timeout: float | None = None,
        retries: int = 0,
        workers: WorkersSetting = "auto",
        processes: int | Literal["auto"] = "auto",
        memory: int = DEFAULT_MEMORY,
        ranks: RanksSetting = None,
        **refused: Never,
    ) -> None:
        refuse_arguments(refused, _ARGUMENTS)
        refuse_data_loader(reader)
        given = {name: value for name, value in locals().items() if name in _ARGUMENTS}
        stages = list(stages)
        group = group_of(shared := as_ranks(ranks))
        group.meet()
        seed, counts = group.mixed(whole_number("seed", seed, 0)), Workers(workers, group.cores)
        options = Options(
            batch_size=whole_number("batch_size", batch_size, 1),
            shuffle=shuffle,
            seed=seed,
            order=order,
            shuffle_buffer=whole_number("shuffle_buffer", shuffle_buffer, 0),
            same_stream=checked_same_stream(same_stream),
            batching=Batching(transforms, seed, collate_fn),
            collate_fn=collate_fn,
            stages=[UserStage(x, collated=collate_fn is not None) for x in as_stages(stages, OWN_STAGES)],
            store=store,
            device=None if device is None else group.own_device(named_device(device)),
            drop_last=bool(drop_last),
            skip_bad=whole_number("skip_bad", skip_bad, 0),
            persistence=persistence_for(timeout, retries, stream=is_stream(reader), inline=counts.inline),
            workers=counts,
            processes="auto"
            if processes == "auto"
            else whole_number('processes, unless "auto",', processes, 0),
            memory=byte_count("memory", memory),
            ranks=shared,
        )
        self._dataset, self._core = reader, Core(reader, options)
        self._given: dict[str, Any] = given | {"transforms": options.batching.transforms, "stages": stages}
        # Until torch.distributed starts, a process that will be one of several ranks may seem to be alone.
        self._given["ranks"] = None if ranks is None or (ranks is world() and shared.size == 1) else shared

    @property
    def dataset(self) -> Any:
        """The reader as it was given, under the name that torch's `DataLoader` has for it."""
        return self._dataset

    @property
    def sampler(self) -> Sampler:
        """For scripts that call `set_epoch` on a `DataLoader`'s. Its length is this rank's samples."""
        return Sampler(self)

    @property
    def batch_sampler(self) -> BatchSampler:
        """The same, with the loader's length."""
        return BatchSampler(self)

    @property
    def batch_size(self) -> int:
        """The samples in a full batch, over all ranks."""
        return self._core.options.batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next loop."""
        return self._core.cursor.next_start.epoch

    @property
    def step(self) -> int:
        """The step at which the next loop begins."""
        return self._core.cursor.next_start.step

    def __len__(self) -> int:
        """The batches in an epoch."""
        if (steps := self._core.steps) is None:
            raise TypeError("a loader over a stream has no length")
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        core = self._joined()
        return refusal(core, sys._getframe(1)) or core.deliveries(None, bare=True)

    def open(self) -> AbstractAsyncContextManager[AsyncIterable[Any]]:
        """Run on the caller's Trio loop: `async with loader.open() as batches: async for batch in batches`.

        Each `async for` is a new epoch. Leaving the block, also by cancellation, stops every stage.
        """
        return self._joined().open()

    def peek(self) -> Any:
        """The batch that the next loop would begin with. The loader does not move."""
        return self._joined().peek()

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop epoch `epoch`. What a state just loaded had done of it is not done again."""
        self._core.cursor.set_epoch(whole_number("epoch", epoch, 0))

    def seek(self, epoch: int, step: int) -> None:
        """Make the next loop begin there. Nothing is read, and loops under way end."""
        self._core.seek(Position(whole_number("epoch", epoch, 0), whole_number("step", step, 0)))

    def indices_at(self, epoch: int, step: int) -> Indices:
        """The samples of that global batch. Nothing is read. Steps count on into the following epochs."""
        return self._core.indices_at(Position(whole_number("epoch", epoch, 0), whole_number("step", step, 0)))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as a small JSON-able dict."""
        return self._core.cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop continue where `state` was taken. Loops under way end, and prefetching too.

        Except with a stream or a function as the order, the state may be of another batch size.
        """
        self._joined().load(state)

    def statistics(self) -> Statistics:
        """A snapshot of every stage's throughput over all loops so far, with the stage that limits it."""
        return self._core.wiring.statistics()

    def close(self) -> None:
        """End every loop, leave the reader and end worker processes. A later loop starts anew."""
        self._core.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same arguments, and its next loop is this one's. It has no runs or statistics."""
        state = dict(vars(self))
        if core := state.pop("_core", None):
            state["_copied"] = self.batch_size, core.cursor.state_for_copy()
        return state

    @cached_property
    def _core(self) -> Core:
        """A copy's is made at its first use, since that takes all ranks, and one of them may copy alone."""
        return self._new_core(*vars(self)["_copied"])

    def _joined(self) -> Core:
        """The core, made anew if torch.distributed has started or ended. All its ranks call this together."""
        old = self._core
        if (
            self._given["ranks"] is None
            and (ranks := world()) != old.ranks
            and ranks.size * old.ranks.size > 1
        ):
            self._core = self._new_core(self.batch_size, old.retire())
        return self._core

    def _new_core(self, batch_size: int, state: Mapping[str, Any] | int) -> Core:
        """One at that state, or at the start of that epoch."""
        core = Loader(self._dataset, batch_size, **self._given)._core
        if isinstance(state, int):
            core.cursor.set_epoch(state)
        else:
            core.load(state)
        return core

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


_ARGUMENTS = tuple(Loader.__init__.__kwdefaults__ or ())


def core_of(loader: Loader) -> Core:
    return loader._joined()
