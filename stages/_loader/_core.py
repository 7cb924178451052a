"""The inside of a `Loader`, as the trainer uses it."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
import trio

from ...pipeline._internal import background
from .._data._batch import Delivery
from .._data._columns import Columns
from .._data._encoded import all_decoded
from .._data._parcel import Parcel
from .._fetching._pace import Pace
from .._fetching._stage import reading
from ._indexed import ReaderSupply
from ._loader import Loader


class Core:
    def __init__(self, loader: Loader) -> None:
        self._loader, options = loader, loader._options
        self.reader: Any = loader._reader
        #: The batches in an epoch. None for a stream.
        self.steps = loader._steps
        self.ranks, self.seed = options.ranks, options.seed
        self.order, self.drop_last = options.order, options.drop_last

    def deliveries(self, device: torch.device | None) -> Generator[Delivery, None, None]:
        """One epoch, or the rest of one. `device` is for a loader that was given none."""
        return self._loader._deliveries(device)

    @property
    def next_is_ready(self) -> bool:
        """Whether the loop over `deliveries` would get its next batch without waiting."""
        return self._loader._next_is_ready

    def rest(self) -> None:
        """Leave nothing prefetching. Worker processes stay."""
        self._loader._rest()

    def read_singly(self, samples: Sequence[int], seconds: float) -> dict[int, Columns]:
        """Those of `samples` that can be read within `seconds`, each as one decoded row, untransformed."""
        supply, options = self._loader._supply, self._loader._options
        found: dict[int, Columns] = {}

        async def read_all(supply: ReaderSupply) -> None:
            pace = Pace(grouping=False, memory=options.pace.memory)
            with trio.move_on_after(seconds):
                for sample in samples:
                    one = np.array([sample], np.int64)
                    try:
                        async with reading(self.reader, supply.leases, options.workers, pace, False) as read:
                            convoy = await read(Parcel(0, 0, [0, 1], [1], [False], one, one))
                        found[sample] = await trio.to_thread.run_sync(all_decoded, convoy.parts[0].columns)
                    except Exception:
                        continue

        background.run(read_all, supply)
        return found


def core_of(loader: Loader) -> Core:
    return Core(loader)
