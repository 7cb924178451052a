"""Summing gradients over the ranks while the backward pass goes on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch.utils.hooks import RemovableHandle

from .._metrics._values import Number
from .._team._carriers import Transfer, choose_carrier
from .._team._team import Team
from ._buckets import Bucket, group_for_buckets
from ._shards import is_shard, local

#: Lists the parameters that may get a gradient, in the same order on each rank.
Parameters = Callable[[], list[torch.Tensor]]


class GradientSums:
    """Every rank starts the same buckets in the same order: from hooks as they fill, or else afterwards."""

    def __init__(self, team: Team, parameters: Parameters) -> None:
        self._team = team
        self._parameters = parameters
        #: The `id` of each parameter that has required a gradient in this window.
        self._wanted: set[int] = set()
        self._laid_out: set[int] = set()
        self._in_doubt = True
        self._buckets: list[Bucket] = []
        self._hooks: list[RemovableHandle] = []
        #: The buckets that have got more gradient after they were full, and so wait for the pass to end.
        self._held_back: set[int] = set()
        # The pass under way.
        self._armed = False
        self._scale: tuple[Number, Number] = (0, 0)
        self._missing: list[set[int]] = []
        self._transfers: list[Transfer] = []
        self._outdated: set[int] = set()

    def note_parameters(self) -> None:
        """Call before each backward pass. A parameter frozen within a window may have a gradient already."""
        self._wanted |= self._unfrozen()

    def layout_is_stale(self) -> bool:
        return self._unfrozen() != self._laid_out

    def doubt(self) -> None:
        """All ranks call this when any may have frozen or unfrozen a parameter, so that they compare them."""
        self._in_doubt = True

    @contextmanager
    def overlapping(self, divisor: Number, weight: Number) -> Iterator[None]:
        """Surround a window's last backward pass. This rank's gradients are of its total over `divisor`."""
        self._team.settle()
        wanted, self._wanted = self._wanted, set()
        if self._in_doubt or wanted != self._laid_out:
            self._lay_out(wanted)
        self._scale, self._transfers, self._outdated = (divisor, weight), [], set()
        self._missing = [set(map(id, bucket.parameters)) for bucket in self._buckets[:-1]]
        self._armed = True
        try:
            yield
        finally:
            self._armed = False
        for bucket in self._buckets[len(self._transfers) :]:
            self._transfers.append(bucket.start(divisor, weight))

    def finish(self) -> None:
        """Wait, and leave each parameter with the gradient of the mean over all ranks."""
        for transfer in self._transfers:
            transfer.wait()
        if len(self._buckets) > 1:
            own = [number in self._outdated for number in range(len(self._buckets))]
            anywhere = self._team.vote(own, "summing gradients")
            for bucket, outdated in zip(self._buckets, anywhere, strict=True):
                if outdated:
                    bucket.start(*self._scale).wait()
        for bucket in self._buckets:
            bucket.unpack()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _unfrozen(self) -> set[int]:
        return {id(each) for each in self._parameters() if each.requires_grad}

    def _lay_out(self, wanted: set[int]) -> None:
        everything = {id(parameter): parameter for parameter in self._parameters()}
        frozen = [number for number, key in enumerate(everything) if key not in wanted]
        self._team.group.training.agree(
            "summing gradients",
            {"the number of parameters": len(everything), "the list of frozen ones": frozen},
        )
        self._in_doubt = False
        if wanted == self._laid_out:
            return
        self.close()
        groups = list(group_for_buckets([each for key, each in everything.items() if key in wanted]))
        devices = dict.fromkeys(group[0].device for group in groups)
        carriers = {device: choose_carrier(self._team, device) for device in devices}
        self._buckets = [Bucket(group, *carriers[group[0].device]) for group in groups]
        self._laid_out, self._held_back = wanted, set()
        # The last bucket is full only when the pass ends, so a small model needs no hooks.
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, number))  # type: ignore[no-untyped-call]
            for number, group in enumerate(groups[:-1])
            for parameter in group
            if parameter.requires_grad
        ]

    def _arrived(self, number: int, parameter: torch.Tensor) -> None:
        if not self._armed:
            return
        if number < len(self._transfers):  # a parameter that several reentrant checkpoints use
            self._outdated.add(number)
            self._held_back.add(number)
        self._missing[number].discard(id(parameter))
        for following in range(len(self._transfers), len(self._missing)):
            if self._missing[following] or following in self._held_back:
                break
            self._transfers.append(self._buckets[following].start(*self._scale))
        if self._transfers:
            self._transfers[-1].poll()  # MPI advances all that is under way


class CoupledSums:
    """The same where the ranks hold different weights. The divisor and the weight are those of all ranks.

    Each gradient is summed over the team that holds its weight. One that a single rank holds, or that FSDP
    has summed already, is only rescaled, and so needs no second copy in a bucket.
    """

    def __init__(self, parameters: dict[Team, Parameters]) -> None:
        self._shared = {team: GradientSums(team, each) for team, each in parameters.items() if team.several}
        self._unshared = [each for team, each in parameters.items() if not team.several]
        self._factor = 1.0

    def note_parameters(self) -> None:
        for sums in self._shared.values():
            sums.note_parameters()

    def layout_is_stale(self) -> bool:
        return any(sums.layout_is_stale() for sums in self._shared.values())

    def doubt(self) -> None:
        for sums in self._shared.values():
            sums.doubt()

    @contextmanager
    def overlapping(self, divisor: Number, weight: Number) -> Iterator[None]:
        self._factor = float(divisor / weight) if weight else 0.0
        with ExitStack() as stack:
            for team, sums in self._shared.items():
                # Buckets add up their ranks' weights, so one of them gives it all.
                stack.enter_context(sums.overlapping(divisor, weight if team.leads else 0))
            yield

    def finish(self) -> None:
        for sums in self._shared.values():
            sums.finish()
        if self._factor != 1:
            for parameter in {id(each): each for listed in self._unshared for each in listed()}.values():
                if (gradient := parameter.grad) is not None:
                    (local(gradient) if is_shard(gradient) else gradient).mul_(self._factor)

    def close(self) -> None:
        for sums in self._shared.values():
            sums.close()


#: Turns each rank's gradients into those of the global batch.
Sums = GradientSums | CoupledSums
