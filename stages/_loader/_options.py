"""A loader's arguments, checked."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import torch

from ...pipeline import Stage
from ...store import Ranks
from .._fetching._persistence import Persistence
from .._fetching._stores import StoreSetting
from .._fetching._workers import Workers
from ..transforms._batching import Batching, Collate

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

RanksSetting: TypeAlias = "Ranks | ProcessGroup | DeviceMesh | None"
SameStream = Literal["auto", "share", "workers", "accept"]


@dataclass(frozen=True)
class Options:
    batch_size: int
    shuffle: bool
    seed: int
    order: Any
    shuffle_buffer: int
    same_stream: SameStream
    batching: Batching
    collate_fn: Collate | None
    stages: list[Stage]
    store: StoreSetting
    device: torch.device | None
    drop_last: bool
    skip_bad: int
    persistence: Persistence
    workers: Workers
    processes: int | Literal["auto"]
    memory: int
    ranks: Ranks

    @property
    def transforms_come_last(self) -> bool:
        return not (self.collate_fn or self.stages)

    def identity(self, samples: int | None, order: str) -> dict[str, Any]:
        """What all ranks, and a state that is loaded, must have alike."""
        return {
            "samples": samples,
            "batch_size": self.batch_size,
            "seed": self.seed,
            "order": order,
            "drop_last": self.drop_last,
        }


def checked_same_stream(given: SameStream) -> SameStream:
    if given not in (known := get_args(SameStream)):
        raise ValueError(f"same_stream={given!r} is unknown. Pass one of {', '.join(map(repr, known))}.")
    return given


def named_device(given: torch.device | str | int) -> torch.device:
    try:
        device = torch.device(given)
    except RuntimeError:
        if not isinstance(given, str):
            raise
        raise ValueError(f"device={given!r} is unknown to torch. Pass 'cuda', 'cuda:N' or 'cpu'.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={given!r} needs a GPU, and torch finds none. Leave out device=.")
    return device
