"""Which ranks hold which branch, and running the branches there: pieces go out, and results come back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch

from ....store import Ranks
from ....store._internal import group_of
from ..._team._team import Team
from .._branches import Branches, Pieces, Results
from ._exchange import Chain, Form, Trip


def block(branch: int, branches: int, size: int) -> range:
    """A branch's ranks: consecutive, and as many as the others' or one more. Too few ranks take several."""
    first = branch * size // branches
    return range(first, max((branch + 1) * size // branches, first + 1))


@cache
def own_subgrid(ranks: Ranks, branches: int) -> Ranks:
    """Those that hold the same branches as this rank. All ranks call this together."""
    if ranks.size <= branches:
        return ranks.alone
    return group_of(ranks).subgroup(
        next(j for j in range(branches) if ranks.rank in block(j, branches, ranks.size))
    )


def spread_branches(module: torch.nn.Module, path: str = "") -> Iterator[tuple[str, Branches]]:
    """Each `Branches` that asks for sub-grids, by name. One within another's branch stays on its ranks."""
    if isinstance(module, Branches) and module.subgrids:
        yield path, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from spread_branches(child, f"{path}.{name}" if path else name)


def check_disjoint(module: torch.nn.Module) -> None:
    """Refuse a weight that would have to be both on a sub-grid and elsewhere."""
    homes = {
        f"{path}.{number}.".lstrip("."): (id(branches), number)
        for path, branches in spread_branches(module)
        for number in range(len(branches))
    }
    seen: dict[int, tuple[str, object]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        home = next((home for prefix, home in homes.items() if name.startswith(prefix)), None)
        first, first_home = seen.setdefault(id(parameter), (name, home))
        if home != first_home:
            raise ValueError(
                f"{first!r} and {name!r} are one weight, but a sub-grid's weights are on its ranks alone. "
                "Give each place a copy of its own, or leave out subgrids=True."
            )


class Spread:
    """Stands in for the forward pass of one `Branches`. All ranks call it together.

    It stays with the module, and so remembers for any later model or trainer what this rank has let go of.
    """

    def __init__(self, name: str, branches: Branches, team: Team) -> None:
        self.team = team
        self.blocks = [block(number, len(branches), team.ranks.size) for number in range(len(branches))]
        #: The shape of each parameter of each branch, whether or not it is here.
        self.shapes = [[each.shape for each in branch.parameters()] for branch in branches]
        self._name = repr(name) if name else "the branches"
        self._chain: Chain | None = None
        self._borrowed = False
        # The compiler must not trace MPI. As a decorator, this would load it with the trainer.
        self._uncompiled: Callable[..., Results] = torch.compiler.disable(Spread._run)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Spread":
        """A copy of the module, for a moving average say, lies on the same ranks."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "This rank holds only some of the module's branches, so a pickle of it would be incomplete. "
            "Call model.export on all ranks."
        )

    def holds(self, branch: int) -> bool:
        return self.team.ranks.rank in self.blocks[branch]

    @contextmanager
    def within_step(self, chain: Chain, *, borrowed: bool) -> Iterator[None]:
        self._chain, self._borrowed = chain, borrowed
        try:
            yield
        finally:
            self._chain, self._borrowed = None, False

    def __call__(self, branches: Branches, pieces: Pieces) -> Results:
        return self._uncompiled(self, branches, pieces)

    def _run(self, branches: Branches, pieces: Pieces) -> Results:
        team, rank = self.team, self.team.ranks.rank
        chain, device = self._chain or Chain(team), pieces[0].device
        what = f"the pieces for {self._name}"
        told = team.meet(f"sending {what}", (self._borrowed, list(map(Form.of, pieces))))
        origins = _origins(told)
        trips = [
            Trip(source, ranks[(source - ranks.start) % len(ranks)], number, forms[number])
            for number, ranks in enumerate(self.blocks)
            for source, (_, forms) in enumerate(told)
            if origins[source] == source
        ]
        leaving = {trip: pieces[trip.branch] for trip in trips if trip.source == rank}
        results = {
            Trip(rank, target, trip.branch, Form.of(result)): result
            for trip, result in _compute(branches, chain.exchange(trips, leaving, device, what))
            for target, origin in enumerate(origins)
            if origin == trip.source
        }
        what = f"the results of {self._name}"
        trips = [trip for each in team.meet(f"sending {what}", list(results)) for trip in each]
        arrived = {trip.branch: x for trip, x in chain.exchange(trips, results, device, what).items()}
        return tuple(arrived[number] for number in range(len(pieces)))


def spread_over(module: torch.nn.Module) -> Team | None:
    """The team that has divided the module's branches among its ranks, if one has."""
    spreads = (branches._spread for _, branches in spread_branches(module))
    return next((each.team for each in spreads if isinstance(each, Spread)), None)


def _origins(told: list[tuple[bool, list[Form]]]) -> list[int]:
    """For each rank, whose results it gets.

    Borrowed rows stay out of the branches, where batch norm would count them twice. Their rank gets the
    lender's results, since made-up ones could lead to NaN, which a weight of zero does not remove.
    """
    lender = next(rank for rank, (borrowed, _) in enumerate(told) if not borrowed)
    return [
        lender if borrowed and forms == told[lender][1] else rank
        for rank, (borrowed, forms) in enumerate(told)
    ]


def _compute(branches: Branches, arrived: dict[Trip, torch.Tensor]) -> Iterator[tuple[Trip, torch.Tensor]]:
    """Run each branch once on all its rows; or once per shape, if ranks have padded theirs differently."""
    alike: dict[object, list[Trip]] = {}
    for trip in arrived:
        alike.setdefault((trip.branch, trip.form.shape[1:], trip.form.dtype), []).append(trip)
    for trips in alike.values():
        rows = torch.cat([arrived[trip] for trip in trips]) if len(trips) > 1 else arrived[trips[0]]
        result = branches._run(trips[0].branch, rows)
        yield from zip(trips, result.split_with_sizes([trip.form.shape[0] for trip in trips]), strict=True)
