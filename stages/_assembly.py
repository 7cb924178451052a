"""A loader's stages, from the read to the last transform."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from ..pipeline import Stage
from ..pipeline._stage import OpenedStage, altered
from ..store import Ranks
from ..store._samples._registry import Lease
from ._batch_stages import Transforming
from ._pace import Pace
from ._read_stage import Gathering, reading
from ._rows import gives_plain_rows
from ._schedule import Schedule
from ._skipping import Skipping
from ._skips_agreed import SkipsAgreed
from ._view import leaves
from ._workers import Workers

#: A reply takes some milliseconds when the other rank is busy computing.
_PARCELS_ASKED_AHEAD = 4


class Assembly:
    """All ranks make one together."""

    def __init__(
        self,
        reader: Any,
        leases: Mapping[int, Lease],
        transform: Transforming,
        workers: Workers,
        pace: Pace,
        schedule: Schedule,
        ranks: Ranks,
        skip_bad: int,
    ) -> None:
        exchanges = any(lease.cache.exchanges for lease in leases.values())
        parcels = max(workers.parcels(leaf, schedule.share) for leaf in leaves(reader))
        self._skipping = None
        if not skip_bad:
            read = OpenedStage(partial(reading, reader, leases, workers, pace, exchanges), "read", parcels)
            work = transform.work(plain_rows=all(map(gives_plain_rows, leaves(reader))))
            rest = [Stage(work, name="transform", workers=workers.transform)]
            if exchanges:
                rest.insert(0, _exchange(Gathering.complete))
        else:
            # Which sample is at fault shows only by reading again, so the read includes the store's exchange.
            whole = partial(reading, reader, leases, workers, pace, False)
            self._skipping = skipping = Skipping(skip_bad, len(reader), whole, transform, workers.transform)
            read = OpenedStage(skipping.reading, "read", parcels + exchanges * _PARCELS_ASKED_AHEAD)
            rest = [OpenedStage(skipping.transforming, "transform", workers.transform)]
            if ranks.size > 1:
                rest.append(
                    _exchange(SkipsAgreed(ranks, lambda at: skipping.try_out(schedule.parcel(at, 1))))
                )
        self.stages = [altered(read, _starts_singly=workers.automatic), *rest]

    def remember_skipped(self, indices: Iterable[int]) -> None:
        if self._skipping is not None:
            self._skipping.remember(indices)


def _exchange(work: Any) -> Stage:
    return Stage(work, name="exchange", workers=_PARCELS_ASKED_AHEAD, capacity=0)
