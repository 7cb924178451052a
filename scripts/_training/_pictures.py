"""The recipe for images: their size, their augmentation and their normalisation."""

from typing import Any

import numpy as np

from headrace.stages import transforms

from .._fields import Data
from .._reading import Array, channels_last
from ._data import some_samples
from ._inputs import is_pixels

#: Images that all have one size, of at most this, are used as they are.
_SMALL_SIDE = 64
_IMAGES_MEASURED = 64
#: ImageNet's crops go down to 0.08 of the area, which pays only over a hundred epochs or so.
_CROP_AREAS = (0.35, 1.0)
_CENTRE_SHARE = 0.875


class Pictures:
    """uint8 images, from files or arrays. What it measures comes from a few, spread over `training`.

    `size` is the user's choice, and `largest` the model's. `augment` is for large images, and
    `augment_small` for small ones.
    """

    def __init__(
        self,
        data: Data,
        training: Array,
        *,
        size: int | None,
        largest: int,
        augment: bool,
        augment_small: bool,
    ) -> None:
        self._stored = data.reader.fields["samples"].shape
        shapes, moments, self._coloured = [], [], False
        for sample in some_samples(data, np.flatnonzero(training), _IMAGES_MEASURED):
            image = _channels_first(sample["samples"][None], self._stored)[0]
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
        self._augment = augment and (augment_small or not self._small)
        side = size or min(largest, int(np.median([min(shape[1:]) for shape in shapes])))
        #: The shape of one sample as the network gets it.
        self.shape = (channels, *sides) if self._small else (channels, side, side)
        self._crops = augment and not self._small

    def check(self, test: Data) -> None:
        """Refuse test data that is unlike the training data. Its images may have other sizes."""
        field = test.reader.fields["samples"]
        if not is_pixels(test) or _channel_count(field.shape) != self.shape[0]:
            raise ValueError(
                f"{test.name('samples')} holds {field.dtype} of shape {field.shape}, but the model is "
                f"trained on uint8 images with {self.shape[0]} channels. Give --test such images."
            )

    def arithmetic(self) -> list[Any]:
        return [transforms.ToFloat(), transforms.Normalize(self._mean, self._deviation)]

    def geometry(self, data: Data, *, training: bool) -> list[Any]:
        """The transforms up to uint8 images of `shape`."""
        stored, size = data.reader.fields["samples"].shape, self.shape[1:]
        steps: list[Any] = []
        if len(stored) == 2 or channels_last(stored):
            steps.append(lambda batch: {**batch, "samples": _channels_first(batch["samples"], stored)})
        if self._crops and training:
            crop = transforms.RandomResizedCrop(size, scale=_CROP_AREAS)
            return [*steps, crop, transforms.RandomHorizontalFlip()]
        if self._crops:
            return [*steps, transforms.Resize(round(size[0] / _CENTRE_SHARE)), transforms.CenterCrop(size)]
        if (stored[:2] if steps else stored[1:]) != size:
            steps.append(transforms.Resize(size))
        if self._augment and training:
            steps.append(transforms.RandomCrop(size, padding=min(size) // 8))
            # Small grey images are often digits or letters, which a mirror would change.
            if self._coloured:
                steps.append(transforms.RandomHorizontalFlip())
        return steps

    def describe(self) -> dict[str, object]:
        resize = round(self.shape[1] / _CENTRE_SHARE) if self._crops else self.shape[1:]
        mean, deviation = (np.multiply(x, 255).round(3).tolist() for x in (self._mean, self._deviation))
        return {"shape": self.shape, "resize": resize, "mean": mean, "deviation": deviation}


def _channel_count(stored: tuple[Any, ...]) -> Any:
    return 1 if len(stored) == 2 else stored[2 if channels_last(stored) else 0]


def _channels_first(images: Any, stored: tuple[int | None, ...]) -> Any:
    if isinstance(images, list):
        return [_channels_first(image[None], stored)[0] for image in images]
    if len(stored) == 2:
        return images[:, None]
    return np.moveaxis(images, -1, 1) if channels_last(stored) else images
