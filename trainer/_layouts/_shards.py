"""Between whole tensors and their shards. A tensor that is not sharded passes through."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ...store._internal import Spread, Stored, rows_held, waiting


def is_shard(value: object) -> bool:
    """Whether it is a `DTensor`, which takes a second to import."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """This rank's values, in the same memory."""
    held: torch.Tensor = tensor.detach().to_local() if is_shard(tensor) else tensor.detach()
    return held


def held_values(tensor: torch.Tensor) -> torch.Tensor:
    """The same as a dense tensor: of a sparse one, its values."""
    tensor = local(tensor)
    if tensor.layout == torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def gathered(tensor: Any) -> torch.Tensor:
    """All ranks' values, on the host. Only this one tensor is ever whole on the device."""
    whole: torch.Tensor = tensor.detach().full_tensor().cpu()
    return whole


def spread(tensor: Any) -> Spread | torch.Tensor:
    """As a checkpoint takes it, without gathering it."""
    from torch.distributed.tensor import Shard

    def own_rows() -> torch.Tensor:
        return local(tensor if _is_by_rows(tensor) else tensor.detach().redistribute(placements=[Shard(0)]))

    if tensor.ndim == 0:
        return gathered(tensor)
    return Spread(tensor.dtype, tensor.shape, tensor.device_mesh.get_group(), own_rows)


def scattered(whole: torch.Tensor | Stored, parameter: Any) -> torch.Tensor:
    """This rank's part of values that belong to `parameter`. Those of another shape are kept whole."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    # Left to torch, it would go to the current GPU, which outside a trainer's calls is not this rank's.
    mesh, device, fits = parameter.device_mesh, local(parameter).device, whole.shape == parameter.shape
    placements = parameter.placements if fits else [Replicate()]
    if isinstance(whole, Stored):
        if fits and _is_by_rows(parameter):
            own = whole.rows(*rows_held(whole.shape[0], mesh.get_local_rank(), mesh.size())).to(device)
            return DTensor.from_local(own, mesh, placements, shape=whole.shape, stride=parameter.stride())
        whole = whole.rows(0, whole.shape[0])
    return distribute_tensor(whole.detach().to(device), mesh, placements, src_data_rank=None)


def _is_by_rows(tensor: Any) -> bool:
    return bool(tensor.placements[0].is_shard(0))


def map_shards(function: Callable[[Any], object], value: Any) -> Any:
    """`value` with each shard in its dicts and lists replaced. A tied weight is worked on once."""
    done: dict[object, object] = {}

    def visit(item: Any) -> Any:
        if is_shard(item):
            held = local(item)
            # An empty shard has no address of its own, so its storage tells the ranks alike what is tied.
            key = held.untyped_storage()._cdata, held.storage_offset(), item.shape
            if key not in done:
                done[key] = function(item)
            return done[key]
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        if isinstance(item, dict):
            copied = item.copy()
            copied.update({name: visit(inner) for name, inner in item.items()})
            return copied
        return item

    return visit(value)


def total_norm(tensors: Sequence[Any], order: float) -> torch.Tensor:
    """The norm of all as one vector, the same on all ranks, with one exchange of a number each."""
    norm = torch.nn.utils.get_total_norm
    shards = [each for each in tensors if is_shard(each)]
    parts = [each.detach() for each in tensors if not is_shard(each)]
    if shards:
        mesh = shards[0].device_mesh
        held = [each for each in map(local, shards) if each.numel()]
        own = norm(held, order).to(local(shards[0]).device, torch.float64).reshape(1)
        each_ranks = [torch.empty_like(own) for _ in range(mesh.size())]
        with waiting("ranks"):
            dist.all_gather(each_ranks, own, mesh.get_group())
        double = any(each.dtype in (torch.float64, torch.complex128) for each in shards)
        parts.append(torch.cat(each_ranks).to(torch.float64 if double else torch.float32))
    return norm(parts, order)
