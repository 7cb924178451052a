"""The monitor's layout: a run as lines that fit a terminal."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from . import _load, _standings, _state, _words
from ._curves import RECENT, Point, curves, runs_of, title
from ._folder import Run
from ._records import UNNAMED, Figures

_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "silent": "red"}
_SHARE_STYLES = ("blue", "yellow", "dim")
_RECENT_SECONDS = 30.0
_MOST_ROWS = 8
_BAR = 16

Row = Sequence[str | Text]


class Screen:
    """One reading of a run. Users' text only ever becomes `Text`, so nothing in it is taken for markup."""

    def __init__(self, console: Console, run: Run, now: float) -> None:
        self._console, self._run, self._now = console, run, now
        plain = console.options.ascii_only
        self._levels, self._fills = ("_.-=*#", "#-.") if plain else ("▁▂▃▄▅▆▇█", "█▒░")
        self._curves = curves(run.shown)
        self._activity, self._rounds = next(iter(_load.activities(run.shown).items()), (("", ""), []))
        if self._rounds:
            self._rounds = self._window(self._rounds)
            telling, self._whose = _load.telling(self._rounds)
            self._load, self._ranks = _load.load(telling), _load.by_rank(self._rounds)

    def lines(self, height: int | None = None) -> list[Text]:
        """On a short terminal the lists shrink, then the spacing goes, and then the last lines."""
        for rows, spaced in ((_MOST_ROWS, True), (4, True), (4, False), (2, False)):
            makers = [self._heading(), self._verdict(), self._metrics(rows), self._trainers(rows)]
            if self._rounds:
                makers += [self._stages(), self._rank_list(rows)]
            sections = [section for section in map(list, makers) if section]
            lines = [line for section in sections for line in [Text()] * spaced + section][spaced:]
            if height is None or len(lines) <= height:
                return lines
        room = height or 1
        more = self._text(f"({len(lines) - room + 1} more lines)", "dim")
        return [*lines[: room - 1], more] if room > 2 else lines[:room]

    def _window(self, rounds: list[_load.Round]) -> list[_load.Round]:
        status = self._run.shown.status
        started = (status and status.started) or 0.0
        rounds = [lines for lines in rounds if lines[-1].time >= started] or rounds
        return _load.last(rounds, _RECENT_SECONDS) if status and status.state == "running" else rounds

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
        for line in status.error[-4:] if status else []:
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
        if verdict := _state.verdict(self._run.shown):
            yield from self._wrapped(self._text("Verdict: ", "bold yellow"), self._text(verdict.advice or ""))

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
            yield from self._wrapped(self._text(_standings.census(self._run, self._now), "bold"))
            yield from self._table(_standings.table(self._run, self._now, most), left=1)

    def _stages(self) -> Iterator[Text]:
        model, mode = self._activity
        what = mode if model == UNNAMED else f"{model}, {mode}"
        scope = f"{what}, last {_words.duration(_load.length(self._rounds))}{self._whose}"
        yield from self._wrapped(self._text("Stages", "bold"), self._text(f" ({scope})", "dim"))
        shares = [Text(name, style) for name, style in zip(_words.SHARES, _SHARE_STYLES, strict=True)]
        rows: list[Row] = [["stage", "samples/s", *shares, "", "workers", "bytes/s", "queue", "p50", "p99"]]
        for name, figures in self._load.stages.items():
            limits = name == self._load.bottleneck
            rows.append(
                [
                    self._text(_words.shortened(name, 18) + " <" * limits, "bold yellow" if limits else ""),
                    _words.count(figures["samples_per_second"]),
                    *(_words.percent(figures[share]) for share in _words.SHARES),
                    self._shares(figures),
                    _words.count(figures["workers"] and round(figures["workers"])),
                    _words.size(figures["bytes_per_second"]),
                    _words.percent(figures["queue_fill"]),
                    *(_words.duration(figures[key]) for key in ("p50", "p99")),
                ]
            )
        yield from self._table(rows)
        for sentence in filter(None, [_words.waits(self._load.waits), _words.store(self._load.store)]):
            yield from self._wrapped(self._text(sentence))

    def _rank_list(self, most: int) -> Iterator[Text]:
        ranks, status = self._ranks, self._run.shown.status
        if len(ranks) < 2:
            return
        straggler, total = _load.straggler(self._rounds), max(len(ranks), (status and status.ranks) or 0)
        listed = _load.slowest(ranks, straggler, most)
        scope = f" (the slowest {len(listed)} of {total:,})" * (len(listed) < total)
        yield from self._wrapped(self._text("Ranks", "bold"), self._text(scope, "dim"))
        rows: list[Row] = [["rank", "waits: data", "ranks", "checkpoints", "limited by"]]
        for rank in listed:
            name = Text(f"{rank} (straggler)", "bold yellow") if rank == straggler else str(rank)
            waits = [_words.percent(ranks[rank].waits[key]) for key in _words.WAITS]
            rows.append([name, *waits, _words.shortened(ranks[rank].bottleneck or _words.UNKNOWN, 18)])
        if len(listed) < len(ranks) == total:
            known = [[x for r in ranks.values() if (x := r.waits[key]) is not None] for key in _words.WAITS]
            rows.append(["median", *(_words.percent(median(xs) if xs else None) for xs in known), ""])
        yield from self._table(rows, left=4)

    def _sparkline(self, points: list[Point]) -> Text:
        runs = runs_of([y for _, y in points], min(40, max(4, self._console.width - 44)))
        means = [fmean(known) if (known := [y for y in run if y is not None]) else None for run in runs]
        known = [y for y in means if y is not None] or [0.0]
        low, span, top = min(known), max(known) - min(known) or 1.0, len(self._levels) - 1
        return Text(
            "".join(" " if y is None else self._levels[round((y - low) / span * top)] for y in means), "cyan"
        )

    def _shares(self, figures: Figures) -> Text:
        bar, total = Text(), 0.0
        for share, fill, style in zip(_words.SHARES, self._fills, _SHARE_STYLES, strict=True):
            total = min(1.0, total + max(0.0, figures[share] or 0.0))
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
            width, gap = (
                max(cell_len(cell.plain) for cell in column),
                ("  " if room >= 60 else " ") * bool(place),
            )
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
            encoding = self._console.encoding
            text = (
                text.replace("\N{MULTIPLICATION SIGN}", "x")
                .encode(encoding, "backslashreplace")
                .decode(encoding)
            )
        return Text(text, style)


def _last_step(points: list[Point]) -> float:
    return points[-1][0] if points else -1
