"""Setting weights to their mean over the ranks that hold a copy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ....stages._internal import require_mpi
from ....store._internal import Pending
from ._tensors import type_and_shape

if TYPE_CHECKING:
    from .._model import Model

_DOING = "reconciling weights"


class _Sum(NamedTuple):
    held: torch.Tensor
    total: torch.Tensor
    replicas: int
    pending: Pending


class Reconciliation:
    """Means that are under way. The weights keep their values until `wait` is called."""

    def __init__(self, model: "Model", names: Sequence[str], *, blocking: bool) -> None:
        layout = model._layout
        parameters = {name: model.module.get_parameter(name) for name in names}
        require_mpi(layout.team.ranks, "reconcile", "average with torch.distributed.all_reduce")
        if blocking and layout.team.several:
            shapes = {repr(name): type_and_shape(x.dtype, layout.shape(x)) for name, x in parameters.items()}
            layout.team.agree(_DOING, shapes)
        self._sums: list[_Sum] = []
        for parameter in parameters.values():
            team = layout.replicas(parameter)
            if team is None or not team.several:
                continue
            # Through `data`, so that a mean of first values does not count as a write that ends initializers.
            held = parameter.data
            # In double precision, so that a narrower type does not overflow and equal copies stay equal.
            total = torch.empty(
                held.shape, dtype=torch.promote_types(held.dtype, torch.float64), device="cpu"
            )
            pending = team.start_sum(total.copy_(held).numpy(), _DOING)
            self._sums.append(_Sum(held, total, team.ranks.size, pending))
            if blocking:  # one at a time, to need little memory
                self.wait()

    @property
    def _finished(self) -> bool:
        return not self._sums

    def wait(self) -> None:
        """Return once each weight holds the mean of the values that the ranks had at the start."""
        while self._sums:
            held, total, replicas, pending = self._sums[0]
            pending.wait()
            mean = total.div_(replicas)
            held.copy_(mean if torch.can_cast(mean.dtype, held.dtype) else mean.round())
            del self._sums[0]
