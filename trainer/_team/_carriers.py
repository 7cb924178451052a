"""What sums a tensor over the ranks: MPI on the host, and torch.distributed on a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...store._internal import waiting
from ._process_groups import summing_group
from ._team import Team

#: torch.distributed's backend for each kind of device. Other tensors go through MPI.
_BACKENDS = {"cuda": "nccl"}


class Transfer(NamedTuple):
    """A sum under way."""

    poll: Callable[[], object]
    wait: Callable[[], object]


#: Starts replacing a flat tensor by its sum over the ranks.
Carrier = Callable[[torch.Tensor], Transfer]


def choose_carrier(team: Team, device: torch.device) -> tuple[Carrier, torch.device]:
    """The carrier for gradients on `device`, and where its tensors must lie.

    The team's ranks call this together. The job's other ranks have no part in it.
    """

    def through_mpi(tensor: torch.Tensor) -> Transfer:
        pending = team.start_sum(tensor.numpy(), "summing gradients")
        return Transfer(pending.test, pending.wait)

    if device.type not in _BACKENDS:
        return through_mpi, torch.device("cpu")
    group = summing_group(team, _BACKENDS[device.type])

    def through_torch(tensor: torch.Tensor) -> Transfer:
        work = group.allreduce([tensor])
        return Transfer(work.is_completed, waiting("ranks")(work.wait))

    return through_torch, device
