"""From stored samples to what the network takes: arrays are scaled, and pictures cropped and augmented."""

from typing import Any

import numpy as np

from headrace.stages import transforms

from .._fields import Data
from .._reading import Array, channels_first, channels_last, is_pixels, planar, thread_safe, to_channels_first
from ._models import Recipe
from ._passes import check_finite, measure, numeric_shape, some_samples

#: Images that all have one size, of at most this, are used as they are.
_SMALL_SIDE = 64
_IMAGES_MEASURED = 64
#: ImageNet's crops go down to 0.08 of the area, which pays only over a hundred epochs or so.
_CROP_AREAS = (0.35, 1.0)
_CENTRE_SHARE = 0.875


def choose_inputs(data: Data, training: Array, recipe: Recipe, size: int | None) -> "Arrays | Pictures":
    field = data.reader.fields["samples"]
    if is_pixels(field) and (None in field.shape or size or recipe.always_augments):
        # A response, such as a position or an area, might not survive a crop or a flip.
        return Pictures(data, training, recipe, size, augment=data.target == "labels")
    if size:
        raise ValueError(
            f"--image-size resizes image files and uint8 images, but {data.name('samples')} holds "
            f"{field.dtype} of shape {field.shape}. Leave it out."
        )
    return Arrays(data, training, recipe)


class Arrays:
    """Images of bytes are divided by 255, and all else is standardised. Images get their channels first."""

    def __init__(self, data: Data, training: Array, recipe: Recipe) -> None:
        self._stored = stored = numeric_shape(data, "samples")
        self._is_pixels = is_pixels(data.reader.fields["samples"])
        self._is_image = self._is_pixels or (recipe.wants_images and len(stored) in (2, 3))
        #: The shape of one sample as the network gets it.
        self.shape = planar(stored) if self._is_image else stored or (1,)
        self._scaling = None
        if not self._is_pixels:
            plane = (0, 1) if channels_last(stored) or len(stored) == 2 else (1, 2)
            self._scaling = measure(data, "samples", training, pooled=plane if self._is_image else ())

    def check(self, test: Data) -> None:
        """Refuse test data that is unlike the training data."""
        shape = numeric_shape(test, "samples")
        if shape != self._stored:
            raise ValueError(
                f"{test.name('samples')} has samples of shape {shape}, but the model is trained on "
                f"{self._stored}. Give --test data of that shape."
            )
        if is_pixels(test.reader.fields["samples"]) != self._is_pixels:
            raise ValueError(
                f"only one of DATA and {test.title} holds uint8 pixels, so they would be scaled differently. "
                "Save both with the same type."
            )
        if not self._is_pixels:
            check_finite(test, "samples")

    def geometry(self, data: Data, *, training: bool) -> list[Any]:
        """The transforms up to samples of `shape`. Pixels stay uint8."""
        return [] if self._is_pixels and self.shape == self._stored else [self._prepare]

    def arithmetic(self) -> list[Any]:
        return [transforms.ToFloat()] if self._is_pixels else []

    def describe(self) -> dict[str, object]:
        scaling = {"mean": 0, "deviation": 255} if self._scaling is None else self._scaling.describe()
        return {"shape": self.shape, **scaling}

    @thread_safe
    def _prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        samples = batch["samples"] if self._scaling is None else self._scaling.apply(batch["samples"])
        if self._is_image:
            samples = channels_first(samples, self._stored)
        return {**batch, "samples": samples.reshape(len(samples), *self.shape)}


class Pictures:
    """uint8 images, from files or arrays. What it measures comes from a few, spread over `training`."""

    def __init__(
        self, data: Data, training: Array, recipe: Recipe, size: int | None, *, augment: bool
    ) -> None:
        stored = data.reader.fields["samples"].shape
        shapes, moments, self._coloured = [], [], False
        for sample in some_samples(data, np.flatnonzero(training), _IMAGES_MEASURED):
            image = channels_first(sample["samples"][None], stored)[0]
            shapes.append(image.shape)
            thinned = image[:, :: 1 + image.shape[1] // 128, :: 1 + image.shape[2] // 128] / 255
            moments.append([thinned.mean((1, 2)), np.square(thinned).mean((1, 2))])
            self._coloured |= bool((thinned != thinned[0]).any())
        mean, square = np.mean(moments, axis=0)
        self._mean = mean.round(3).tolist()
        self._deviation = np.sqrt(np.maximum(square - mean**2, 1e-4)).round(3).tolist()

        channels, *sides = shapes[0]
        uniform = len(set(shapes)) == 1 and max(sides) <= _SMALL_SIDE
        self._small = uniform and (size is None or sides == [size, size])
        self._augment = augment and (recipe.always_augments or not self._small)
        side = size or min(recipe.image_size, int(np.median([min(shape[1:]) for shape in shapes])))
        #: The shape of one sample as the network gets it.
        self.shape = (channels, *sides) if self._small else (channels, side, side)
        self._crops = augment and not self._small

    def check(self, test: Data) -> None:
        """Refuse test data that is unlike the training data. Its images may have other sizes."""
        field = test.reader.fields["samples"]
        if not is_pixels(field) or planar(field.shape)[0] != self.shape[0]:
            raise ValueError(
                f"{test.name('samples')} holds {field.dtype} of shape {field.shape}, but the model is "
                f"trained on uint8 images with {self.shape[0]} channels. Give --test such images."
            )

    def geometry(self, data: Data, *, training: bool) -> list[Any]:
        """The transforms up to uint8 images of `shape`."""
        stored, size = data.reader.fields["samples"].shape, self.shape[1:]
        steps: list[Any] = [] if planar(stored) == stored else [to_channels_first(stored)]
        if self._crops and training:
            crop = transforms.RandomResizedCrop(size, scale=_CROP_AREAS)
            return [*steps, crop, transforms.RandomHorizontalFlip()]
        if self._crops:
            return [*steps, transforms.Resize(round(size[0] / _CENTRE_SHARE)), transforms.CenterCrop(size)]
        if planar(stored)[1:] != size:
            steps.append(transforms.Resize(size))
        if self._augment and training:
            steps.append(transforms.RandomCrop(size, padding=min(size) // 8))
            # Small grey images are often digits or letters, which a mirror would change.
            if self._coloured:
                steps.append(transforms.RandomHorizontalFlip())
        return steps

    def arithmetic(self) -> list[Any]:
        return [transforms.ToFloat(), transforms.Normalize(self._mean, self._deviation)]

    def describe(self) -> dict[str, object]:
        resize = round(self.shape[1] / _CENTRE_SHARE) if self._crops else self.shape[1:]
        mean, deviation = (np.multiply(x, 255).round(3).tolist() for x in (self._mean, self._deviation))
        return {"shape": self.shape, "resize": resize, "mean": mean, "deviation": deviation}
