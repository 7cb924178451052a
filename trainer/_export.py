"""A model in forms that are used without Headrace."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._model import Model


def export(model: "Model", path: Path, example: Any) -> None:
    raise NotImplementedError
