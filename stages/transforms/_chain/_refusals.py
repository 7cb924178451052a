"""What cannot be in a loader's list of transforms."""

from collections.abc import Iterable
from typing import Any

from .. import __all__ as _BUILT_IN
from .._functions import name_of, refuse_coroutine
from .._per_sample import PerSample
from .._transform import Transform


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
