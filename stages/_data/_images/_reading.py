"""What all the image files of one field are decoded to, so that a batch never mixes types or ranges."""

from typing import NamedTuple

import numpy as np

from .._columns import Array
from .._encoded import Encoded, Undecodable
from ._headers import Contents


class Reading(NamedTuple):
    """For a field whose files keep their values."""

    dtype: str
    #: The axes before the height and width. `None` marks a length that differs between files.
    planes: tuple[int | None, ...]
    #: A target's numbers mean the same in a wider type. A picture's white would not.
    is_target: bool = False
    keeps_alpha: bool = False

    def fitted(self, file: Encoded, values: Array) -> Array:
        """`values`, a file's own, as a new array of this type and with these axes."""
        planes = self.planes or (1,)
        if self.is_target and planes == (1,) and values.shape[:-2] == (3,) and (values == values[0]).all():
            values = values[:1]
        own = values.shape[:-2]
        fits = len(own) == len(planes) and all(x in (None, y) for x, y in zip(planes, own, strict=True))
        if not fits or not np.can_cast(values.dtype, self.dtype, "safe" if self.is_target else "no"):
            raise unlike(file, Contents(values.dtype.name, own, False), _described(self.dtype, planes))
        return np.array(values if self.planes else values[0], self.dtype, order="C")


def unlike(file: Encoded, contents: Contents, others: str) -> Undecodable:
    return Undecodable(
        file,
        f"it holds {_described(contents.dtype, contents.planes)}, unlike most of its field's files, which "
        f"hold {others} (open_data(..., images='rgb') makes 8-bit RGB of them all, and images='stored' lets "
        "the number of bands differ)",
    )


def _described(dtype: str, planes: tuple[int | None, ...]) -> str:
    return f"{dtype} in {' x '.join(str(length or 'any number of') for length in planes)} band(s)"
