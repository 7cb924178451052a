"""A cell that holds a list of images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._data._columns import stack
from ..._data._encoded import Encoded, Undecodable


class SeveralImages(Encoded):
    def __init__(self, images: list[Encoded]) -> None:
        super().__init__(b"", images[0].place if images else "an empty list")
        self._images = images

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in self._images)

    def parts(self) -> Sequence[Encoded]:
        return self._images

    def decode(self) -> Any:
        """One array, or a list of them if they differ in size."""
        try:
            images = [image.decode() for image in self._images]
        except Undecodable as error:
            # The loader finds the sample by its row, and names the file by `place`.
            self.place = error.value.place
            raise Undecodable(self, error.reason) from None
        return stack(images) if images else np.empty((0, 3, 0, 0), np.uint8)
