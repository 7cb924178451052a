"""A loader as another project's trainer gets it: no rank's batch is empty, and each has a receipt."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import torch

from ...stages import Loader
from ...stages._internal import Indices, core_of
from ...store import world

#: For type checkers, the class that a mixin is put before, which is not known until there is a trainer.
Foreign: Any = object


class Receipt(NamedTuple):
    """What is known of a batch that was handed out. Trainers rebuild batches, which loses that."""

    indices: Indices
    epoch: int
    step: int
    global_size: int
    #: What a mean loss is multiplied by, so that the mean over the ranks is that of the global batch.
    weight: float
    last: bool
    #: The loader's state after it, if that was asked for.
    state: dict[str, Any] | None


class Batches:
    """All the loader's ranks make one together. `replicas` is how many shares the trainer expects."""

    #: Whether receipts hold the loader's state.
    keeps_states = False

    def __init__(self, loader: Loader, replicas: int, device: torch.device | None = None) -> None:
        self.loader, self.device = loader, device
        self.core = core = core_of(loader)
        ranks, self.is_stream = core.ranks.size, core.steps is None
        if ranks != replicas and not ranks == 1 < world().size:
            raise ValueError(
                f"the loader shares each batch among {ranks} ranks, and the trainer among {replicas}, so "
                "samples would be missed or repeated. Give the loader the data-parallel group as ranks=."
            )
        if self.is_stream and ranks > 1 and not core.drop_last:
            raise ValueError(
                f"a stream may end with no sample for some of the {ranks} ranks, and this trainer cannot do "
                "without one. Pass drop_last=True, or dataloader_drop_last=True to Hugging Face."
            )
        core.fill_ranks()
        #: Whether a sample's index tells its place in the order.
        self.in_order = self.is_stream or not (core.options.shuffle or core.order is not None)
        #: Those of the batches that the trainer has taken and not finished, oldest first.
        self.receipts: deque[Receipt] = deque()

    def __iter__(self) -> Iterator[Any]:
        ranks = self.core.ranks
        with closing(self.core.deliveries(self.device)) as deliveries:
            for it in deliveries:
                if not it.size:
                    raise RuntimeError(
                        f"skip_bad left rank {ranks.rank} no sample in step {it.step}, and this trainer "
                        f"needs one. Leave out the samples {[x.sample for x in it.skipped]} with subset."
                    )
                weight = it.size * ranks.size / it.global_size
                state = self.loader.state_dict() if self.keeps_states else None
                self.receipts.append(
                    Receipt(it.indices, it.epoch, it.step, it.global_size, weight, it.last, state)
                )
                yield it.batch

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    @property
    def resized(self) -> bool:
        """Whether a resume has changed the batch size, so that a count of steps does not tell the place."""
        return "batch_sizes" in self.loader.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)
