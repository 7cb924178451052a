"""A module under FSDP2, and keeping the ranks' passes through it in step. Importing this takes a second."""

import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial, wraps
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from ...stages._internal import map_tensors
from .._team._team import Team
from ._shards import gathered, is_shard

T = TypeVar("T")

_HOOKS = {name for name in vars(nn.Module()) if name.endswith("_hooks")}

_USED_AS_SHARD = (
    "step has used a sharded weight outside a call of the block that holds it, where each rank has only its "
    "own part. Use the weight in that block's forward, or call the block; for a penalty, pass Model l2=."
)
_DIFFERENT_BLOCKS = (
    "The ranks call different blocks of a sharded module: this one {}. They gather each block's weights "
    "together, so step must call the same blocks in the same order on each, whatever its samples."
)
_DIFFERENT_WEIGHTS = (
    "The loss of a sharded module depends on different weights on different ranks, so their gradients cannot "
    "be summed. Freeze the same weights on each, and multiply an unwanted term by zero."
)

#: A smaller block is left to the one around it, since gathering it would cost more time than it saves memory.
_UNIT_BYTES = 2**20
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class _Root(nn.Module):
    """FSDP gathers weights around a call. This call is the whole step, which may then use any submodule."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.running = False
        #: The function, if any, that the script had put in place of the class's `forward`.
        self.scripts_forward = vars(module).get("forward")

    def forward(self, passes: Callable[[], T]) -> T:
        self.running = True
        try:
            return passes()
        finally:
            self.running = False

    def cover_plain_calls(self) -> None:
        """Let the script call the module, too."""
        plain = self.module.forward

        @wraps(plain)
        def forward(*arguments: Any, **named: Any) -> Any:
            return plain(*arguments, **named) if self.running else self(partial(plain, *arguments, **named))

        self.module.forward = forward


class Passes:
    """Shards a module when it is made, and stays with it. What is sharded already remains so."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh) -> None:
        #: The ranks, while they run a step.
        self._team: Team | None = None
        #: The name of each gathered weight, by its `id`.
        self._names: dict[int, str] = {}
        self._root: Any = module if isinstance(module, FSDPModule) else _shard(module, mesh)
        self._units: list[Any] = [part for part in self._root.modules() if isinstance(part, FSDPModule)]
        # Otherwise the root would hold whole weights between passes, which no optimizer knows.
        self._units[0].set_reshard_after_forward(True, recurse=False)
        self._paths = {part: name for name, part in module.named_modules()} | {self._root: ""}
        for unit in self._units:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.register_forward_pre_hook(self._before_gathering, prepend=True)
            unit.register_forward_pre_hook(self._after_gathering)

    def run(self, team: Team, passes: Callable[[], T]) -> T:
        """Ranks that take different paths would hang in FSDP, or sum one weight's gradient with another's."""
        self._team = team
        try:
            result: T = self._root(passes) if isinstance(self._root, _Root) else passes()
            self._check_result(result)
        except BaseException as error:
            if "DTensor" in str(error):
                error.add_note(_USED_AS_SHARD)
            if hasattr(self._root, "reset_iter_state"):  # since torch 2.13
                self._root.reset_iter_state()
            raise
        finally:
            self._team = None
        if not torch.is_grad_enabled():
            self.reshard()
        return result

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def plain_copy(self, module: nn.Module) -> nn.Module:
        """The module as it would be had it never been sharded, on the host."""
        copies: dict[int, Any] = {}
        for each in module.parameters():
            copies[id(each)] = nn.Parameter(gathered(each), each.requires_grad)
        for part in module.modules():
            # FSDP has given a unit a class of its own, which refuses to be copied.
            kind = type(part).__bases__[-1] if isinstance(part, FSDPModule) else type(part)
            copies[id(part)] = object.__new__(kind)
        for part in module.modules():
            attributes = _without_fsdp(vars(part))
            if part is module and isinstance(self._root, _Root):
                attributes["forward"] = self._root.scripts_forward
                if attributes["forward"] is None:
                    del attributes["forward"]
            vars(copies[id(part)]).update(deepcopy(attributes, copies))
        plain: nn.Module = copies[id(module)]
        return plain.cpu()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_gathering(self, unit: nn.Module, arguments: object) -> None:
        name = self._paths[unit]
        if not self._all_have(f"block {name}"):
            raise RuntimeError(_DIFFERENT_BLOCKS.format(f"calls {name or 'the module'!r}"))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_gathering(self, unit: nn.Module, arguments: object) -> None:
        self._names |= {
            id(x): name for name, x in unit.named_parameters(self._paths[unit]) if not is_shard(x)
        }

    def _check_result(self, result: Any) -> None:
        if not self._all_have("the end"):
            raise RuntimeError(_DIFFERENT_BLOCKS.format("has ended its step"))
        if any(map(is_shard, _tensors(result))):
            raise RuntimeError(_USED_AS_SHARD)
        if torch.is_grad_enabled():
            loss = result.get("loss", result) if isinstance(result, Mapping) else result
            leaves = list(_leaves(_tensors(loss)))
            if any(map(is_shard, leaves)):
                raise RuntimeError(_USED_AS_SHARD)
            if not self._all_have(repr(sorted(self._names[id(x)] for x in leaves if id(x) in self._names))):
                raise RuntimeError(_DIFFERENT_WEIGHTS)

    def _all_have(self, text: str) -> bool:
        """Numbers are equal if their variance is zero. With 24 bits each, the sums fit for 32,768 ranks."""
        if self._team is None or not self._team.several:
            return True
        number = zlib.crc32(text.encode()) >> 8
        sums = np.array([number, number**2], np.int64)
        self._team.start_sum(sums, "running a sharded module").wait()
        total, squares = sums.tolist()
        return bool(total**2 == squares * self._team.ranks.size)


def _shard(module: nn.Module, mesh: DeviceMesh) -> _Root:
    by_script = any(isinstance(part, FSDPModule) for part in module.modules())
    for parameter in module.parameters():
        if not is_shard(parameter):
            parameter.data = parameter.data.contiguous()
    root = _Root(module)
    # Each unit goes to the device and is cut up before the next, so the whole module is never there.
    for unit in [*([] if by_script else choose_units(module)), root]:
        unit.register_forward_hook(_without_views)
        fully_shard(unit, mesh=mesh)
    root.cover_plain_calls()
    return root


def _without_fsdp(attributes: dict[str, Any]) -> dict[str, Any]:
    def was_added(hook: Any) -> bool:
        origin = getattr(getattr(hook, "hook", hook), "__module__", None) or ""  # torch wraps some hooks
        return origin == __name__ or origin.startswith("torch.distributed.fsdp")

    return {
        name: OrderedDict(x for x in value.items() if not was_added(x[1])) if name in _HOOKS else value
        for name, value in attributes.items()
        if not (name.startswith("__composable_api") or isinstance(value, Passes))
    }


def _without_views(unit: nn.Module, arguments: object, output: Any) -> Any:
    """FSDP's hook on an output that is a view is lost if a later layer works in place."""

    def is_view(tensor: torch.Tensor) -> bool:
        return tensor.requires_grad and tensor._base is not None

    if not any(map(is_view, _tensors(output))):
        return output
    return map_tensors(lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _leaves(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The tensors that a backward pass from these would give a gradient."""
    waiting: list[Any] = [each.grad_fn for each in tensors]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def choose_units(module: nn.Module) -> list[nn.Module]:
    """The large members of containers, inner ones first. The weights in none of them are the root's."""
    uses = _uses(module)
    places = Counter(part for _, part in module.named_modules(remove_duplicate=False))
    taken: set[int] = set()
    units = []
    for block in dict.fromkeys(_members(module)):
        size = sum(each.nbytes for each in block.parameters() if id(each) not in taken)
        # A weight that is tied to one outside the block has to be there while either place runs.
        closed = all(count * places[block] == uses[key] for key, count in _uses(block).items())
        if size >= _UNIT_BYTES and closed and type(block).forward is not nn.Module.forward:
            units.append(block)
            taken.update(map(id, block.parameters()))
    return units


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _members(child)
        if isinstance(module, _CONTAINERS):
            yield child


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))
