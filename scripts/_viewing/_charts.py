"""Charts as inline SVG, about as wide as a phone, with a bounded number of points."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from xml.etree.ElementTree import Element

from ._history import Point, thinned
from ._html import tag
from ._words import shortened

COLOURS = ("s0", "s1", "s2", "s3", "s4", "s5")
FAINT = "faint"
_WIDTH, _HEIGHT = 340, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 326, 10, 164
_POINTS_PER_CHART = 1500
_MOST_DOTS = 15
#: Positive values that span more than this factor get a logarithmic axis.
_LOGARITHMIC = 100


@dataclass(frozen=True)
class Series:
    """Series with one label share an entry in the legend."""

    label: str
    style: str
    points: list[Point]


@dataclass(frozen=True)
class Column:
    """A stretch of the x axis, and the shares stacked on it."""

    start: float
    stop: float
    shares: Sequence[float | None]


@dataclass(frozen=True)
class _Axis:
    share: Callable[[float], float]
    ticks: dict[float, str]


def lines(title: str, x_label: str, series: list[Series], *, from_zero: bool = False) -> Element:
    most = min(450, _POINTS_PER_CHART // max(1, len(series)))
    series = [Series(s.label, s.style, thinned(s.points, most)) for s in series]
    xs = [x for s in series for x, _ in s.points]
    ys = [y for s in series for _, y in s.points if y is not None]
    if not ys:
        return _figure(title, tag("p", "No finite values.", class_="soft"))
    across = _linear(min(0, *xs) if from_zero else min(xs), max(xs), whole=x_label == "step")
    if not from_zero and 1e-100 < min(ys) < max(ys) / _LOGARITHMIC:
        up, title = _logarithmic(min(ys), max(ys)), f"{title} (log scale)"
    else:
        up = _linear(min(0, *ys) if from_zero else min(ys), max(ys), widen=True)
    marks = [mark for s in sorted(series, key=lambda s: s.style != FAINT) for mark in _trace(s, across, up)]
    keys = {s.label: _key(s) for s in series}
    return _figure(title, _plot(title, x_label, across, up, marks), _legend(keys))


def stack(
    title: str, x_label: str, columns: list[Column], styles: dict[str, str], *, whole: bool = False
) -> Element:
    """Shares of time, from the bottom up in the order of `styles`, which are keyed by their labels."""
    across = _linear(columns[0].start, columns[-1].stop, whole=whole)
    up = _Axis(float, {share: f"{share:.0%}" for share in (0, 0.25, 0.5, 0.75, 1)})
    floors, marks = [0.0] * len(columns), []
    for place, (label, style) in enumerate(styles.items()):
        tops = [min(1.0, f + max(0.0, c.shares[place] or 0.0)) for f, c in zip(floors, columns, strict=True)]
        path = "".join(
            f"M{_x(across, column.start)} {_y(up, floor)}V{_y(up, top)}"
            f"H{_x(across, column.stop)}V{_y(up, floor)}z"
            for column, floor, top in zip(columns, floors, tops, strict=True)
            if top - floor > 0.002
        )
        marks.append(tag("path", tag("title", label), d=path, class_=f"{style} area"))
        floors = tops
    keys = {
        label: tag("path", d="M10 0h16v10h-16z", class_=f"{style} area") for label, style in styles.items()
    }
    return _figure(title, _plot(title, x_label, across, up, marks), _legend(keys))


def _trace(series: Series, across: _Axis, up: _Axis) -> Iterator[Element]:
    stretches = [
        [f"{_x(across, x)} {_y(up, y)}" for x, y in points if y is not None]
        for gap, points in groupby(series.points, lambda point: point[1] is None)
        if not gap
    ]
    path = "".join(f"M{'L'.join(stretch)}" for stretch in stretches if len(stretch) > 1)
    few = len(series.points) <= _MOST_DOTS and series.style != FAINT
    dots = "".join(f"M{at}h0" for stretch in stretches if few or len(stretch) == 1 for at in stretch)
    for shape, kind in ((path, "line"), (dots, "dots")):
        if shape:
            yield tag(
                "path", tag("title", shortened(series.label, 60)), d=shape, class_=f"{series.style} {kind}"
            )


def _key(series: Series) -> Element:
    shape, kind = ("M1 5h25", "line") if len(series.points) > 1 else ("M18 5h0", "dots")
    return tag("path", d=shape, class_=f"{series.style} {kind}")


def _plot(title: str, x_label: str, across: _Axis, up: _Axis, marks: list[Element]) -> Element:
    frame = [tag("text", x_label, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 4, text_anchor="middle")]
    for value, label in up.ticks.items():
        frame.append(tag("path", d=f"M{_LEFT} {_y(up, value)}H{_RIGHT}", class_="rule"))
        frame.append(tag("text", label, x=_LEFT - 5, y=_y(up, value), dy=4, text_anchor="end"))
    for value, label in across.ticks.items():
        frame.append(tag("path", d=f"M{_x(across, value)} {_BOTTOM}v4", class_="rule"))
        frame.append(tag("text", label, x=_x(across, value), y=_BOTTOM + 16, text_anchor="middle"))
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag("svg", *frame, *marks, viewBox=box, role="img", aria_label=f"{title}, by {x_label}")


def _figure(title: str, *content: Element) -> Element:
    return tag("figure", tag("figcaption", title), *content)


def _legend(keys: dict[str, Element]) -> Element:
    entries = [
        tag("span", tag("svg", key, width=26, height=10, aria_hidden="true"), shortened(label, 60))
        for label, key in keys.items()
    ]
    return tag("div", *entries, class_="legend")


def _x(axis: _Axis, value: float) -> str:
    return f"{_LEFT + axis.share(value) * (_RIGHT - _LEFT):.4g}"


def _y(axis: _Axis, value: float) -> str:
    return f"{_BOTTOM - axis.share(value) * (_BOTTOM - _TOP):.4g}"


def _linear(low: float, high: float, *, widen: bool = False, whole: bool = False) -> _Axis:
    """Ticks at round numbers; `widen` moves the ends out to ticks."""
    if high - low <= max(1e-100, 1e-6 * abs(high)):
        margin = max(abs(high) / 10, float(whole)) if abs(high) > 1e-100 else 1.0
        low, high = low - margin if low else low, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(next(k * power for k in (1, 2, 5, 10, 20) if (high - low) / (k * power) <= 5), float(whole))
    first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    if widen:
        first, last = math.floor(low / step), math.ceil(high / step)
        low, high = first * step, last * step
    ticks = {k * step: _label(k * step) for k in range(first, last + 1)}
    return _Axis(lambda value: (value - low) / (high - low), ticks)


def _logarithmic(low: float, high: float) -> _Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    ticks = {10.0**k: _label(10.0**k) for k in range(first, last + 1, math.ceil((last - first) / 5))}
    return _Axis(lambda value: (math.log10(value) - first) / (last - first), ticks)


def _label(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < unit * 1000:
            return f"{value / unit:.7g}{suffix}"
    return f"{value:.7g}"
