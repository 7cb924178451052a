"""From a parcel that has been read to its batches: the transforms, then the cuts and `collate_fn`."""

from collections.abc import Callable, Iterable
from typing import Any

from ...pipeline._internal import size_of
from .._data._batch import Delivery
from .._data._encoded import Undecodable, is_encoded
from .._data._global_random import COLLATE, Seeder, keys_of
from .._data._parcel import Parcel
from .._data._rows import Rows
from .._data._tensors import to_samples, without_rows
from .._data._turn import turn
from .._data._unreadable import with_its_sample
from ._chain import Chain

Collate = Callable[[list[Any]], Any]


class Batching:
    """Cuts a parcel into batches, each a dict of arrays or what `collate_fn` made of its samples.

    With a `seeder`, the user's generators are seeded before each call of their code.
    """

    def __init__(
        self,
        transforms: Iterable[Any],
        seed: int,
        collate_fn: Collate | None,
        seeder: Seeder | None = None,
    ) -> None:
        self._chain = Chain(transforms, seed, ragged=collate_fn is not None, seeder=seeder)
        self.transforms = self._chain.transforms
        self._collate_fn, self._seed, self._seeder = collate_fn, seed, seeder
        self.only_cuts = not (self._chain or collate_fn)
        self.runs_users_code = bool(collate_fn) or self._chain.runs_users_code
        self.needs_seeder, self.moves_at_random = self._chain.needs_seeder, self._chain.moves_at_random

    def __call__(self, parcel: Parcel, *, defer: bool) -> list[Delivery]:
        """With `defer`, arithmetic at the end of the transforms is left for the device."""
        parts = parcel.joined() if self._chain else parcel.parts or [parcel]
        return [self._delivery(batch) for part in parts for batch in self._batches(part, defer)]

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
            if self._seeder:
                self._seeder(keys_of(self._seed, parcel.epoch, COLLATE, parcel.positions[:1]))
            try:
                samples = to_samples(parcel.columns, parcel.form)
                with turn(self._collate_fn):
                    batch = self._collate_fn(samples)
            except Exception as error:
                error.add_note(f"in collate_fn, on {parcel.describe()}")
                raise
        delivery = Delivery.of(parcel, without_rows(batch, parcel.form) if parcel.stand_ins[0] else batch)
        delivery.nbytes = size_of(delivery.batch)
        return delivery
