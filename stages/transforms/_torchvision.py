"""torchvision's steps: as built-in transforms where those do the same, and otherwise image by image.

They are known by their classes' names, so torchvision is never imported.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ._crops import CenterCrop, Pad, RandomCrop, RandomResizedCrop
from ._each_image import EachImage, Intake
from ._erasing import RandomErasing
from ._flips import RandomHorizontalFlip, RandomVerticalFlip
from ._functions import PerSample, name_of
from ._resample import kernel_named
from ._resize import Resize
from ._transform import Transform
from ._values import Normalize, ToFloat

# Patterns for the names of torchvision's classes.
_MAKES_TENSORS = "ToTensor|PILToTensor|ToImage"
_TAKES_TENSORS = "ToPILImage|ToDtype|ConvertImageDtype|Normalize|LinearTransformation"
_KEEPS_TYPE = r"\w*(Rand|Aug|Jitter|Gaussian|Elastic)\w*|Grayscale|RGB|JPEG|Resize|Pad|CenterCrop|Compose"
_MOVES = r"\w*(Crop|Size|Resize|Flip|Pad|Affine|Rotation|Perspective|Elastic|Aug|Zoom|ScaleJ|Classif)\w*"
_NEEDS_TARGETS = r"CutMix|MixUp|\w*(BoundingBox|KeyPoints|IoU|Clamping)\w*"


def is_torchvisions(step: Any) -> bool:
    """Also if it is of a subclass, or a `Sequential` that holds such a step."""
    if isinstance(step, torch.nn.Sequential):
        return any(map(is_torchvisions, step))
    return any(_is_theirs(each) for each in (step, *type(step).__mro__))


def moves_by_chance(step: Any) -> bool:
    return _holds(step, rf"(?=\w*(Rand|Aug|Elastic|Jitter)){_MOVES}")


def flattened(steps: Iterable[Any], inside: bool = False) -> Iterator[tuple[Any, bool]]:
    """The steps without `Compose` and `Sequential`, each with whether it takes one image."""
    for step in steps:
        theirs = is_torchvisions(step) or (inside and not isinstance(step, Transform | PerSample))
        if theirs and (_name(step) == "Compose" or type(step) is torch.nn.Sequential):
            yield from flattened(_parts(step), inside=True)
        else:
            yield step, theirs


def translated(run: list[tuple[int, Any]], pil: bool) -> tuple[list[tuple[int, Any]], bool]:
    """What does these consecutive steps, by place, and whether the image is then still `pil`."""
    steps = [step for _, step in run]
    if refused := [step for step in steps if _holds(step, _NEEDS_TARGETS)]:
        raise TypeError(
            f"torchvision's {name_of(refused[0])} needs other samples or fields, but here it would get one "
            "image. Call it in your training loop or your dataset, or use the built-in MixUp."
        )
    pil &= not _is(next((step for step in steps if not _keeps_type(step)), None), _TAKES_TENSORS)
    converts = (any(_is(step, names) for step in steps) for names in ("ToImage", _MAKES_TENSORS))
    intake = Intake(any(_holds(x, _MOVES) for x in steps), *converts)
    result: list[tuple[int, Any]] = [(run[0][0], intake)]
    known = True  # whether the steps so far are sure to have given one image, of a known type
    wrap: list[Any] = []  # the `ToImage` whose class the image has
    for place, step in run:
        if known and (own := _built_in(step, pil)) is not None:
            intake.plain = True
            result += [(place, transform) for transform in own]
        else:
            if not isinstance(result[-1][1], EachImage) or (known and result[-1][1].given != (pil, wrap)):
                result.append((place, EachImage(pil, wrap)))
            result[-1][1].fn.append(step)
            known = result[-1][1].known = known and _keeps_type(step)
        pil &= not _is(step, _MAKES_TENSORS)
        wrap = [step] if _is(step, "ToImage") else [] if _is(step, "ToPureTensor") else wrap
    return result, pil


def _built_in(step: Any, pil: bool) -> list[Transform] | None:
    """The transforms whose results have the same distribution, on uint8 and on floats, if there are any."""
    v2 = ".v2." in type(step).__module__
    with suppress(ValueError):  # an argument that only torchvision takes
        match _name(step):
            case "ToImage" | "PILToTensor" | "ToPureTensor" | "Identity":
                return []
            case "ToTensor":
                return [] if v2 and not pil else [ToFloat()]
            case "ToDtype" | "ConvertImageDtype" if step.dtype is torch.float32:
                return [ToFloat()] if getattr(step, "scale", True) else None
            case "Normalize" if max(np.asarray(x).ndim for x in (step.mean, step.std)) < 2:
                return [Normalize(step.mean, step.std, axis=-3)]
            case "RandomHorizontalFlip":
                return [RandomHorizontalFlip(step.p)]
            case "RandomVerticalFlip":
                return [RandomVerticalFlip(step.p)]
            case "CenterCrop":
                return [CenterCrop(step.size)]
            case "Resize" if _scales_alike(step):
                return [Resize(step.size, step.interpolation, step.max_size)]
            case "RandomResizedCrop" if _scales_alike(step):
                return [RandomResizedCrop(step.size, step.scale, step.ratio, step.interpolation)]
            case "Pad" if _is_bytes(step.fill):
                return [Pad(step.padding, step.fill, step.padding_mode)]
            case "RandomCrop" if _is_bytes(step.fill):
                if step.pad_if_needed and step.padding_mode != "constant":  # v1 and v2 differ in this
                    return None
                # v2 keeps it as left, right, top, bottom.
                padding = [step.padding[at] for at in (0, 2, 1, 3)] if v2 and step.padding else step.padding
                return [RandomCrop(step.size, padding, step.pad_if_needed, step.fill, step.padding_mode)]
            case "RandomErasing" if _is_bytes(step.value):
                return [RandomErasing(step.p, step.scale, step.ratio, step.value)]
    return None


def _scales_alike(step: Any) -> bool:
    """Whether PIL images and tensors get one filter. They differ in nearest, and without antialiasing."""
    return step.antialias is True and kernel_named(step.interpolation) != "nearest"


def _is_bytes(fill: Any) -> bool:
    return all(value in range(256) for value in np.ravel(fill).tolist())


def _is_theirs(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torchvision.")


def _name(step: Any) -> str:
    """Empty for a subclass or a function, which may do anything."""
    return type(step).__name__ if _is_theirs(type(step)) else ""


def _is(step: Any, names: str) -> bool:
    return bool(re.fullmatch(names, _name(step)))


def _parts(step: Any) -> list[Any]:
    parts = step if isinstance(step, torch.nn.Sequential) else getattr(step, "transforms", ())
    return list(parts) if isinstance(parts, Iterable) else []


def _holds(step: Any, names: str) -> bool:
    """Whether it, a base of its class or a step within it has such a name."""
    bases = (base.__name__ for base in type(step).__mro__ if _is_theirs(base))
    return any(re.fullmatch(names, base) for base in bases) or any(_holds(x, names) for x in _parts(step))


def _keeps_type(step: Any) -> bool:
    """Whether it gives one image, of the class and dtype that it got."""
    return _is(step, _KEEPS_TYPE) and all(map(_keeps_type, _parts(step)))
