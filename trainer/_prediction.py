"""Writing a model's outputs to Zarr, in the reader's order."""

from pathlib import Path

from ._course import Course
from ._forward import Step
from ._model import Model
from ._setup import Setup
from ._signals import Signals


def predict(
    setup: Setup, course: Course, model: Model, mode: str, path: Path, step: Step | None, signals: Signals
) -> None:
    raise NotImplementedError
