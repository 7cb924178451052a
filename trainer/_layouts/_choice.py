"""Which layout a model gets."""

from typing import TYPE_CHECKING

from .._team import Team
from ._layout import Layout

if TYPE_CHECKING:
    from .._model import Model


def choose_layout(model: "Model", team: Team) -> Layout:
    """All ranks call this together, each time a trainer takes up the model."""
    return Layout(model, team)
