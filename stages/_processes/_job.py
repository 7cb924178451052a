"""What a worker process can be asked to do, or the loop's own thread in its place."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from .._data._batch import Delivery
from .._data._columns import Indices
from .._data._global_random import READER, STORE, WINDOW_ROWS, keys_of
from .._data._parcel import Parcel
from .._data._random import Words, random_words
from .._data._rows import Rows, is_read_by_batch, read_batch, read_sample, reads_batches, whole_samples
from .._data._torch_views import part_beneath
from .._data._unreadable import blame
from .._fetching._fetcher import name_culprit
from .._fetching._persistence import ONCE, Persistence
from .._views._joins import Concat, Merge
from .._views._view import View, leaves, plan_reads
from .._views._windows import Windows
from ..transforms._batching import Batching, Collate
from ._attempts import Attempts
from ._generators import Generators
from ._reach import Reach, reach_of
from ._shelf import Status

T = TypeVar("T")

#: New generators are looked for after each of the first calls, and then as often as takes little of the time.
_FIRST_CALLS, _WORK_PER_LOOK = 2, 30
#: With more generators than this, a sample is seeded only with those of its own part of the dataset.
_MANY_GENERATORS = 8


@dataclass(frozen=True)
class Recipe:
    reader: Any
    transforms: Sequence[Any]
    collate_fn: Collate | None
    seed: int
    #: The places, among the reader's leaves, of those that workers read.
    read_leaves: Sequence[int]
    persistence: Persistence
    #: Whether neither a `collate_fn` nor a stage of the user's needs the rows after the transforms.
    batches_nested: bool = False

    @property
    def leaves_read(self) -> list[Any]:
        found = leaves(self.reader)
        return [found[place] for place in self.read_leaves]

    def reach(self) -> Reach:
        read = {type(leaf).__name__ + f" {n + 1}" * (n > 0): leaf for n, leaf in enumerate(self.leaves_read)}
        return reach_of({**read, "transforms": self.transforms, "collate_fn": self.collate_fn})


class Job:
    """Its leaves have been entered."""

    def __init__(self, recipe: Recipe, status: Status, reach: Reach) -> None:
        self._reader, self._seed, self._status = recipe.reader, recipe.seed, status
        self._recipe, self.reach, self.generators = recipe, reach, Generators(reach.generators)
        self._calls, self._next_look = 0, 0.0
        #: By the `id` of a part of a dataset, the generators that it reaches.
        self._of_parts: dict[int, list[int]] = {}
        self._batching = Batching(recipe.transforms, recipe.seed, recipe.collate_fn, self.generators.seed)
        self._persistence, self._attempts = recipe.persistence, Attempts(recipe.persistence, status)
        self._leaves, self._batches_nested = leaves(recipe.reader), recipe.batches_nested
        # A user's `read` may pad to the longest row of its call, so its calls must not depend on the parcels.
        self._by_batch = any(is_read_by_batch(leaf) for leaf in self._leaves)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """If that has made a generator, which would be the same in every worker, it is done again."""
        result = getattr(self, method)(*arguments)
        self._calls += 1
        if self._calls > _FIRST_CALLS and time.perf_counter() < self._next_look:
            return result
        began, self.reach = time.perf_counter(), self._recipe.reach()
        self._next_look = began + _WORK_PER_LOOK * (time.perf_counter() - began)
        if not self.generators.add(self.reach.generators):
            return result
        self._of_parts.clear()
        return result if method == "transform" else self.call(method, arguments)  # that changes its rows

    def read(self, parcel: Parcel) -> Parcel:
        for part in parcel.to_read(by_batch=self._by_batch):
            plan = plan_reads(self._reader, part.indices)
            own_keys = keys_of(self._seed, part.epoch, READER, part.positions)
            keys = self._keys_of_reads(self._reader, part.indices, own_keys, part.epoch)
            answers = [self._rows(*read, each) for read, each in zip(plan.reads, keys, strict=True)]
            part.columns, part.form = plan.assemble(iter(answers))
        return parcel

    def transform(self, parcel: Parcel, defer: bool) -> list[Delivery]:
        deliveries = self._batching(parcel, defer=defer)
        for delivery in deliveries if self._batches_nested else ():
            delivery.batch_nested()
        return deliveries

    def read_and_transform(self, parcel: Parcel, defer: bool) -> tuple[list[Delivery], float]:
        """The batches, and the seconds that the transforms took."""
        self.read(parcel)
        started = time.perf_counter()
        return self.transform(parcel, defer), time.perf_counter() - started

    def fetch(self, place: int, indices: Indices) -> Rows:
        """Rows of one leaf for a store. It keeps them for all epochs, so only the index can key them."""
        keys = random_words(keys_of(self._seed, 0, STORE, indices), np.array([place]))
        return self._rows(self._leaves[place], indices, keys)

    def _keys_of_reads(self, reader: Any, indices: Indices, keys: Words, epoch: int) -> Iterator[Words]:
        """The samples' keys for each of the reads that `plan_reads` gives."""
        if not isinstance(reader, View):
            yield keys
            return
        routes = reader.route(indices)
        if isinstance(reader, Concat):
            places = reader.places(indices)
            shares = [keys[places == place] for place in np.unique(places)]
        elif isinstance(reader, Merge):
            shares = [random_words(keys, np.array([place])) for place in range(len(routes))]
        elif isinstance(reader, Windows):  # windows share rows, so a row has no one position
            shares = [keys_of(self._seed, epoch, WINDOW_ROWS, rows) for _, rows in routes]
        else:
            shares = [keys]
        for (part, rows), share in zip(routes, shares, strict=True):
            yield from self._keys_of_reads(part, rows, share, epoch)

    def _rows(self, leaf: Any, indices: Indices, keys: Words) -> Rows:
        if reads_batches(leaf):
            return self._batch(leaf, indices, keys)
        numbers, begin, once = indices.tolist(), self._status.begin, self._persistence == ONCE

        many = len(self.reach.generators) > _MANY_GENERATORS

        def read(row: int) -> Any:
            begin(index := numbers[row])
            try:
                if many:
                    self.generators.seed(keys[row:], self._generators_for(leaf, index))
                if once:
                    return read_sample(leaf, index)
                return self._attempts.repeat(partial(self._seeded, keys[row:], read_sample), leaf, index)
            except Exception as error:
                blame(error, index, type(leaf).__name__)
                raise

        samples = (
            self.generators.each(keys, read) if once and not many else list(map(read, range(len(numbers))))
        )
        begin(Status.NO_SAMPLE)
        return whole_samples(samples)

    def _generators_for(self, dataset: Any, index: int) -> list[int]:
        part, _ = part_beneath(dataset, index)
        if id(part) not in self._of_parts:
            self._of_parts[id(part)] = self.generators.places_of(reach_of({"": part}).generators.values())
        return self._of_parts[id(part)]

    def _batch(self, leaf: Any, indices: Indices, keys: Words) -> Rows:
        self._status.begin(Status.NO_SAMPLE)
        try:
            return self._attempts.repeat(partial(self._seeded, keys, read_batch), leaf, indices)
        except Exception as error:
            # Each halving would take a whole time-out.
            if len(indices) == 1 or not (self._persistence.timeout and isinstance(error, TimeoutError)):
                name_culprit(leaf, indices, error, partial(self._attempts.once, read_batch, leaf))
            raise

    def _seeded(self, keys: Words, read: Callable[[Any, Any], T], leaf: Any, argument: Any) -> T:
        """Each attempt draws the same random numbers."""
        self.generators.seed(keys)
        return read(leaf, argument)
