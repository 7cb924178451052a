"""stages.jsonl, whose old lines are merged so that it never outgrows a bound."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ._json_lines import JsonLines, encode
from ._merging import Line, merge, seconds_of

MOST_BYTES = 8 * 2**20
#: How many ranks have a line for one interval.
MOST_RANKS = 16

#: Keys whose numbers are added up or compared, and so keep more digits than a share needs.
_PRECISE = ("time", "seconds", "values")


class _Entry(NamedTuple):
    time: float
    #: The model and the mode.
    subject: tuple[str, str]
    rank: int
    seconds: float
    line: Line
    text: bytes


class StageLog:
    """All that it knows is in the file, so the bound holds over any number of launches."""

    def __init__(self, path: Path, most_bytes: int = MOST_BYTES) -> None:
        self._file = JsonLines(path)
        self._most_bytes = most_bytes

    def append(self, lines: Iterable[Line]) -> None:
        texts, path = [_encode(line) for line in lines], self._file.path
        size = path.stat().st_size if path.exists() else 0
        if size + sum(map(len, texts)) <= self._most_bytes:
            self._file.append(b"".join(texts))
        else:
            self._file.replace(_shortened([*self._file.read(), *texts], self._most_bytes // 2))


def _shortened(texts: Sequence[bytes], budget: int) -> list[bytes]:
    """The newest lines as they are, in a quarter of the budget, after the others merged to fit the rest."""
    newest = _last_that_fit(texts, budget // 4)
    budget -= sum(map(len, newest))
    entries = list(_parsed(texts[: len(texts) - len(newest)]))
    if not entries:
        return newest
    # Periods are powers of two from the Unix epoch, so that later ones take in earlier ones whole.
    width, latest = 1, max(entry.time for entry in entries)
    while True:
        groups = _grouped(entries, width)
        # Merged lines are a little longer than others, since fewer of their shares are exactly 0 or 1.
        if 1.2 * sum(max(len(entry.text) for entry in group) for group in groups) <= budget or width > latest:
            return [*_last_that_fit([_merged(group) for group in groups], budget), *newest]
        width *= 2


def _grouped(entries: Sequence[_Entry], width: int) -> list[list[_Entry]]:
    """The lines of each period, subject and rank, in order of time."""
    periods: defaultdict[object, defaultdict[int, list[_Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        periods[entry.time // width, entry.subject][entry.rank].append(entry)
    groups: list[list[_Entry]] = []
    for ranks in periods.values():
        groups += (
            sorted(ranks.values(), key=_interest)[-MOST_RANKS:] if len(ranks) > MOST_RANKS else ranks.values()
        )
    return sorted(groups, key=lambda group: (group[-1].time, group[-1].rank))


def _interest(group: Sequence[_Entry]) -> tuple[bool, float, float]:
    """Rank 0 comes first, then stragglers, and then the ranks that were among the slowest for the longest."""
    straggling = sum(entry.seconds for entry in group if entry.line.get("straggler") == entry.rank)
    return group[0].rank == 0, straggling, sum(entry.seconds for entry in group)


def _merged(group: Sequence[_Entry]) -> bytes:
    if len(group) > 1:
        with suppress(KeyError, TypeError, AttributeError):  # a damaged line must not end the training
            return _encode(merge([entry.line for entry in group]))
    return group[-1].text


def _parsed(texts: Iterable[bytes]) -> Iterable[_Entry]:
    for text in texts:
        with suppress(ValueError, KeyError, TypeError, OverflowError):
            line = json.loads(text)
            subject = str(line["model"]), str(line["mode"])
            if 0 <= line["time"] < 2**40:
                yield _Entry(line["time"], subject, int(line["rank"]), seconds_of(line), line, text)


def _last_that_fit(texts: Sequence[bytes], budget: int) -> list[bytes]:
    start = len(texts)
    while start and (budget := budget - len(texts[start - 1])) >= 0:
        start -= 1
    return list(texts[start:])


def _encode(line: Line) -> bytes:
    return encode(_rounded(line))


def _rounded(record: Mapping[str, Any]) -> dict[str, Any]:
    rounded = dict(record)
    for key, value in record.items():
        if key in _PRECISE:
            continue
        if isinstance(value, float):
            rounded[key] = float(f"{value:.5g}")
        elif isinstance(value, dict):
            rounded[key] = _rounded(value)
    return rounded
