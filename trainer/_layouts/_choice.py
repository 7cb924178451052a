"""Which layout a model gets."""

from typing import TYPE_CHECKING

from ...store import world
from .._team._team import Team
from ._layout import Layout
from ._sharded import Sharded, is_sharded
from ._subgrids import SubGrids, spread_branches, spread_over

if TYPE_CHECKING:
    from .._model._model import Model


def choose_layout(model: "Model", team: Team) -> Layout:
    """All ranks call this together, each time a trainer takes up the model."""
    wants_subgrids = any(True for _ in spread_branches(model.module))
    if is_sharded(model):
        if wants_subgrids:
            raise ValueError(
                f"{model.name!r} is sharded and has Branches with subgrids=True, but a weight can lie on the "
                "ranks in one way only. Leave out one of the two."
            )
        return Sharded(model, team)
    if (holders := spread_over(model.module)) is not None and holders.ranks is not team.ranks:
        raise ValueError(
            f"The branches of {model.name!r} lie on the sub-grids of other ranks than this trainer's, so "
            "some of their weights are not here. Call model.export on those ranks, and load the file into a "
            "new module."
        )
    return SubGrids(model, team) if wants_subgrids and team.several else Layout(model, team)


def layout_as_found(model: "Model") -> Layout:
    """For a model that no trainer has taken up, though one may have divided its module under another."""
    if is_sharded(model):
        return Sharded(model, Team(world()))
    holders = spread_over(model.module)
    return Layout(model, Team(world())) if holders is None else SubGrids(model, holders)
