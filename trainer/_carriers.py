"""What sums a tensor over the ranks: MPI on the host, and torch.distributed on a GPU."""

import atexit
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._team import Team

#: torch.distributed's backend for each kind of device. Other tensors go through MPI.
_BACKENDS = {"cuda": "nccl"}
_LOOPBACK = "127.0.0.1"


class Transfer(NamedTuple):
    """A sum under way."""

    poll: Callable[[], object]
    wait: Callable[[], object]


#: Starts replacing a flat tensor by its sum over the ranks.
Carrier = Callable[[torch.Tensor], Transfer]


def choose_carrier(team: Team, device: torch.device) -> tuple[Carrier, torch.device]:
    """The carrier for gradients on `device`, and where its tensors must lie. All ranks call this together."""
    if device.type in _BACKENDS:
        _join_process_group(team, device)
        return _through_torch, device

    def through_mpi(tensor: torch.Tensor) -> Transfer:
        pending = team.start_sum(tensor.numpy(), "summing gradients")
        return Transfer(pending.test, pending.wait)

    return through_mpi, torch.device("cpu")


def _through_torch(tensor: torch.Tensor) -> Transfer:
    work = dist.all_reduce(tensor, async_op=True)
    return Transfer(work.is_completed, work.wait)


def _join_process_group(team: Team, device: torch.device) -> None:
    ranks = team.ranks
    places = team.meet(
        "starting torch.distributed",
        (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None,
    )
    if all(place is None for place in places):
        store, backend = _store(team), _BACKENDS[device.type]
        bound = device if device.type == "cuda" else None
        dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.size, device_id=bound)
        atexit.register(_leave_process_group)
    elif any(place is None or place[1] != ranks.size for place in places):
        raise RuntimeError(
            f"torch.distributed is running, but not as one group of the trainer's {ranks.size} ranks, so "
            "gradients cannot be summed through it. Start it on all ranks, or leave that to the trainer."
        )


def _store(team: Team) -> Any:
    """Where torch's ranks find each other: a free port of rank 0, open to other hosts only if need be."""
    size, doing = team.ranks.size, "passing on torch.distributed's address"
    connect = dist.TCPStore  # type: ignore[attr-defined]
    if not team.leads:
        host, port = team.meet(doing, ("", 0))[0]
        return connect(host, port, size)
    one_host = team.ranks._host.size == size
    host = _LOOPBACK if one_host else os.environ.get("MASTER_ADDR", socket.gethostname())
    listener = socket.create_server((_LOOPBACK if one_host else "", 0))
    port = listener.getsockname()[1]
    store = connect(host, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach())
    team.meet(doing, (host, port))
    return store


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
