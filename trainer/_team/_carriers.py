"""What carries tensors between a team's ranks: the engine on the host, and NCCL between GPUs.

A team may be only some of the job's ranks. They call these functions together, and the others have no part.
"""

import atexit
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...store import Ranks, world
from ...store._internal import PATIENCE, connect_to_store, ignore_default_group, serve_store, waiting
from ._team import Team

#: torch.distributed's backend for each kind of device. Other tensors go through the engine.
_BACKENDS = {"cuda": "nccl"}

_LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

#: The job's ranks, as `world()` numbers them.
_Members = tuple[int, ...]

#: The members of each default group that was started here.
_started: dict[Any, _Members] = {}
#: Parts of a default group, by that group and their members.
_parts: dict[tuple[Any, _Members], Any] = {}
#: Groups that torch's default group knows nothing of, by their backend and members.
_apart: dict[tuple[str, _Members], Any] = {}
_told_of_sharing: set[Ranks] = set()


class Transfer(NamedTuple):
    """A sum under way."""

    poll: Callable[[], object]
    wait: Callable[[], object]


#: Starts replacing a flat tensor by its sum over the ranks.
Carrier = Callable[[torch.Tensor], Transfer]


def choose_carrier(team: Team, device: torch.device) -> tuple[Carrier, torch.device]:
    """The carrier for gradients on `device`, and where its tensors must lie."""

    def through_engine(tensor: torch.Tensor) -> Transfer:
        pending = team.start_sum(tensor.numpy(), "summing gradients")
        return Transfer(pending.test, pending.wait)

    if device.type not in _BACKENDS or _shares_gpus(team, device):
        return through_engine, torch.device("cpu")
    group = _summing_group(team, _BACKENDS[device.type])
    team.group.follow(group)

    def through_torch(tensor: torch.Tensor) -> Transfer:
        work = group.allreduce([tensor])
        return Transfer(work.is_completed, waiting("ranks")(work.wait))

    return through_torch, device


def _shares_gpus(team: Team, device: torch.device) -> bool:
    """NCCL refuses two ranks on one GPU."""
    own = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else team.ranks.rank
    if (gpus := len(set(team.meet("counting GPUs", own)))) == team.ranks.size:
        return False
    if team.ranks not in _told_of_sharing:
        _told_of_sharing.add(team.ranks)
        team.log(
            logging.WARNING,
            "%d ranks share %d GPU%s, so their tensors travel through the host's memory, which is slower "
            "than NCCL. For full speed, start one rank for each GPU.",
            *(team.ranks.size, gpus, "s" * (gpus > 1)),
        )
    return True


def _summing_group(team: Team, backend: str) -> Any:
    """Something with torch's `allreduce` over the team. For the whole job, that is the default group."""
    members, defaults = _survey(team)
    if len(members) == world().size and not any(defaults):
        return _start_default(team, backend, members)
    # The script's own may be of gloo, or end the job after ten minutes' wait.
    if all(default == members for default in defaults) and dist.group.WORLD in _started:
        return dist.group.WORLD
    if (backend, members) not in _apart:
        kind = getattr(dist, {"nccl": "ProcessGroupNCCL", "gloo": "ProcessGroupGloo"}[backend])
        with _listening_nearby(team):
            _apart[backend, members] = kind(_store(team), team.ranks.rank, team.ranks.size, PATIENCE)
        atexit.register(_apart[backend, members].shutdown)
    return _apart[backend, members]


def registered_group(team: Team, device: torch.device) -> Any:
    """The team as torch's default group or a part of it, which is what a `DeviceMesh` needs."""
    backend = "nccl" if device.type == "cuda" and not _shares_gpus(team, device) else "gloo"
    members, defaults = _survey(team)
    if not any(defaults):
        return _start_default(team, backend, members)
    if all(default == members for default in defaults):
        return dist.group.WORLD
    if any(default != defaults[0] or not set(members) <= set(default) for default in defaults):
        raise RuntimeError(
            f"torch.distributed is running, but in no group that has all the trainer's {len(members)} ranks, "
            "so a model cannot be sharded over them. Call torch.distributed.destroy_process_group() when the "
            "models that were sharded over other ranks are done with."
        )
    key = dist.group.WORLD, members
    if key not in _parts:
        # torch names the group by this number, and ranks that disagreed would wait for each other forever.
        team.agree("sharding", {"the number of torch's process groups": sum(k[0] is key[0] for k in _parts)})
        places = team.meet("sharding", dist.get_rank())
        with _listening_nearby(team):
            _parts[key] = dist.new_group(places, PATIENCE, backend, use_local_synchronization=True)
    return _parts[key]


def _survey(team: Team) -> tuple[_Members, list[_Members]]:
    """The team's members, and the members of each one's default group."""
    default: _Members = ()
    if dist.is_initialized():
        # One that the script has started is the whole job's or, if it is smaller, taken to be the team's.
        spans_job = dist.get_world_size() == world().size
        default = _started.get(dist.group.WORLD, tuple(range(world().size)) if spans_job else ())
    own = world().rank, default, dist.get_world_size() if dist.is_initialized() else 0
    found = team.meet("starting torch.distributed", own)
    members = tuple(rank for rank, _, _ in found)
    return members, [
        default or (members if size == len(members) else (rank,) * bool(size))
        for rank, default, size in found
    ]


def _start_default(team: Team, backend: str, members: _Members) -> Any:
    with _listening_nearby(team):
        rank, size = team.ranks.rank, team.ranks.size
        dist.init_process_group(backend, store=_store(team), rank=rank, world_size=size, timeout=PATIENCE)
    ignore_default_group()
    _started[dist.group.WORLD] = members
    atexit.register(_leave_default)
    return dist.group.WORLD


def _leave_default() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _on_one_host(team: Team) -> bool:
    return team.group.host.size == team.ranks.size


@contextmanager
def _listening_nearby(team: Team) -> Iterator[None]:
    """Keep the backends' own sockets on loopback if that will do, unless the user has named an interface."""
    if world().local_size == world().size:  # NCCL reads this once, for all the groups of the process
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
    if "GLOO_SOCKET_IFNAME" in os.environ or not _on_one_host(team):
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK_INTERFACE
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]


def _store(team: Team) -> Any:
    """Where torch's ranks find each other: a free port of rank 0, open to other hosts only if need be."""
    own = None
    if team.leads:
        engine = team.group.job.engine
        address = _LOOPBACK if _on_one_host(team) else engine.address if engine else None
        own = address or _own_name(), serve_store(address).port
    store = connect_to_store(*team.meet("passing on torch.distributed's address", own)[0] or ())
    store.set_timeout(PATIENCE)
    return store


def _own_name() -> str:
    """`MASTER_ADDR` names the host of the job's first rank, which leads only one of its groups."""
    return (os.environ.get("MASTER_ADDR") if world().rank == 0 else None) or socket.gethostname()
