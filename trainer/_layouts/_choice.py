"""Which layout a model gets."""

from typing import TYPE_CHECKING

from .._team import Team
from ._layout import Layout
from ._sharded import Sharded, is_sharded

if TYPE_CHECKING:
    from .._model import Model


def choose_layout(model: "Model", team: Team) -> Layout:
    """All ranks call this together, each time a trainer takes up the model."""
    if is_sharded(model):
        return Sharded(model, team)
    return Layout(model, team)
