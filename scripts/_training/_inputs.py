"""From stored samples to what the network takes: arrays are scaled, and pictures cropped and augmented.

What is measured on the training data is plain JSON, so that a later command can prepare data alike.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from headrace.stages import transforms

from .._fields import Data
from .._reading import (
    Array,
    channels_first,
    channels_last,
    is_pixels,
    planar,
    thread_safe,
    to_channels_first,
    type_name,
)
from ._models import Recipe
from ._passes import Scaling, check_finite, measure, numeric_shape, some_samples
from ._table import Table, measure_table

#: Images that all have one size, of at most this, are used as they are.
_SMALL_SIDE = 64
_IMAGES_MEASURED = 64
#: ImageNet's crops go down to 0.08 of the area, which pays only over a hundred epochs or so.
_CROP_AREAS = (0.35, 1.0)
_CENTRE_SHARE = 0.875

_PIXELS = {"mean": 0, "deviation": 255}

Inputs: TypeAlias = "Arrays | Pictures | Table"


def measure_inputs(data: Data, training: Array, recipe: Recipe, size: int | None) -> dict[str, Any]:
    """What `saved_inputs` needs, from the rows marked in `training`."""
    field = None if data.is_table else data.reader.fields["samples"]
    if field and is_pixels(field) and (None in field.shape or size or recipe.always_augments):
        # A response, such as a position or an area, might not survive a crop or a flip.
        return measure_pictures(data, training, recipe, size, augment=data.target == "labels")
    if size:
        held = f"{type_name(field)} of shape {field.shape}" if field else "none"
        raise ValueError(
            f"--image-size resizes image files and uint8 images, but {data.name('samples')} holds {held}. "
            "Leave it out."
        )
    if field is None:
        return measure_table(data, training)
    stored = numeric_shape(data, "samples")
    if is_pixels(field):
        return {"shape": planar(stored), **_PIXELS}
    if recipe.wants_images and len(stored) in (2, 3):
        plane = (0, 1) if channels_last(stored) or len(stored) == 2 else (1, 2)
        return {"shape": planar(stored), **measure(data, "samples", training, pooled=plane).describe()}
    return {"shape": stored, **measure(data, "samples", training).describe()}


def saved_inputs(saved: Mapping[str, Any], data: Data, recipe: Recipe) -> Inputs:
    if "resize" in saved:
        return Pictures(saved)
    is_table = "flagged" in saved or (data.is_table and len(saved["shape"]) == 1)
    return Table(saved) if is_table else Arrays(saved, recipe)


class Arrays:
    """Images of bytes are divided by 255, and all else is standardised. Images get their channels first."""

    def __init__(self, saved: Mapping[str, Any], recipe: Recipe) -> None:
        #: The shape of one sample as the network gets it.
        self.shape = tuple(saved["shape"])
        self._is_pixels = all(saved[key] == value for key, value in _PIXELS.items())
        self._is_image = self._is_pixels or (recipe.wants_images and len(self.shape) == 3)
        self._scaling = scaling = Scaling.saved(saved)
        if self._is_image:
            self._scaling = Scaling(scaling.mean.reshape(-1, 1, 1), scaling.deviation.reshape(-1, 1, 1))

    def check(self, data: Data) -> None:
        """Refuse other data that is unlike the training data."""
        shape = numeric_shape(data, "samples")
        if (planar(shape) if self._is_image else shape) != self.shape:
            raise ValueError(
                f"{data.name('samples')} has samples of shape {shape}, but the model is trained on "
                f"{self.shape}. Give data of that shape."
            )
        if is_pixels(data.reader.fields["samples"]) != self._is_pixels:
            raise ValueError(
                f"only one of the training data and {data.title} holds uint8 pixels, so they would be scaled "
                "differently. Save both with the same type."
            )
        if not self._is_pixels:
            check_finite(data, "samples")

    def geometry(self, data: Data, *, training: bool) -> list[Any]:
        """The transforms up to samples of `shape`. Pixels stay uint8."""
        stored = data.reader.fields["samples"].shape

        @thread_safe
        def prepare(batch: dict[str, Any]) -> dict[str, Any]:
            samples = channels_first(batch["samples"], stored) if self._is_image else batch["samples"]
            return {**batch, "samples": samples if self._is_pixels else self._scaling.apply(samples)}

        return [] if self._is_pixels and self.shape == stored else [prepare]

    def arithmetic(self) -> list[Any]:
        return [transforms.ToFloat()] if self._is_pixels else []


def measure_pictures(
    data: Data, training: Array, recipe: Recipe, size: int | None, *, augment: bool
) -> dict[str, Any]:
    """What `Pictures` needs, from a few images spread over `training`."""
    stored = data.reader.fields["samples"].shape
    shapes, moments, coloured = [], [], False
    for sample in some_samples(data, np.flatnonzero(training), _IMAGES_MEASURED):
        image = channels_first(sample["samples"][None], stored)[0]
        shapes.append(image.shape)
        thinned = image[:, :: 1 + image.shape[1] // 128, :: 1 + image.shape[2] // 128] / 255
        moments.append([thinned.mean((1, 2)), np.square(thinned).mean((1, 2))])
        coloured |= bool((thinned != thinned[0]).any())
    mean, square = np.mean(moments, axis=0)
    deviation = np.sqrt(np.maximum(square - mean**2, 1e-4))

    channels, *sides = shapes[0]
    small = len(set(shapes)) == 1 and max(sides) <= _SMALL_SIDE and (size is None or sides == [size, size])
    if not small:
        sides = [size or min(recipe.image_size, int(np.median([min(shape[1:]) for shape in shapes])))] * 2
    return {
        "shape": (channels, *sides),
        "resize": round(sides[0] / _CENTRE_SHARE) if augment and not small else sides,
        "mean": (255 * mean.round(3)).round(3).tolist(),
        "deviation": (255 * deviation.round(3)).round(3).tolist(),
        # Small grey images are often digits or letters, which a mirror would change.
        "moves": ["shift", "flip"][: 1 + coloured] if augment and small and recipe.always_augments else [],
    }


class Pictures:
    """uint8 images, from files or arrays."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        #: The shape of one sample as the network gets it.
        self.shape = tuple(saved["shape"])
        self._resize, self._moves = saved["resize"], saved.get("moves", [])
        self._mean, self._deviation = (np.divide(saved[x], 255).round(3).tolist() for x in _PIXELS)

    def check(self, data: Data) -> None:
        """Refuse other data that is unlike the training data. Its images may have other sizes."""
        field = data.reader.fields["samples"]
        if not is_pixels(field) or planar(field.shape)[0] != self.shape[0]:
            raise ValueError(
                f"{data.name('samples')} holds {type_name(field)} of shape {field.shape}, but the model is "
                f"trained on uint8 images with {self.shape[0]} channels. Give such images."
            )

    def geometry(self, data: Data, *, training: bool) -> list[Any]:
        """The transforms up to uint8 images of `shape`."""
        stored, size = data.reader.fields["samples"].shape, self.shape[1:]
        steps: list[Any] = [] if planar(stored) == stored else [to_channels_first(stored)]
        crops = isinstance(self._resize, int)
        if crops and training:
            crop = transforms.RandomResizedCrop(size, scale=_CROP_AREAS)
            return [*steps, crop, transforms.RandomHorizontalFlip()]
        if crops:
            return [*steps, transforms.Resize(self._resize), transforms.CenterCrop(size)]
        if planar(stored)[1:] != size:
            steps.append(transforms.Resize(size))
        if training and "shift" in self._moves:
            steps.append(transforms.RandomCrop(size, padding=min(size) // 8))
        if training and "flip" in self._moves:
            steps.append(transforms.RandomHorizontalFlip())
        return steps

    def arithmetic(self) -> list[Any]:
        return [transforms.ToFloat(), transforms.Normalize(self._mean, self._deviation)]
