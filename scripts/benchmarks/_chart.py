"""All comparisons in one picture: a bar per peer, from an even result to Headrace's ratio."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ._results import Comparison, describe, number

_WIN, _LOSS, _INK = "#2a78b5", "#d1603d", "#333333"
_TICKS = (0.25, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    lines = sum(len(comparison.results) for comparison in comparisons)
    figure = Figure(figsize=(10, 1 + 0.21 * lines), layout="constrained")
    axes = figure.subplots()
    labels: list[str] = []
    headings = []
    for comparison in comparisons:
        headings.append(len(labels))
        labels.append(re.sub(r":.*| \(.*;.*", "", comparison.title))
        names = [result.name for result in comparison.results]
        for peer in comparison.results[1:]:
            line = len(labels)
            labels.append(peer.name + (f", {describe(peer.setting)}" if names.count(peer.name) > 1 else ""))
            low, middle, high = comparison.ratios(peer)
            axes.barh(line, middle - 1, left=1, height=0.7, color=_WIN if middle >= 1 else _LOSS)
            axes.plot([low, high], [line, line], color=_INK, linewidth=1)
            axes.text(max(high, 1) * 1.05, line, number(middle), va="center", fontsize=8)
    axes.set_xscale("log")
    axes.margins(x=0.08)
    left, right = axes.get_xlim()
    ticks = [tick for tick in _TICKS if left <= tick <= right]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel("Times better than the peer (median, middle half)")
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    for line in headings:
        axes.get_yticklabels()[line].set_fontweight("bold")
    axes.set_ylim(len(labels), -1)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
