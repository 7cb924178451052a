"""The monitor: its hold on the terminal, and a run as lines that fit there."""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from rich.cells import cell_len
from rich.console import Console, ScreenContext
from rich.control import Control
from rich.text import Text

from . import _state, _words
from ._folder import Run, read_run, runs_nearby
from ._history import RECENT, Point, Stretch, activities, curves, runs_of, title
from ._records import UNNAMED

_SECONDS_PER_READING = 2.0
_SECONDS_PER_SIZE_CHECK = 0.1
#: A script that calls `train` several times is "finished" between the calls, so one such reading is no end.
_READINGS_TO_END = 3
_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "silent": "red"}
_SHARE_STYLES = dict(zip(_words.SHARES, ("blue", "yellow", "dim"), strict=True))
_RECENT_SECONDS = 30.0
_MOST_ROWS = 8
_BAR = 16
#: A stage's bar follows its rate and its shares.
_BAR_COLUMN = 1 + len(_words.SHARES)

Row = Sequence[str | Text]


def monitor(folder: Path, trainer: int | None, *, once: bool) -> None:
    console = Console()
    run = _read(folder, trainer)
    if not once and console.file.isatty() and not console.is_dumb_terminal and not _ended(run):
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt), console.screen() as display:
                endings = 0
                while endings < _READINGS_TO_END:
                    screen, size = Screen(console, run, time.time()), None
                    due = time.monotonic() + _SECONDS_PER_READING
                    while size is None or time.monotonic() < due:
                        if size != (size := console.size):
                            _draw(display, screen.lines(size.height))
                        time.sleep(_SECONDS_PER_SIZE_CHECK)
                    run = _read(folder, trainer)
                    endings = endings + 1 if _ended(run) else 0
        finally:
            signal.signal(signal.SIGTERM, before)
    console.print(_joined(Screen(console, run, time.time()).lines()))


def _draw(display: ScreenContext, lines: list[Text]) -> None:
    """In one write and over the last frame, so that nothing flickers or scrolls."""
    with display.console:
        display.console.control(Control.home())
        display.update(_joined(lines))


def _read(folder: Path, trainer: int | None) -> Run:
    run = read_run(folder, trainer, glance=True)
    if run.shown.empty and run.shown.number is None and (hint := runs_nearby(folder)):
        return replace(run, notes=[*run.notes, f"This folder has no logs of its own.{hint}"])
    return run


def _ended(run: Run) -> bool:
    """A trainer that fails ends the job, and the others may get no chance to say so."""
    states = {_state.state(trainer, time.time()) for trainer in run.trainers}
    return "failed" in states or states <= {*_state.ENDED}


def _joined(lines: list[Text]) -> Text:
    for line in lines:
        line.rstrip()
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


class Screen:
    """One reading of a run. Users' text only ever becomes `Text`, so nothing in it is taken for markup."""

    def __init__(self, console: Console, run: Run, now: float) -> None:
        self._console, self._run, self._now = console, run, now
        plain = console.options.ascii_only
        self._levels, self._fills = ("_.-=*#", "#-.") if plain else ("▁▂▃▄▅▆▇█", "█▒░")
        self._curves = curves(run.shown)
        self._activity, stretch = next(iter(activities(run.shown).items()), (("", ""), None))
        self._recent = stretch and self._window(stretch)

    def lines(self, height: int | None = None) -> list[Text]:
        """On a short terminal the lists shrink, then the spacing goes, and then the last lines."""
        for rows, spaced in ((_MOST_ROWS, True), (4, True), (4, False), (2, False)):
            makers = [self._heading(), self._verdict(), self._metrics(rows), self._trainers(rows)]
            if self._recent:
                makers += [self._stages(self._recent), self._ranks(self._recent, rows)]
            sections = [section for section in map(list, makers) if section]
            lines = [line for section in sections for line in [Text()] * spaced + section][spaced:]
            if height is None or len(lines) <= height:
                return lines
        room = height or 1
        more = self._text(f"({len(lines) - room + 1} more lines)", "dim")
        return [*lines[: room - 1], more] if room > 2 else lines[:room]

    def _window(self, stretch: Stretch) -> Stretch:
        status = self._run.shown.status
        stretch = stretch.since((status and status.started) or 0.0)
        return stretch.last(_RECENT_SECONDS) if status and status.state == "running" else stretch

    def _heading(self) -> Iterator[Text]:
        trainer, now = self._run.shown, self._now
        word, status = _state.state(trainer, now), trainer.status
        name = self._run.name + ("" if trainer.number is None else f", trainer {trainer.number}")
        yield from self._wrapped(
            self._text(f"{_words.shortened(name, 48)}  ", "bold"),
            self._text(word.upper(), f"bold {_COLOURS.get(word, 'yellow')}"),
            self._text(f" {_state.about_state(trainer, now)}"),
            self._text(f"  {_state.setting(status)}" if status else "", "dim"),
        )
        for line in status.error[-4:] if status else ():
            yield from self._wrapped(self._text(line, "red"))
        if progress := _state.progress(trainer, now):
            bar = Text()
            if progress.share is not None:
                done = int(progress.share * _BAR)
                bar.append(self._fills[0] * done, "green").append(self._fills[2] * (_BAR - done), "dim")
                bar = bar if self._console.width >= 60 else Text()
                bar.append(f"{' ' * bool(bar)}{int(progress.share * 100)}%  ")
            yield from self._wrapped(bar, self._text(progress.text))
        for note in self._run.notes[:3]:
            yield from self._wrapped(self._text(note, "yellow"))

    def _verdict(self) -> Iterator[Text]:
        for number, text in enumerate(_state.verdict(self._run.shown)):
            yield from self._wrapped(
                self._text("" if number else "Verdict: ", "bold yellow"), self._text(text)
            )

    def _metrics(self, most: int) -> Iterator[Text]:
        shown = list(self._curves.items())[:most]
        others = [mode for _, modes in shown for mode in modes if mode not in ("train", RECENT)]
        columns = list(dict.fromkeys(others))[:2]
        rows: list[Row] = [["metric", "train", *columns, "trend"]]
        for key, modes in shown:
            # Of the means by epoch and by interval, the one with more points says more.
            train = max(modes.get("train", []), modes.get(RECENT, []), key=len)
            latest = max(modes.get("train", [])[-1:], modes.get(RECENT, [])[-1:], key=_last_step)
            values = [latest, *(modes.get(mode) for mode in columns)]
            cells = [_words.metric(points[-1][1]) if points else _words.UNKNOWN for points in values]
            rows.append([title(*key), *cells, self._sparkline(train or next(iter(modes.values())))])
        if shown:
            yield from self._table(rows, left=len(rows[0]) - 1)
        if len(self._curves) > most:
            yield self._text(f"and {len(self._curves) - most:,} more", "dim")

    def _trainers(self, most: int) -> Iterator[Text]:
        if self._run.shown.number is not None:
            yield from self._wrapped(self._text(_state.census(self._run, self._now), "bold"))
            yield from self._table(_state.standings(self._run, self._now, most), left=1)

    def _stages(self, stretch: Stretch) -> Iterator[Text]:
        (model, mode), (telling, whose) = self._activity, stretch.telling()
        what = mode if model == UNNAMED else f"{model}, {mode}"
        scope = f"{what}, last {_words.duration(stretch.seconds)}{whose}"
        yield from self._wrapped(self._text("Stages", "bold"), self._text(f" ({scope})", "dim"))
        headings = [Text(name, _SHARE_STYLES.get(name, "")) for name in _words.STAGE_HEADINGS]
        headings.insert(_BAR_COLUMN, Text())
        total, rows = telling.total, [[Text("stage"), *headings]]
        for name in total.stages:
            limits = name == total.bottleneck
            label = self._text(_words.shortened(name, 18) + " <" * limits, "bold yellow" if limits else "")
            cells = [Text(cell) for cell in _words.stage(total, name)]
            cells.insert(_BAR_COLUMN, self._shares(_words.shares(total, name)))
            rows.append([label, *cells])
        yield from self._table(rows)
        for sentence in _words.remarks(total):
            yield from self._wrapped(self._text(sentence))

    def _ranks(self, stretch: Stretch, most: int) -> Iterator[Text]:
        ranks, status = stretch.ranks, self._run.shown.status
        if len(ranks) < 2:
            return
        listed, total = stretch.slowest(ranks, most), max(len(ranks), (status and status.ranks) or 0)
        scope = f" (the slowest {len(listed)} of {total:,})" * (len(listed) < total)
        yield from self._wrapped(self._text("Ranks", "bold"), self._text(scope, "dim"))
        rows: list[Row] = [["rank", "waits: data", "ranks", "checkpoints", "callbacks", "limited by"]]
        for rank in listed:
            name = (
                Text(f"{rank} (straggler)", "bold yellow") if rank == stretch.total.straggler else str(rank)
            )
            waits = map(_words.percent, _words.waits(ranks[rank]))
            rows.append([name, *waits, _words.shortened(ranks[rank].bottleneck or _words.UNKNOWN, 18)])
        if len(listed) < len(ranks) == total:
            columns = zip(*map(_words.waits, ranks.values()), strict=True)
            known = [[x for x in column if x is not None] for column in columns]
            rows.append(["median", *(_words.percent(median(xs) if xs else None) for xs in known), ""])
        yield from self._table(rows, left=5)

    def _sparkline(self, points: list[Point]) -> Text:
        runs = runs_of([y for _, y in points], min(40, max(4, self._console.width - 44)))
        means = [fmean(known) if (known := [y for y in run if y is not None]) else None for run in runs]
        known = [y for y in means if y is not None] or [0.0]
        low, span, top = min(known), max(known) - min(known) or 1.0, len(self._levels) - 1
        return Text(
            "".join(" " if y is None else self._levels[round((y - low) / span * top)] for y in means), "cyan"
        )

    def _shares(self, shares: list[float | None]) -> Text:
        bar, total = Text(), 0.0
        for share, fill, style in zip(shares, self._fills, _SHARE_STYLES.values(), strict=True):
            total = min(1.0, total + max(0.0, share or 0.0))
            bar.append(fill * (round(total * _BAR) - len(bar)), style)
        return bar.append(" " * (_BAR - len(bar)))

    def _table(self, rows: Sequence[Row], left: int = 0) -> Iterator[Text]:
        """Names and one other column to the left, numbers to the right. Columns that do not fit go whole."""
        room = self._console.width
        longest = max(10, room // 4)
        named = [[_words.shortened(n, longest) if isinstance(n, str) else n, *rest] for n, *rest in rows]
        cells = [[self._text(cell) if isinstance(cell, str) else cell for cell in row] for row in named]
        lines = [Text(style="" if row else "underline") for row in range(len(rows))]
        for place, column in enumerate(zip(*cells, strict=True)):
            width = max(cell_len(cell.plain) for cell in column)
            gap = ("  " if room >= 60 else " ") * bool(place)
            if place and len(gap) + width > room - lines[0].cell_len:
                break
            for line, cell in zip(lines, column, strict=True):
                cell.align("left" if place in (0, left) else "right", width)
                line.append(gap).append(cell)
        yield from lines

    def _wrapped(self, *parts: Text) -> Iterator[Text]:
        yield from Text.assemble(*parts).wrap(self._console, self._console.width)

    def _text(self, text: str, style: str = "") -> Text:
        """What the terminal cannot encode is spelled out before it is measured."""
        if self._console.options.ascii_only:
            encoding, text = self._console.encoding, text.replace("\N{MULTIPLICATION SIGN}", "x")
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        return Text(text, style)


def _last_step(points: list[Point]) -> float:
    return points[-1][0] if points else -1
