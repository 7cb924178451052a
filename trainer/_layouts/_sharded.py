"""A shard of each weight on each rank, through torch's FSDP2."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ...store._internal import Stored, read_stored
from .._team._carriers import registered_group
from .._team._team import Team
from ._gradients import CoupledSums, Parameters, Sums
from ._layout import Layout
from ._parts import Parts
from ._shards import gathered, is_shard, local, map_shards, scattered, spread

if TYPE_CHECKING:
    from ._sharded_passes import Passes

T = TypeVar("T")

#: The attribute under which a sharded module keeps its `Passes`, for whichever trainer comes next.
_PASSES = "_headrace_passes"


def is_sharded(parts: Parts) -> bool:
    """Whether it is to be, or its module is already."""
    return parts.distribution == "sharded" or any(map(is_shard, parts.module.parameters()))


class Sharded(Layout):
    """Until it is placed on several ranks, the module is an ordinary one, and this acts as a `Layout`."""

    def __init__(self, parts: Parts, team: Team) -> None:
        super().__init__(parts, team)
        self.coupled = team.several

    @property
    def _passes(self) -> "Passes | None":
        return vars(self.parts.module).get(_PASSES)

    def place(self, device: torch.device) -> None:
        shards = self._shards()
        if not (shards or self.team.several):
            super().place(device)
            return
        mesh = _common_mesh(shards, self.team, device) if shards else None
        if self._passes is not None:
            self._passes.reshard()
            return
        self._check_optimizer()
        if mesh is None:
            super().equalise(training=self.parts.optimizer is not None)
        _check_shardable(self.parts.module)
        self._shard(_new_mesh(self.team, device) if mesh is None else mesh)

    def equalise(self, *, training: bool) -> None:
        """Each value lies on one rank, so there is nothing to copy."""
        self.compare(training=training)

    def run(self, passes: Callable[[], T], *, borrowed: bool = False) -> T:
        return passes() if self._passes is None else self._passes.run(self.team, passes)

    def whole_module(self) -> AbstractContextManager[torch.nn.Module]:
        module = self.parts.module
        if self._passes is None and (shards := self._shards()):  # the script's doing
            self._shard(shards[0].device_mesh)
        return nullcontext(module if self._passes is None else self._passes.plain_copy(module))

    def new_sums(self, parameters: Parameters) -> Sums | None:
        self._check_optimizer()
        return CoupledSums({Team(self.team.ranks.alone): parameters}) if self.team.several else None

    def distribution(self, parameter: torch.Tensor) -> str:
        return "sharded"

    def whole(self, parameter: torch.Tensor) -> torch.Tensor:
        """A copy on the host, if it is sharded."""
        return gathered(parameter) if is_shard(parameter) else super().whole(parameter)

    def assign(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        if is_shard(parameter):
            whole = local(scattered(whole.expand(parameter.shape), parameter))
        local(parameter).copy_(whole)

    def replicas(self, parameter: torch.Tensor) -> Team | None:
        return Team(self.team.ranks.alone) if is_shard(parameter) else self.team

    def outline(self) -> dict[str, Any]:
        return dict(
            map_shards(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), super().outline())
        )

    def module_state(self) -> dict[str, Any]:
        state: dict[str, Any] = map_shards(gathered, super().module_state())
        return state

    def load_module_state(self, state: Mapping[str, Any]) -> None:
        held = self.parts.module.state_dict()
        firsts = self.parts.first_names()
        own: dict[str, Any] = {}
        for name, value in state.items():
            if (first := firsts.get(name)) in own and state[first] is value:
                own[name] = own[first]
            else:
                own[name] = scattered(value, held[name]) if is_shard(held.get(name)) else value
        super().load_module_state(own)

    def optimizer_state(self) -> dict[str, Any] | None:
        state: dict[str, Any] | None = map_shards(gathered, super().optimizer_state())
        return state

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        owners = self.keyed(state)
        held = {number: _state_for(owners.get(number), values) for number, values in state["state"].items()}
        super().load_optimizer_state(state | {"state": held})

    def states_to_save(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        module = super().module_state()
        parameters = {name: module[name] for name in self.parts.first_names() if name in module}
        module.update(map_shards(spread, parameters))
        return map_shards(gathered, module), map_shards(spread, super().optimizer_state())

    def saveable_so_far(self) -> dict[str, Any]:
        return dict(map_shards(local, super().saveable_so_far()))

    def _shard(self, mesh: Any) -> None:
        """FSDP replaces the parameters, so the optimizer is given the new ones."""
        from ._sharded_passes import Passes

        module, optimizer = self.parts.module, self.parts.optimizer
        state = super().optimizer_state() if optimizer is not None and optimizer.state else None
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        vars(module)[_PASSES] = Passes(module, mesh)
        shards = dict(module.named_parameters())
        for group in self.parts.groups:
            group["params"][:] = [shards[names[id(each)]] for each in group["params"]]
        if state is not None:
            self.load_optimizer_state(state)

    def _shards(self) -> list[Any]:
        return [each for each in self.parts.module.parameters() if is_shard(each)]

    def _check_optimizer(self) -> None:
        own = set(map(id, self.parts.module.parameters()))
        if self.team.several and (strays := [each for each in self.parts.optimized if id(each) not in own]):
            raise ValueError(
                f"The optimizer of {self.parts.name!r} holds a parameter of shape {tuple(strays[0].shape)} "
                "that its sharded module does not, so that gradient would not be summed over the ranks. Make "
                "it part of the module. If you call fully_shard yourself, make the optimizer afterwards."
            )


def _state_for(parameter: torch.Tensor | None, state: Any) -> Any:
    """An optimizer's state for one parameter, laid out like it. Counts of steps stay as they are."""
    if isinstance(state, dict):
        return {key: _state_for(parameter, value) for key, value in state.items()}
    whole = isinstance(state, torch.Tensor | Stored) and state.ndim > 0 and not is_shard(state)
    # A count is read in its turn, while its chunk is at hand.
    return scattered(state, parameter) if whole and is_shard(parameter) else read_stored(state)


def _new_mesh(team: Team, device: torch.device) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    group = registered_group(team, device)
    team.group.follow(group)
    return DeviceMesh.from_group(group, device.type)


def _common_mesh(shards: list[Any], team: Team, device: torch.device) -> Any:
    for mesh in {each.device_mesh for each in shards}:
        if (mesh.shape, mesh.device_type) != ((team.ranks.size,), device.type):
            raise ValueError(
                f"The module is sharded over a {mesh.device_type} mesh of shape {mesh.shape}, but this "
                f"trainer needs a {device.type} mesh of shape {(team.ranks.size,)}. To use the weights on "
                "other ranks, make a new module and restore them from a checkpoint."
            )
    return shards[0].device_mesh


def _check_shardable(module: torch.nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(
                f"{name!r} has no dimensions, so it cannot be sharded. Give it the shape (1,), or pass "
                "distribution='replicated'."
            )
    for name, part in module.named_modules():
        if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) and part.sparse:
            raise ValueError(
                f"{name or 'The module'!r} has sparse gradients, which cannot be sharded. Pass it "
                "sparse=False, or pass the model distribution='replicated'."
            )
