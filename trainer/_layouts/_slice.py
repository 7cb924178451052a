"""Cutting each sample into pieces."""

import operator
from collections.abc import Iterable
from itertools import pairwise

import torch


class Slice(torch.nn.Module):
    """Returns a tuple of views of its input: piece j is `points[j]` up to `points[j + 1]` along `axis`.

    Args:
        axis: An axis of one sample, so 0 is the first after the batch. -1 is the last.
        points: At least two positions, in rising order, such as `reader.slice_points(field)`. They need not
            cover the axis: what they leave out gets a gradient of zero.
    """

    def __init__(self, axis: int, points: Iterable[int]) -> None:
        super().__init__()
        try:
            self.axis = operator.index(axis)
            self.points = tuple(map(operator.index, points))
        except TypeError:
            raise TypeError(
                f"axis={axis!r} and points={points!r} do not name places to cut at. Pass a whole number and "
                "a list of whole numbers."
            ) from None
        _check_points(list(self.points))
        self._lengths = [end - start for start, end in pairwise(self.points)]

    def forward(self, batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._check_fit(batch)
        dim = self.axis + 1 if self.axis >= 0 else self.axis
        before, after = self.points[0], batch.shape[dim] - self.points[-1]
        # One split joins the gradients in one tensor. Indexing would fill one of the whole size per piece.
        lengths = ([before] if before else []) + self._lengths + ([after] if after else [])
        first = 1 if before else 0
        return batch.split_with_sizes(lengths, dim)[first : first + len(self._lengths)]

    def extra_repr(self) -> str:
        return f"axis={self.axis}, points={list(self.points)}"

    def _check_fit(self, batch: torch.Tensor) -> None:
        if not isinstance(batch, torch.Tensor):
            raise TypeError(
                f"Slice was given a {type(batch).__name__}, which it cannot cut. Pass one tensor, such as "
                "batch['samples']."
            )
        shape = tuple(batch.shape[1:])
        if not -len(shape) <= self.axis < len(shape):
            raise ValueError(
                f"Samples of shape {shape} have no axis {self.axis} to slice. The axis does not count the "
                "batch: pass 0 for a sample's first axis, or -1 for its last."
            )
        if self.points[-1] > shape[self.axis]:
            raise ValueError(
                f"The slice point {self.points[-1]} is past the end of axis {self.axis} in samples of shape "
                f"{shape}. Pass points up to {shape[self.axis]}; the axis does not count the batch."
            )


def _check_points(points: list[int]) -> None:
    if len(points) < 2:
        raise ValueError(
            f"points={points} bound no piece. Pass at least two points: where the first piece starts, and "
            "where each ends."
        )
    if points != sorted(points):
        raise ValueError(
            f"points={points} are not sorted, so a piece would end before it starts. Pass them in rising "
            "order; they are positions, not lengths."
        )
    if points[0] < 0:
        raise ValueError(f"points={points} start before the axis does. Count them from 0.")
