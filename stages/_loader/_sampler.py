"""What scripts and trainers read of a `DataLoader`'s samplers. The order itself is the loader's own."""

from typing import NoReturn, Protocol

from ._core import Core
from ._indexed import IndexedSource

_NO_INDICES = (
    "a Loader's samplers give no indices, since a DataLoader made from them would lack its transforms, store "
    "and position. To resume, use load_state_dict or seek in place of skip_first_batches, or pass the "
    "Accelerator or Hugging Face Trainer to headrace.trainer.adapt, and call accelerator.skip_first_batches."
)


class _Owner(Protocol):
    @property
    def _core(self) -> Core: ...

    def set_epoch(self, epoch: int) -> None: ...

    def __len__(self) -> int: ...


class Sampler:
    def __init__(self, loader: _Owner) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        """This rank's samples in an epoch."""
        steps, source = len(self._loader), self._loader._core.source
        assert isinstance(source, IndexedSource)
        schedule = source.schedule
        full, last = (
            len(range(schedule.rank, x, schedule.ranks)) for x in map(schedule.size, (0, steps - 1))
        )
        return full * (steps - 1) + last

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> NoReturn:
        raise TypeError(_NO_INDICES)


class BatchSampler(Sampler):
    def __init__(self, loader: _Owner) -> None:
        super().__init__(loader)
        self.sampler = Sampler(loader)

    def __len__(self) -> int:
        return len(self._loader)
