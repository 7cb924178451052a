"""One parameter of a model."""

import math
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..._checks import fitted, type_and_shape
from ..._layouts._layout import Layout
from ..._layouts._optimizers import holds, members
from ._initialization import Initializer, label
from ._reassigning import Assigned, reassign
from ._state import Reconciliation, WeightState


class Weight:
    """A parameter, known by its name. On several ranks, all make the same calls."""

    # Slots make a mistyped assignment an error.
    __slots__ = ("_name", "_state")

    def __init__(self, state: WeightState, name: str) -> None:
        self._state = state
        self._name = name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and (self._state, self._name) == (other._state, other._name)

    def __hash__(self) -> int:
        return hash((self._state, self._name))

    def __repr__(self) -> str:
        return f"<Weight {self}>"

    def __str__(self) -> str:
        lazy, initializer, optimizer = is_lazy(self._parameter), self.initializer, self.optimizer
        facts = [
            "no shape yet" if lazy else type_and_shape(self.dtype, self.dimensions),
            self.distribution,
            initializer and f"from {label(initializer)}",
            "no optimizer" if optimizer is None else type(optimizer).__name__,
            self.frozen and "frozen",
        ]
        return f"{self.name!r}: " + ", ".join(str(fact) for fact in facts if fact)

    @property
    def name(self) -> str:
        return self._name

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The whole weight's shape, however little of it this rank holds."""
        return tuple(self._layout.shape(self._shaped))

    @property
    def height(self) -> int:
        """The first dimension; 1 for a scalar."""
        return math.prod(self.dimensions[:1])

    @property
    def width(self) -> int:
        """The product of the other dimensions."""
        return math.prod(self.dimensions[1:])

    @property
    def matrix(self) -> torch.Tensor:
        """The values as `height` rows of `width`."""
        return self.values.reshape(self.height, self.width)

    @property
    def dtype(self) -> torch.dtype:
        return self._parameter.dtype

    @property
    def distribution(self) -> str:
        """How the values lie on the ranks, such as `"replicated"` or `"sharded"`."""
        if not self._state.placement.is_placed and self._state.parts.distribution == "sharded":
            return "sharded"  # as it is going to be
        return self._layout.distribution(self._parameter)

    @property
    def values(self) -> torch.Tensor:
        """All the values, without a gradient. Not a copy if this rank holds them all.

        Assigning copies a tensor, an array or nested lists of the same shape.
        """
        self._state.finish_reconciling()
        return self._layout.whole(self._shaped)

    @values.setter
    def values(self, values: Any) -> None:
        try:
            tensor = fitted(values, self.dimensions, self.dtype)
        except ValueError as error:
            raise ValueError(f"Cannot assign to {self.name!r}: {error}") from None
        self._state.finish_reconciling()
        # A copy, since it may be a view of this weight, such as its transpose.
        self._layout.assign(self._parameter, tensor.clone())
        self._state.initialization.settle(self.name)

    @property
    def initializer(self) -> Initializer | None:
        """What fills the weight when a trainer first sees it, unless it was loaded, assigned or trained."""
        return self._state.initialization.initializers.get(self.name)

    @initializer.setter
    def initializer(self, initializer: Initializer | None) -> None:
        self._state.initialization.choose(self.name, initializer)

    @property
    def optimizer(self) -> Optimizer | None:
        """What updates the weight. Assign an optimizer, a function of a list of parameters, or None."""
        parameter, named = self._parameter, members(self._state.parts.optimizer)
        return next((each for each in named.values() if holds(each, parameter)), None)

    @optimizer.setter
    def optimizer(self, optimizer: Assigned) -> None:
        reassign(self._state.placement, [self.name], optimizer, label=self.name)

    @property
    def frozen(self) -> bool:
        return not self._parameter.requires_grad

    def freeze(self) -> None:
        """Stop updating it, from the step under way on. Its optimizer's state is kept for `unfreeze`."""
        self._state.freezing.set(self.name, True)

    def unfreeze(self) -> None:
        """Update it again, with the gradients of the forward passes from now on."""
        self._state.freezing.set(self.name, False)

    def reconcile(self, *, blocking: bool = True) -> Reconciliation:
        """Set the values to their mean over the replicas. Unless `blocking`, call `wait()` on the result."""
        return self._state.reconcile([self.name], blocking=blocking)

    def steal(self, other: "Weight") -> None:
        """Take the values of a weight of the same shape, and leave it this one's former values.

        If both are replicated and alike in type, device and strides, they trade memory and nothing is copied.
        They share nothing afterwards, and each keeps its optimizer and that optimizer's state.
        """
        if not isinstance(other, Weight):
            raise TypeError(
                f"{self.name!r} cannot steal from a {type(other).__name__}. Pass model.weights[name], or "
                "assign a tensor to values."
            )
        of_one_kind = torch.can_cast(self.dtype, other.dtype) == torch.can_cast(other.dtype, self.dtype)
        if self.dimensions != other.dimensions or not of_one_kind:
            raise ValueError(
                f"{self.name!r} is {type_and_shape(self.dtype, self.dimensions)}, so it cannot steal from "
                f"{other.name!r}, which is {type_and_shape(other.dtype, other.dimensions)}. Choose a weight "
                "of the same shape and kind of number."
            )
        own, others = self.values, other.values
        if not (self._lies_whole and other._lies_whole and _memory_layout(own) == _memory_layout(others)):
            self.values, other.values = others, own.clone()
            return
        self._parameter.data, other._parameter.data = others, own
        for weight in (self, other):
            weight._state.initialization.settle(weight.name)

    @property
    def _layout(self) -> Layout:
        return self._state.placement.layout

    @property
    def _parameter(self) -> torch.nn.Parameter:
        """Looked up each time, since sharding replaces the object."""
        return self._state.parts.module.get_parameter(self.name)

    @property
    def _shaped(self) -> torch.nn.Parameter:
        if is_lazy(parameter := self._parameter):
            raise ValueError(
                f"{self.name!r} has no shape yet. Call the module once first, on loader.peek() for example."
            )
        return parameter

    @property
    def _lies_whole(self) -> bool:
        return self._layout.distribution(self._parameter) == "replicated"


def _memory_layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.stride()
