"""Turns stored samples into what the network takes."""

from typing import Any

import numpy as np

from headrace.stages import transforms

from .._fields import Data
from .._reading import Array, channels_last
from ._data import numeric_shape
from ._scaling import check_finite, measure


class Inputs:
    """Images of bytes are divided by 255, and all else is standardised. Images get their channels first."""

    def __init__(self, data: Data, training: Array, *, wants_images: bool) -> None:
        self._stored = stored = numeric_shape(data, "samples")
        self._is_pixels = is_pixels(data)
        is_image = self._is_pixels or (wants_images and len(stored) in (2, 3))
        self._channels_last = is_image and channels_last(stored)
        #: The shape of one sample as the network gets it.
        self.shape = stored or (1,)
        if self._channels_last:
            self.shape = (stored[2], *stored[:2])
        elif is_image and len(stored) == 2:
            self.shape = (1, *stored)
        self._scaling = None
        if not self._is_pixels:
            plane = (0, 1) if self._channels_last or len(stored) == 2 else (1, 2)
            self._scaling = measure(data, "samples", training, pooled=plane if is_image else ())

    def check(self, test: Data) -> None:
        """Refuse test data that is unlike the training data."""
        shape = numeric_shape(test, "samples")
        if shape != self._stored:
            raise ValueError(
                f"{test.name('samples')} has samples of shape {shape}, but the model is trained on "
                f"{self._stored}. Give --test data of that shape."
            )
        if is_pixels(test) != self._is_pixels:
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

    def _prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        samples = batch["samples"] if self._scaling is None else self._scaling.apply(batch["samples"])
        if self._channels_last:
            samples = np.ascontiguousarray(np.moveaxis(samples, -1, 1))
        return {**batch, "samples": samples.reshape(len(samples), *self.shape)}


def is_pixels(data: Data) -> bool:
    field = data.reader.fields["samples"]
    return bool(field.dtype == np.uint8) and len(field.shape) in (2, 3)
