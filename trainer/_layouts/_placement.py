"""Which layout a model has."""

import torch

from ...store import world
from .._team._team import Team
from ._layout import Layout
from ._parts import Parts
from ._sharded import Sharded, is_sharded
from ._subgrids import SubGrids, spread_branches, spread_over


class Placement:
    """A model's parts, and where the latest trainer has put them."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._chosen: Layout | None = None

    @property
    def is_placed(self) -> bool:
        return self._chosen is not None

    @property
    def layout(self) -> Layout:
        return self._chosen or self._as_found()

    def place(self, team: Team, device: torch.device) -> None:
        """All ranks call this together, each time a trainer takes up the model."""
        if self._chosen is None or self._chosen.team is not team:
            self._chosen = self._choose(team)
        self._chosen.place(device)

    def _choose(self, team: Team) -> Layout:
        parts = self.parts
        wants_subgrids = any(True for _ in spread_branches(parts.module))
        if is_sharded(parts):
            if wants_subgrids:
                raise ValueError(
                    f"{parts.name!r} is sharded and has Branches with subgrids=True, but a weight can lie on "
                    "the ranks in one way only. Leave out one of the two."
                )
            return Sharded(parts, team)
        if (holders := spread_over(parts.module)) is not None and holders.ranks is not team.ranks:
            raise ValueError(
                f"The branches of {parts.name!r} lie on the sub-grids of other ranks than this trainer's, so "
                "some of their weights are not here. Call model.export on those ranks, and load the file "
                "into a new module."
            )
        return SubGrids(parts, team) if wants_subgrids and team.several else Layout(parts, team)

    def _as_found(self) -> Layout:
        """No trainer has taken up this model, though one may have divided its module under another."""
        if is_sharded(self.parts):
            return Sharded(self.parts, Team(world()))
        holders = spread_over(self.parts.module)
        return Layout(self.parts, Team(world())) if holders is None else SubGrids(self.parts, holders)
