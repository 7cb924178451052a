"""From a loader's list of transforms to the steps that compute it.

The steps depend only on the list and on whether the reader gives tensors, so that every batch gets the same
arithmetic.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from .._data._parcel import Parcel
from .._data._random import Draws
from ._each_image import EachImage
from ._functions import PerBatch, PerSample, name_of, refuse_coroutine
from ._torchvision import flattened, is_torchvisions, translated
from ._transform import Transform
from ._values import Normalize, ToFloat, ToNormalized


class Step(NamedTuple):
    """What runs for one of the transforms, or for two that are fused."""

    #: A `Transform`, a `PerSample` or a `PerBatch`.
    transform: Any
    #: The first one's place in the flat list. That keys its randomness, so fusing changes no draw.
    place: int
    #: What a note on an error calls it.
    name: str

    def draws(self, seed: int, parcel: Parcel) -> Draws:
        return Draws(seed, parcel.epoch, self.place, parcel.positions)


def plan(transforms: Sequence[Any], *, pil: bool = True) -> list[Step]:
    """Unless `pil`, torchvision's steps get tensors from the start."""
    steps: list[Step] = []
    flat = list(flattened(transforms))
    for theirs, group in groupby(range(len(flat)), lambda place: flat[place][1]):
        run = [(place, flat[place][0]) for place in group]
        if theirs:
            run, pil = translated(run, pil)
        for place, transform in run:
            given = flat[place][0]
            name = f"transforms[{place}], {given if isinstance(given, PerSample) else name_of(given)}"
            match steps[-1].transform if steps else None, transform:
                case ToFloat() as first, Normalize() as second if set(first.fields) == set(second.fields):
                    last = steps.pop()
                    steps.append(Step(ToNormalized(first, second), last.place, f"{last.name} and {name}"))
                case _, EachImage():
                    steps.append(
                        Step(transform, place, name + " or a step after it" * (len(transform.fn) > 1))
                    )
                case _, Transform() | PerSample():
                    steps.append(Step(transform, place, name))
                case _:
                    steps.append(Step(PerBatch(transform), place, name))
    return steps


def checked(transforms: Iterable[Any]) -> tuple[Any, ...]:
    if is_torchvisions(transforms):
        transforms = [transforms]
    if isinstance(transforms, str) or not isinstance(transforms, Iterable):
        raise TypeError(f"transforms={transforms!r} is not a list. Write transforms=[...], even for one.")
    listed = tuple(transforms)
    for place, (transform, _) in enumerate(flattened(listed)):
        _check(transform, f"transforms[{place}]")
    return listed


def _check(transform: Any, where: str) -> None:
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
