"""Which ranks hold which branch."""

from collections.abc import Iterator
from functools import cache

import torch

from ....store import Ranks
from ....store._internal import group_of
from .._branches import Branches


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
