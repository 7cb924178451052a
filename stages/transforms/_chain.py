"""A loader's list of transforms, checked once and run on each parcel."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from .._columns import Column, stack
from .._parcel import Parcel
from .._random import Draws
from ._functions import name_of, refuse_coroutine, run_function
from ._fusion import Step, plan
from ._images import pictures_to_arrays
from ._per_sample import PerSample
from ._transform import Transform


class Chain:
    """Runs `transforms` in order. It keeps no state, so several threads may call it at once."""

    def __init__(self, transforms: Iterable[Any], seed: int) -> None:
        if isinstance(transforms, str) or not isinstance(transforms, Iterable):
            _refuse_torchvision(transforms, "transforms")
            raise TypeError(f"transforms={transforms!r} is not a list. Write transforms=[...], even for one.")
        self._transforms = tuple(transforms)
        for place, transform in enumerate(self._transforms):
            _check(transform, f"transforms[{place}]")
        self._steps = plan(self._transforms)
        self._seed = seed

    def __len__(self) -> int:
        return len(self._transforms)

    def __call__(self, parcel: Parcel) -> list[Parcel]:
        """One transformed parcel per batch, in order. `parcel`'s arrays may be changed."""
        parts = [replace(parcel, columns=dict(parcel.columns))]
        if any(isinstance(column, list) for column in parcel.columns.values()):
            # Whether rows stack, and to what type, must depend on their batch alone.
            parts = _convert(_batches(parts), stack)
        for step in self._steps:
            if not isinstance(step.transform, Transform):
                parts = _batches(parts)
            for part in parts:
                self._run(step, part)
        return _batches(_convert(parts, pictures_to_arrays))

    def _run(self, step: Step, part: Parcel) -> None:
        try:
            if isinstance(step.transform, Transform | PerSample):
                step.transform._run(part, Draws(self._seed, part.epoch, step.places[0], part.positions))
            else:
                run_function(step.transform, part)
        except Exception as error:
            error.add_note("in " + " and ".join(map(self._describe, step.places)) + f", on {part.describe()}")
            raise

    def _describe(self, place: int) -> str:
        transform = self._transforms[place]
        name = repr(transform) if isinstance(transform, PerSample) else name_of(transform)
        return f"transforms[{place}], {name}"


def _batches(parts: list[Parcel]) -> list[Parcel]:
    return [batch for part in parts for batch in part.split()]


def _convert(parts: list[Parcel], convert: Callable[[Column], Column]) -> list[Parcel]:
    for part in parts:
        part.columns = {name: convert(column) for name, column in part.columns.items()}
    return parts


def _check(transform: Any, where: str) -> None:
    _refuse_torchvision(transform, where)
    if isinstance(transform, type):
        raise TypeError(
            f"{where} is the class {transform.__name__}, not an instance of it. "
            f"Add parentheses, with any arguments: {transform.__name__}()."
        )
    if not (isinstance(transform, Transform | PerSample) or callable(transform)):
        raise TypeError(
            f"{where} is {transform!r}, which cannot be called. Use a transform from "
            "headrace.stages.transforms, or a function that takes a batch as a dict and returns it."
        )
    refuse_coroutine(transform, where)


def _refuse_torchvision(transform: Any, where: str) -> None:
    if str(getattr(transform, "__module__", "")).partition(".")[0] != "torchvision":
        return
    from . import __all__ as built_in

    name = name_of(transform)
    ours = "ToFloat" if name in ("ToTensor", "to_tensor", "ToDtype", "ConvertImageDtype") else name
    remedy = (
        f"Use headrace.stages.transforms.{ours} instead."
        if ours in built_in
        else "List transforms from headrace.stages.transforms instead, or call it from PerSample(fn)."
    )
    raise TypeError(
        f"{where} is torchvision's {name}, which works on one sample's tensor or PIL image, not on a batch "
        f"of NumPy arrays. {remedy}"
    )
