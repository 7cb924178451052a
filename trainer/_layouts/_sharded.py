"""A shard of each weight on each rank, through torch's FSDP2."""

from typing import TYPE_CHECKING

from ._layout import Layout

if TYPE_CHECKING:
    from .._model import Model


def is_sharded(model: "Model") -> bool:
    return model.distribution == "sharded"


class Sharded(Layout):
    pass
