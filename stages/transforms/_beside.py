"""The fields that move with an image while it takes the image path, which sees only the named ones."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._data._encoded import Encoded
from .._data._images import EncodedImage, OpenJpeg, image_kind
from .._data._parcel import Parcel
from ._alike import Shape, shapes_in
from ._geometry import Geometric
from ._steps import Step


def measured(batch: Parcel, steps: Sequence[Step]) -> list[Shape]:
    """The height and width of each image before the `steps`, or nothing if no other field can move in them.

    Files other than JPEG are decoded for that, and stay so in `batch`.
    """
    if not any(isinstance(x.transform, Geometric) and x.transform._may_move_others(batch) for x in steps):
        return []
    if not isinstance(column := batch.columns.get("samples"), list):
        return [shape[-2:] for shape in shapes_in(column)]
    opened = list(map(_opened, column))
    batch.columns["samples"] = [
        x if isinstance(y, OpenJpeg) else y for x, y in zip(column, opened, strict=True)
    ]
    return [x.size if isinstance(x, OpenJpeg) else shapes_in([x])[0][-2:] for x in opened]


def _opened(row: Any) -> Any:
    is_jpeg = isinstance(row, EncodedImage) and image_kind(row.data) == "JPEG"
    if is_jpeg and isinstance(opened := row.open(), OpenJpeg):
        return opened
    return row.decode() if isinstance(row, Encoded) else row


def with_sizes(steps: Sequence[Step], sizes: list[Shape]) -> Iterator[tuple[Step, list[Shape]]]:
    """Each geometric step, with the sizes at which the images reached it."""
    for step in steps if sizes else ():
        if isinstance(step.transform, Geometric):
            yield step, sizes
            after = {size: step.transform._size_after(size) for size in set(sizes)}
            sizes = [after[size] for size in sizes]
