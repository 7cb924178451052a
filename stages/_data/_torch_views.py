"""Looking through torch's own views of a dataset."""

from bisect import bisect_right
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def part_beneath(dataset: Any, row: int) -> tuple[Any, int]:
    """The dataset that has a sample, and its row among all those beneath."""
    # A subclass may index in a way of its own.
    if type(dataset) is Subset:
        return part_beneath(dataset.dataset, int(dataset.indices[row]))
    if type(dataset) is ConcatDataset:
        row %= len(dataset)
        place = bisect_right(dataset.cumulative_sizes, row)
        first = dataset.cumulative_sizes[place - 1] if place else 0
        part, row = part_beneath(dataset.datasets[place], row - first)
        return part, first + row
    return dataset, row
