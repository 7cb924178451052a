"""Gradients, each summed over the ranks that hold its weight."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..._metrics._values import Number
from ..._team._team import Team
from .._gradients import GradientSums

Parameters = Callable[[], list[torch.Tensor]]


class GridSums:
    """The divisor and the weight that it is given are those of all ranks."""

    def __init__(self, parameters: dict[Team, Parameters]) -> None:
        self._shared = {team: GradientSums(team, each) for team, each in parameters.items() if team.several}
        #: Those of sub-grids of one rank, which need no sum, and so no second copy in buckets.
        self._unshared = [each for team, each in parameters.items() if not team.several]
        self._factor: Number = 1

    @property
    def in_doubt(self) -> bool:
        return any(sums.in_doubt for sums in self._shared.values())

    @in_doubt.setter
    def in_doubt(self, in_doubt: bool) -> None:
        for sums in self._shared.values():
            sums.in_doubt = in_doubt

    def note_parameters(self) -> None:
        for sums in self._shared.values():
            sums.note_parameters()

    def layout_is_stale(self) -> bool:
        return any(sums.layout_is_stale() for sums in self._shared.values())

    @contextmanager
    def overlapping(self, divisor: Number, weight: Number) -> Iterator[None]:
        self._factor = divisor / weight if weight else 0
        with ExitStack() as stack:
            for team, sums in self._shared.items():
                # Buckets add up their ranks' weights, so one of them gives it all.
                stack.enter_context(sums.overlapping(divisor, weight if team.leads else 0))
            yield

    def finish(self) -> None:
        for sums in self._shared.values():
            sums.finish()
        if self._factor != 1:
            for parameter in dict.fromkeys(each for listed in self._unshared for each in listed()):
                if parameter.grad is not None:
                    parameter.grad.mul_(self._factor)

    def close(self) -> None:
        for sums in self._shared.values():
            sums.close()
