"""From a loader's list of transforms to the steps that compute it.

The steps depend only on the list, never on the data, so that every batch gets the same arithmetic.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._data._parcel import Parcel
from .._data._random import Draws
from . import __all__ as _BUILT_IN
from ._functions import PerBatch, PerSample, name_of, refuse_coroutine
from ._transform import Transform
from ._values import Normalize, ToFloat, ToNormalized


class Step(NamedTuple):
    """What runs for one of the transforms, or for two that are fused."""

    #: A `Transform`, a `PerSample` or a `PerBatch`.
    transform: Any
    #: The first one's place in the list. That keys its randomness, so fusing changes no draw.
    place: int
    #: What a note on an error calls it.
    name: str

    def draws(self, seed: int, parcel: Parcel) -> Draws:
        return Draws(seed, parcel.epoch, self.place, parcel.positions)


def plan(transforms: Sequence[Any]) -> list[Step]:
    steps: list[Step] = []
    for place, transform in enumerate(transforms):
        name = f"transforms[{place}], {transform if isinstance(transform, PerSample) else name_of(transform)}"
        match steps[-1].transform if steps else None, transform:
            case ToFloat() as first, Normalize() as second if set(first.fields) == set(second.fields):
                steps[-1] = Step(ToNormalized(first, second), place - 1, f"{steps[-1].name} and {name}")
            case _, Transform() | PerSample():
                steps.append(Step(transform, place, name))
            case _:
                steps.append(Step(PerBatch(transform), place, name))
    return steps


def checked(transforms: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(transforms, str) or not isinstance(transforms, Iterable):
        _refuse_torchvision(transforms, "transforms")
        raise TypeError(f"transforms={transforms!r} is not a list. Write transforms=[...], even for one.")
    listed = tuple(transforms)
    for place, transform in enumerate(listed):
        _check(transform, f"transforms[{place}]")
    return listed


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
    name = name_of(transform)
    ours = "ToFloat" if name in ("ToTensor", "to_tensor", "ToDtype", "ConvertImageDtype") else name
    remedy = (
        f"Use headrace.stages.transforms.{ours} instead."
        if ours in _BUILT_IN
        else "List transforms from headrace.stages.transforms instead, or call it from PerSample(fn)."
    )
    raise TypeError(
        f"{where} is torchvision's {name}, which works on one sample's tensor or PIL image, not on a batch "
        f"of NumPy arrays. {remedy}"
    )
