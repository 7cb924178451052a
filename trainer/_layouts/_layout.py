"""A whole copy of the model on each rank, and what other layouts override."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy

from ...store._internal import read_stored
from .._metrics._values import Term
from .._team._team import Team
from ._gradients import GradientSums, Parameters, Sums
from ._optimizers import load_in_place
from ._parts import Parts
from ._replicas import Buffers, copy_optimizer_state
from ._shards import total_norm

T = TypeVar("T")


class Layout:
    """Values go in and come out whole, as one process would hold them, so they fit every other layout.

    Those that go in may be `Stored`, so that a layout reads only what this rank needs.
    Where a layout is `coupled`, all ranks call each method together.
    """

    #: Whether the forward and backward passes communicate. Then each rank runs `step` for every batch, on
    #: another's samples at zero weight if it has none, and `Sums` are given the weights of all ranks.
    coupled = False

    def __init__(self, parts: Parts, team: Team) -> None:
        self.parts = parts
        self.team = team

    def place(self, device: torch.device) -> None:
        """Put the module and its optimizer's state where they belong. It may be there already."""
        module, optimizer = self.parts.module, self.parts.optimizer
        before = [parameter.device for parameter in module.parameters()]
        module.to(device)
        moved = before != [parameter.device for parameter in module.parameters()]
        if moved and optimizer is not None and optimizer.state:
            # Loading puts each tensor of the state where this optimizer wants it, given its parameter.
            self.load_optimizer_state(optimizer.state_dict())

    def compare(self, *, training: bool, more: Mapping[str, Any] | None = None) -> None:
        """Refuse models that differ between the ranks in more than their values."""
        if self.team.several:
            facts = self.parts.describe(self.shape, training=training)
            self.team.agree("comparing their models", {**facts, **(more or {})})

    def equalise(self, *, training: bool) -> None:
        """Give all copies of a weight the same values, and for training the same optimizer state."""
        self.compare(training=training)
        if self.team.several:
            for parameter in self.parts.parameters(training=training).values():
                self.team.copy_from_leader(parameter, "copying rank 0's parameters")
            if training and self.parts.optimizer is not None:
                copy_optimizer_state(self.team, self.parts.optimizer)

    def run(self, passes: Callable[[], T], *, borrowed: bool = False) -> T:
        """Run a step function, which may use any of the module's weights, on own or `borrowed` samples."""
        return passes()

    def tied(self, loss: Term) -> Term:
        """If `coupled`: the step's loss, such that its backward pass does all that other ranks wait for."""
        return loss

    def whole_module(self) -> AbstractContextManager[torch.nn.Module]:
        """A module that, at least on rank 0, has all the weights and runs without the other ranks."""
        return nullcontext(self.parts.module)

    def new_buffers(self) -> Buffers:
        return Buffers(self.parts.module)

    def new_sums(self, parameters: Parameters) -> Sums | None:
        return GradientSums(self.team, parameters) if self.team.several else None

    def distribution(self, parameter: torch.Tensor) -> str:
        return "replicated"

    def shape(self, parameter: torch.Tensor) -> torch.Size:
        return parameter.shape

    def whole(self, parameter: torch.Tensor) -> torch.Tensor:
        """The parameter's values; not a copy if this rank holds them all."""
        return parameter.detach()

    def assign(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        parameter.detach().copy_(whole)

    def replicas(self, parameter: torch.Tensor) -> Team | None:
        """The ranks that hold the same values of it as this one; None if this one holds none."""
        return self.team

    def gradient_norm(self, parameters: Iterable[torch.Tensor], order: float) -> torch.Tensor:
        """The norm of their summed gradients, taken as one vector. The same on all ranks."""
        gradients = [each.grad for each in parameters if each.grad is not None]
        dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        return total_norm(dense, order)

    def squared_norm(self, parameters: Iterable[torch.Tensor]) -> torch.Tensor:
        """The sum of their squares. The same on all ranks."""
        return total_norm(list(parameters), 2.0).square()

    def outline(self) -> dict[str, Any]:
        """`module_state` with the right names, shapes and types but any values. One rank may ask alone."""
        return self.parts.module.state_dict()

    def module_state(self) -> dict[str, Any]:
        return self.parts.module.state_dict()

    def load_module_state(self, state: Mapping[str, Any]) -> None:
        # Starting from the module's own dict keeps the version numbers that torch attaches to it.
        merged = self.parts.module.state_dict()
        merged.update(read_stored(dict(state)))
        self.parts.module.load_state_dict(merged)

    def optimizer_state(self) -> dict[str, Any] | None:
        optimizer = self.parts.optimizer
        return None if optimizer is None else optimizer.state_dict()

    def keyed(self, state: Mapping[str, Any]) -> dict[int, torch.Tensor]:
        """The parameter that each key of an optimizer's state stands for."""
        keys = [key for group in state["param_groups"] for key in group["params"]]
        return dict(zip(keys, self.parts.optimized, strict=False))  # torch says so if they do not match

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        assert self.parts.optimizer is not None
        load_in_place(self.parts.optimizer, read_stored(state))

    def states_to_save(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Those of the module and the optimizer, in which the parameters and their state may be `Spread`."""
        return self.module_state(), self.optimizer_state()

    def saveable_so_far(self) -> dict[str, Any]:
        """This rank's state without the lazy tensors, which have no values yet. One rank may ask alone."""
        module = {name: x for name, x in self.parts.module.state_dict().items() if not is_lazy(x)}
        optimizer = self.parts.optimizer
        return {"module": module, "optimizer": None if optimizer is None else optimizer.state_dict()}
