"""Tensors between ranks, as bytes through the host, whatever their type and device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_flatten, tree_unflatten

from ....store import Ranks
from ....store._internal import Pending, group_of, pieces
from ..._team._team import Team

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")


@dataclass(frozen=True)
class Form:
    """What a rank must know of a tensor to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad and torch.is_grad_enabled())

    def empty(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


class Trip(NamedTuple):
    """One tensor's way from a rank to a rank, which may be the same."""

    source: int
    target: int
    branch: int
    form: Form

    def back(self) -> "Trip":
        return self._replace(source=self.target, target=self.source)


def carry(
    team: Team, trips: Sequence[Trip], leaving: dict[Trip, torch.Tensor], doing: str
) -> dict[Trip, torch.Tensor]:
    """The tensors that arrive here, none of which shares memory. All ranks pass the same `trips`."""
    rank, comm = team.ranks.rank, _private_comm(team.ranks)
    arriving, requests, in_transit = {}, [], []
    for trip in trips:
        if trip.source == rank == trip.target:
            arriving[trip] = leaving[trip].detach().clone(memory_format=torch.contiguous_format)
        elif trip.source == rank:
            in_transit.append(_bytes(_on_host(leaving[trip])))
            requests += [comm.Isend(part, trip.target) for part in pieces(in_transit[-1])]
        elif trip.target == rank:
            arriving[trip] = trip.form.empty()
            in_transit.append(_bytes(arriving[trip]))
            requests += [comm.Irecv(part, trip.source) for part in pieces(in_transit[-1])]
    Pending(group_of(team.ranks).meetings, requests, doing, sum(each.nbytes for each in in_transit)).wait()
    return arriving


def from_rank(team: Team, root: int, value: T, doing: str) -> T:
    """The root's value: tensors, and dicts and lists of them. On the other ranks they arrive on the CPU."""
    leads = team.ranks.rank == root
    leaves, structure = tree_flatten(value if leads else None)
    outline = team.meet(doing, tree_unflatten(map(_outlined, leaves), structure))[root]
    forms, structure = tree_flatten(outline)
    for number, form in enumerate(forms):
        if isinstance(form, Form):
            forms[number] = _on_host(leaves[number]) if leads else form.empty()
            group_of(team.ranks).training.start_broadcast(_bytes(forms[number]), doing, root).wait()
            if leads:
                forms[number] = None  # a copy from the GPU need not be kept
    received: T = value if leads else tree_unflatten(forms, structure)
    return received


def _outlined(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return Form.of(leaf) if leaf.layout == torch.strided else leaf.cpu()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu").resolve_conj().resolve_neg().contiguous()


def _bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    # A contiguous tensor of one value may have any stride, which `view` would refuse.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


@cache
def _private_comm(ranks: Ranks) -> "Intracomm":
    """On the group's other communicators, a message between two ranks means that one has ended."""
    everyone = group_of(ranks).meetings.comm
    assert everyone is not None
    comm, request = everyone.Idup()
    group_of(ranks).meetings.ahead_of_next([request], "connecting the sub-grids", 0).wait()
    return comm
