"""Transforms that change the targets. A sample's result depends on its place in its batch."""

import math
from collections.abc import Sequence

import numpy as np

from ...pipeline._internal import whole_number
from .._data._columns import Array
from .._data._parcel import Parcel
from .._data._random import Draws
from ._alike import fields_alike, shapes_in
from ._arguments import Fields, field_names
from ._transform import Transform, blocks, check_row_count, numeric_column, put_rounded, white_of


class GANLabels(Transform):
    """Set `field` to int64 labels for a discriminator, adding it if the batch lacks it.

    With `value` 1 every sample gets 1. With 0, the first half of each global batch gets 1 and the rest 0.
    """

    def __init__(self, value: int, *, field: str = "labels") -> None:
        if value not in (0, 1):
            raise ValueError(f"value={value!r} is unknown. Use 1 for all real, or 0 for half real.")
        self.value = value
        super().__init__(fields=field)

    def _run(self, parcel: Parcel, draws: Draws) -> None:
        halves = np.repeat(parcel.global_sizes, np.diff(parcel.bounds)) // 2
        is_real = ((parcel.positions - parcel.origin) % parcel.batch_size < halves) | bool(self.value)
        parcel.columns[self.fields[0]] = is_real.astype(np.int64)


class MixUp(Transform):
    """Blend each sample with the one before it in this rank's share of its batch; the first takes the last.

    Each sample draws its own weight from Beta(`alpha`, `alpha`).

    Args:
        num_classes: Integer targets other than `responses` become this many float32 probabilities.
        fields: The inputs. uint8 and uint16 are rounded and keep their type.
        targets: By default `labels` and `responses`, whichever the batch has.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        fields: Fields = "samples",
        targets: Fields | None = None,
    ) -> None:
        if not 0 < alpha < math.inf:
            raise ValueError(f"alpha={alpha!r} gives no distribution. Give a number above 0, such as 0.2.")
        self.alpha = alpha
        self.num_classes = None if num_classes is None else whole_number("num_classes", num_classes, 1)
        self.targets = None if targets is None else field_names(targets)
        super().__init__(fields=fields)
        if both := set(self.fields) & set(self.targets or ()):
            raise ValueError(f"targets and fields both name {min(both)!r}. List it in one of them.")

    def _run(self, parcel: Parcel, draws: Draws) -> None:
        arrays = {name: _one_array(parcel, name) for name in self.fields}
        arrays |= {name: self._as_target(parcel, name) for name in self._targets_in(parcel)}
        if self.targets is None:
            self._refuse_masks(parcel, arrays)
        bounds = np.array(parcel.bounds)
        partners = np.arange(len(parcel.indices)) - 1
        partners[bounds[:-1]] = bounds[1:] - 1
        weights = _symmetric_beta(self.alpha, draws.uniform(2))
        parcel.columns.update({name: _blend(rows, partners, weights) for name, rows in arrays.items()})

    def _refuse_masks(self, parcel: Parcel, blended: dict[str, Array]) -> None:
        remedy = "List the fields to blend in targets=, which leaves out all others."
        if left := fields_alike(parcel, blended, shapes_in(blended[self.fields[0]]), remedy):
            raise ValueError(
                f"field {left[0]!r} has the image's height and width, and would describe only one of the two "
                f"images in a blend. {remedy}"
            )

    def _targets_in(self, parcel: Parcel) -> Sequence[str]:
        if self.targets is not None:
            return self.targets
        usual = [name for name in ("labels", "responses") if name in parcel.columns]
        if not usual:
            raise ValueError(
                f"the batch has {list(parcel.columns)} but no 'labels' or 'responses', so the targets would "
                "not match the mixed samples. Name them with targets=, or pass targets=() if there are none."
            )
        return usual

    def _as_target(self, parcel: Parcel, name: str) -> Array:
        """A target as floats that mean something when blended."""
        rows = _one_array(parcel, name)
        if name != "responses":
            if rows.ndim == 1 and rows.dtype.kind in "biu":
                return self._one_hot(name, rows, parcel)
            wrong_shape = self.num_classes is not None and rows.shape[1:2] != (self.num_classes,)
            if wrong_shape or (rows.dtype.kind in "iu" and ((rows < 0) | (rows > 1)).any()):
                raise ValueError(
                    f"field {name!r} has {rows.dtype} rows of shape {rows.shape[1:]}, which are neither one "
                    f"integer class nor one probability per class (num_classes={self.num_classes}). Convert "
                    "them first; for quantities, use floats and leave out num_classes."
                )
        return rows.astype(np.float32) if rows.dtype.kind in "biu" else rows

    def _one_hot(self, name: str, labels: Array, parcel: Parcel) -> Array:
        if self.num_classes is None:
            raise ValueError(
                f"field {name!r} holds class numbers, and a blend of two is no class. Pass num_classes= to "
                f"mix them as probabilities, or put ToFloat(fields={name!r}) first if they are quantities."
            )
        if len(wrong := ((labels < 0) | (labels >= self.num_classes)).nonzero()[0]):
            raise ValueError(
                f"sample {parcel.indices[wrong[0]]} has {labels[wrong[0]]} in field {name!r}, which is not "
                f"one of the classes 0 to {self.num_classes - 1}. Correct it, or num_classes."
            )
        probabilities = np.zeros((len(labels), self.num_classes), np.float32)
        probabilities[np.arange(len(labels)), labels.astype(np.intp)] = 1
        return probabilities


def _one_array(parcel: Parcel, name: str) -> Array:
    column = numeric_column(parcel, name)
    check_row_count(parcel, name, column)
    if isinstance(column, list):
        shapes = list(dict.fromkeys(row.shape for row in column))[:2]
        raise ValueError(
            f"field {name!r} has samples of shapes {' and '.join(map(str, shapes))}, which cannot be "
            "blended. Crop, resize or pad them to one shape before MixUp."
        )
    return column


def _blend(rows: Array, partners: Array, weights: Array) -> Array:
    is_plain_integer = rows.dtype.kind in "biu" and white_of(rows.dtype) is None
    mixed = np.empty(rows.shape, np.float32 if is_plain_integer else rows.dtype)
    precision = np.promote_types(mixed.dtype, np.float32)
    weights = weights.reshape(-1, *[1] * (rows.ndim - 1))
    for block in blocks(rows):
        values = rows[block] * weights[block].astype(precision)
        values += rows[partners[block]] * (1 - weights[block]).astype(precision)
        put_rounded(mixed[block], values)
    # Rounding would change a sample that is its own partner.
    alone = partners == np.arange(len(rows))
    mixed[alone] = rows[alone]
    return mixed


def _symmetric_beta(alpha: float, uniform: Array) -> Array:
    """Beta(alpha, alpha) from two uniform draws, with no rejection.

    It is (1 + t / sqrt(n + t²)) / 2 for Student's t with n = 2 alpha, and t has a polar formula.
    """
    rest = (1 - uniform[0]) ** (1 / alpha)
    side = np.sqrt(1 - rest) * np.cos(2 * np.pi * uniform[1])
    weights: Array = (1 + side / np.sqrt(rest + side**2)) / 2
    return weights
