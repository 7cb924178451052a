"""The stages after the read: the transforms, and the user's own."""

import time
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ...pipeline import Stage
from ...pipeline._internal import size_of
from .._data._batch import Delivery, Shipment
from .._data._encoded import Undecodable, is_encoded
from .._data._global_random import COLLATE, keys_of, seed_globals, seeds_of
from .._data._parcel import Convoy, Parcel
from .._data._rows import Rows
from .._data._tensors import to_samples, without_rows
from .._data._unreadable import with_its_sample
from .._fetching._pace import Pace
from ..transforms._chain import Chain
from ..transforms._functions import adopt

Collate = Callable[[list[Any]], Any]


class Batching:
    """Cuts a parcel into batches, each a dict of arrays or what `collate_fn` made of its samples.

    With `seeds_globals`, the global random generators are seeded before each call of the user's code.
    """

    def __init__(
        self,
        transforms: Iterable[Any],
        seed: int,
        collate_fn: Collate | None,
        *,
        seeds_globals: bool = False,
    ) -> None:
        self._chain = Chain(transforms, seed, ragged=collate_fn is not None, seeds_globals=seeds_globals)
        self.transforms = self._chain.transforms
        self._collate_fn, self._seed, self._seeds_globals = collate_fn, seed, seeds_globals
        self.only_cuts = not (self._chain or collate_fn)

    def __call__(self, convoy: Convoy, *, defer: bool) -> Shipment:
        parcels = convoy.joined() if self._chain else convoy.parts
        deliveries = [self._delivery(batch) for parcel in parcels for batch in self._batches(parcel, defer)]
        return Shipment(deliveries, convoy.describe())

    def _batches(self, parcel: Parcel, defer: bool) -> list[Parcel]:
        if not parcel.columns:  # a rank whose stream has never given a sample
            return [parcel]
        if self._chain or any(map(is_encoded, parcel.columns.values())):
            parcel.columns, parcel.form = Rows(parcel.columns, parcel.form).by_field()
            try:
                return self._chain(parcel, defer=defer)
            except Undecodable as error:
                raise with_its_sample(error, parcel.columns, parcel.indices) from None
        batches = parcel.split()
        if not self._collate_fn:
            for batch in batches:
                batch.columns, batch.form = Rows(batch.columns, batch.form).stacked()
        return batches

    def _delivery(self, parcel: Parcel) -> Delivery:
        batch: Any = parcel.columns
        if self._collate_fn and parcel.columns:
            if self._seeds_globals:
                seed_globals(seeds_of(keys_of(self._seed, parcel.epoch, COLLATE, parcel.positions[:1]))[0])
            try:
                batch = self._collate_fn(to_samples(parcel.columns, parcel.form))
            except Exception as error:
                error.add_note(f"in collate_fn, on {parcel.describe()}")
                raise
        delivery = Delivery.of(parcel, without_rows(batch) if parcel.stand_ins[0] else batch)
        delivery.nbytes = size_of(delivery.batch)
        return delivery


class Transforming:
    """The transform stage's work."""

    def __init__(self, batching: Batching, pace: Pace) -> None:
        self.batching = batching
        self._pace = pace
        #: Whether to leave arithmetic for the device. A batch says what it owes, so this may change any time.
        self.defers = False
        #: Where set, this does the batching in another process, and says how many seconds that took there.
        self.elsewhere: Callable[[Convoy, bool], tuple[Shipment, float]] | None = None

    def __call__(self, convoy: Convoy) -> Shipment:
        shipment, seconds = (self.elsewhere or self._here)(convoy, self.defers)
        self._pace.observe("transform", len(shipment.deliveries), seconds, shipment.measure()[1])
        return shipment

    def work(self, *, plain_rows: bool) -> Callable[[Convoy], Any]:
        """The stage's work. Merely cutting arrays into batches takes less time than a hop to a thread."""

        async def on_loop(convoy: Convoy) -> Shipment:
            return self(convoy)

        return on_loop if plain_rows and self.batching.only_cuts else self

    def _here(self, convoy: Convoy, defer: bool) -> tuple[Shipment, float]:
        started = time.perf_counter()
        return self.batching(convoy, defer=defer), time.perf_counter() - started


class BatchStage(Stage):
    """A user's stage, whose work takes one batch, in a pipeline that carries shipments."""

    def __init__(self, stage: Stage, *, collated: bool) -> None:
        vars(self).update(vars(stage))
        self._collated = collated

    def _argument(self, item: Shipment) -> Any:
        (delivery,) = item.deliveries
        if self.retries:  # a retry must not see what a failed call changed
            return deepcopy(delivery.batch)
        return delivery.batch if self._collated else dict(delivery.batch)

    def _result(self, item: Shipment, returned: Any) -> Shipment:
        if returned is None or not (self._collated or isinstance(returned, Mapping)):
            raise TypeError(f"the stage {self.name!r} returned {type(returned).__name__}, not the batch")
        if not self._collated:
            given = item.deliveries[0].batch
            returned = {
                name: x if isinstance(x, list) else adopt(x, given.get(name)) for name, x in returned.items()
            }
        delivery = replace(item.deliveries[0], batch=returned, nbytes=size_of(returned))
        return Shipment([delivery], item.description)
