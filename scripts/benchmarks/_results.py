"""What a workload found, and its table."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from ._workload import Setting


class Result(NamedTuple):
    name: str
    setting: Setting
    #: The ratio of Headrace's figure to this contender's that the project aims for.
    target: float | None
    #: The figure of each round.
    figures: Sequence[float]
    #: The CPU seconds of all its processes, for as much work as the comparison's `work` says.
    cpu: float | None = None
    #: Its peak, in bytes of proportional set size (PSS) summed over its processes.
    memory: float | None = None


class Comparison(NamedTuple):
    title: str
    #: Headrace comes first.
    results: Sequence[Result]
    unit: str = "Samples/s"
    #: True for times and sizes. Ratios are then taken the other way round, so above 1 Headrace always wins.
    less_is_better: bool = False
    work: str = "10,000 samples"
    #: The most memory that Headrace aims to take, as a multiple of the last contender's.
    memory_target: float | None = None

    def ratios(self, peer: Result) -> tuple[float, float, float]:
        """The quartiles of Headrace's ratio. Each is taken within a round, so the machine's drift cancels."""
        ratios = np.divide(self.results[0].figures, peer.figures)
        low, middle, high = np.percentile(1 / ratios if self.less_is_better else ratios, [25, 50, 75])
        return low, middle, high

    def __str__(self) -> str:
        head = ["Contender", "Setting", self.unit, "Ratio", "Middle half", "Target"]
        rows = [[*head, f"CPU s per {self.work}", "Peak MB"], *map(self._row, self.results)]
        filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
        table = markdown([list(row) for row in zip(*filled, strict=True)])
        return "\n\n".join([self.title, table, *self._memory_note()])

    def _memory_note(self) -> list[str]:
        ours, peer = self.results[0], self.results[-1]
        if not (self.memory_target and ours.memory and peer.memory):
            return []
        ratio = ours.memory / peer.memory
        target = outcome(f"{self.memory_target:g}", ratio <= self.memory_target)
        return [f"Headrace's peak memory is {number(ratio)} times that of {peer.name} (target {target})."]

    def _row(self, result: Result) -> list[str]:
        low, middle, high = self.ratios(result)
        ratio = (
            ["", ""] if result is self.results[0] else [number(middle), f"{number(low)} to {number(high)}"]
        )
        target = "" if result.target is None else outcome(f"{result.target:g}", middle >= result.target)
        cpu = "" if result.cpu is None else number(result.cpu)
        memory = "" if result.memory is None else number(result.memory / 1e6)
        figure = number(median(result.figures))
        return [result.name, describe(result.setting), figure, *ratio, target, cpu, memory]


def number(value: float) -> str:
    """With three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:#.3g}"


def outcome(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else 'missed'}"


def describe(setting: Setting) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items())


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
