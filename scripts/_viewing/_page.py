"""The report's sections."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate, cycle, pairwise
from xml.etree.ElementTree import Element

from . import _charts, _load, _standings, _state, _words
from ._charts import COLOURS, FAINT, Column, Series
from ._curves import RECENT, Point, curves, runs_of, title
from ._folder import Run
from ._html import document, table, tag
from ._records import UNNAMED, Figures

# These bound the page's size, however long and wide the run.
_MOST_CHARTS = 24
_MOST_COLUMNS = 60
_MOST_MODELS = 3
_MOST_STAGES = 12
_MOST_ROWS = 16
_LONGEST_NAME = 60

_MODE_STYLES = {"train": COLOURS[0], "validation": COLOURS[1], "test": COLOURS[2], RECENT: FAINT}
_SHARE_STYLES = dict(zip(_words.SHARES, ("dark", "warm", "pale"), strict=True))
_WAIT_STYLES = dict(zip(_words.WAITS.values(), ("warm", "dark", "extra"), strict=True))
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


def page(run: Run, now: float) -> str:
    body = [*_top(run, now)]
    if run.shown.number is not None:
        body += [tag("h2", "Trainers"), tag("p", _standings.census(run, now))]
        body += [
            table(_standings.table(run, now, _MOST_ROWS)),
            *_more(len(run.trainers), _MOST_ROWS, "trainers"),
        ]
    body += _metrics(run, now)
    activities = _load.activities(run.shown)
    for (model, mode), rounds in list(activities.items())[:_MOST_MODELS]:
        whose = _whose(run.shown.number, model, mode)
        body += _stages(whose, rounds)
        body += _ranks(whose, rounds, run.shown.status.ranks if run.shown.status else None)
    body += _more(len(activities), _MOST_MODELS, "models' stages")
    return document(f"{run.name}: Headrace report", *body)


def _whose(trainer: int | None, model: str, mode: str) -> str:
    """The end of a heading, with whatever is not the default."""
    parts = [f"trainer {trainer}"] * (trainer is not None)
    parts += [_name(name) for name, default in ((model, UNNAMED), (mode, "train")) if name != default]
    return f" ({', '.join(parts)})" if parts else ""


def _top(run: Run, now: float) -> Iterator[Element]:
    trainer, status = run.shown, run.shown.status
    word, progress = _state.state(trainer, now), _state.progress(trainer, now)
    who = "" if trainer.number is None else f"Trainer {trainer.number}: "
    facts = filter(None, [progress.text if progress else "", _state.setting(status) if status else ""])
    yield tag("h1", run.name)
    state = tag("strong", word.capitalize(), class_=word)
    yield tag("p", who, state, " ", "; ".join([_state.about_state(trainer, now), *facts]))
    yield _soft(f"Headrace report of {datetime.fromtimestamp(now, UTC).astimezone():%Y-%m-%d %H:%M %Z}")
    if status and status.error:
        yield tag("section", tag("h2", "Error"), tag("pre", "\n".join(status.error)), class_="box bad")
    verdict = _state.verdict(trainer)
    advice = verdict.advice if verdict else "None yet: no stage has been timed."
    yield tag("section", tag("h2", "Verdict"), tag("p", advice), class_="box")
    if run.notes:
        notes = [tag("p", note) for note in run.notes[:_MOST_ROWS]]
        yield tag("section", tag("h2", "Not shown"), *notes, class_="box bad")


def _metrics(run: Run, now: float) -> Iterator[Element]:
    charts = _own_curves(run) if run.shown.number is None else _trainers_curves(run, now)
    if charts:
        yield tag("h2", "Loss and metrics")
        shown = charts[:_MOST_CHARTS]
        yield tag("div", *(_charts.lines(name, "step", series) for name, series in shown), class_="grid")
        yield from _more(len(charts), _MOST_CHARTS, "charts")


def _own_curves(run: Run) -> list[tuple[str, list[Series]]]:
    charts = []
    for key, modes in curves(run.shown).items():
        if len(modes.get(RECENT, [])) <= len(modes.get("train", [])):
            modes.pop(RECENT, None)
        spare = cycle(COLOURS[3:])
        styles = _MODE_STYLES if "train" in modes else _MODE_STYLES | {RECENT: COLOURS[0]}
        series = [
            Series(f"{mode}: {_words.metric(points[-1][1])}", styles.get(mode) or next(spare), points)
            for mode, points in list(modes.items())[: len(COLOURS)]
        ]
        charts.append((_name(title(*key)), series))
    return charts


def _trainers_curves(run: Run, now: float) -> list[tuple[str, list[Series]]]:
    """A chart for each metric and mode, with as many trainers in colour as can be told apart."""
    coloured = [trainer.number for trainer in _standings.foremost(run, now, len(COLOURS))]
    charts: dict[tuple[str, str, str], list[Series]] = {}
    for trainer in _standings.foremost(run, now, _MOST_ROWS):
        label, style = "others", FAINT
        if trainer.number in coloured:
            label = f"trainer {trainer.number}{' (best)' * (trainer.number == run.best)}"
            style = COLOURS[coloured.index(trainer.number)]
        for key, modes in curves(trainer).items():
            for mode in [mode for mode in modes if mode != RECENT] or modes:
                charts.setdefault((*key, mode), []).append(Series(label, style, modes[mode]))
    return [(f"{_name(title(model, name))}, {_name(mode)}", s) for (model, name, mode), s in charts.items()]


def _stages(whose: str, rounds: list[_load.Round]) -> Iterator[Element]:
    rounds, several = _load.telling(rounds)
    whole, seconds = _load.load(rounds), _load.length(rounds)
    names = list(whole.stages)[:_MOST_STAGES]
    yield tag("h2", f"Stages{whose}")
    yield _soft(
        f"Over {_words.duration(seconds)}{several}. A starved stage waits for the one before it, and a "
        "blocked stage for the one after it. Compute counts as busy while it waits for ranks or checkpoints."
    )
    headings = ["stage", "samples/s", *_words.SHARES, "workers", "bytes/s", "queue", "latency p50", "p99"]
    rows = [_stage_row(name, whole.stages[name], name == whole.bottleneck) for name in names]
    yield table([headings, *rows], names.index(whole.bottleneck) if whole.bottleneck in names else None)
    yield from _more(len(whole.stages), _MOST_STAGES, "stages")
    yield tag("p", " ".join(filter(None, [_words.waits(whole.waits), _words.store(whole.store)])))
    yield tag("div", *_over_time(names, rounds, several), class_="grid")


def _stage_row(name: str, figures: Figures, limits: bool) -> list[str]:
    return [
        _name(name) + " (limit)" * limits,
        _words.count(figures["samples_per_second"]),
        *(_words.percent(figures[share]) for share in _words.SHARES),
        _words.count(figures["workers"]),
        _words.size(figures["bytes_per_second"]),
        _words.percent(figures["queue_fill"]),
        *(_words.duration(figures[key]) for key in ("p50", "p99")),
    ]


def _over_time(names: list[str], rounds: list[_load.Round], several: str) -> Iterator[Element]:
    """The clock runs only while the loader does, so a night in the queue between launches takes no room."""
    unit, scale = next(((u, s) for u, s in _UNITS if _load.length(rounds) >= 3 * s), ("seconds", 1))
    parts = _load.periods(rounds, _MOST_COLUMNS)
    edges = pairwise(accumulate((_load.length(part) / scale for part in parts), initial=0.0))
    spans = [(start, stop, _load.load(part)) for (start, stop), part in zip(edges, parts, strict=True)]
    label = f"{unit} of work"

    def rates(name: str) -> list[Point]:
        return [
            (x, load.stages.get(name, {}).get("samples_per_second")) for *ends, load in spans for x in ends
        ]

    series = [Series(name, style, rates(name)) for name, style in zip(names, cycle(COLOURS), strict=False)]
    yield _charts.lines(f"Samples per second{several}", label, series, from_zero=True)
    waits = [Column(start, stop, [load.waits[key] for key in _words.WAITS]) for start, stop, load in spans]
    yield _charts.stack("What compute waits for", label, waits, _WAIT_STYLES)
    for name in names:
        columns = [
            Column(start, stop, [load.stages.get(name, {}).get(share) for share in _words.SHARES])
            for start, stop, load in spans
        ]
        yield _charts.stack(f"{_name(name)}: use of time", label, columns, _SHARE_STYLES)


def _ranks(whose: str, rounds: list[_load.Round], total: int | None) -> Iterator[Element]:
    ranks, straggler = _load.by_rank(rounds), _load.straggler(rounds)
    if len(ranks) < 2:
        return
    listed, total = _load.slowest(ranks, straggler, _MOST_ROWS), max(len(ranks), total or 0)
    yield tag("h2", f"Ranks{whose}")
    yield _soft(
        "The rank that waits least for the others is the slowest."
        + f" The log has {len(ranks):,} of the {total:,} ranks." * (len(ranks) < total)
        + f" The table lists the slowest {len(listed)}." * (len(listed) < len(ranks))
    )
    rows = [["rank", "samples/s", "waits for data", "for other ranks", "for checkpoints", "limited by"]]
    for rank in listed:
        load = ranks[rank]
        rate = _words.count(load.stages.get("compute", {}).get("samples_per_second"))
        waits = [_words.percent(load.waits[key]) for key in _words.WAITS]
        name = f"{rank}{' (straggler)' * (rank == straggler)}"
        rows.append([name, rate, *waits, _name(load.bottleneck or _words.UNKNOWN)])
    yield table(rows, listed.index(straggler) if straggler in listed else None)
    columns, groups = [], runs_of(list(ranks), _MOST_COLUMNS)
    for group in groups:
        # A mean would hide the one slow rank of a group.
        (rank,) = _load.slowest({rank: ranks[rank] for rank in group}, straggler, 1)
        columns.append(
            Column(group[0] - 0.45, group[-1] + 0.45, [ranks[rank].waits[k] for k in _words.WAITS])
        )
    label = "rank" if len(groups) == len(ranks) else "rank (the slowest of each group)"
    yield tag(
        "div",
        _charts.stack("What each rank waits for", label, columns, _WAIT_STYLES, whole=True),
        class_="grid",
    )


def _more(count: int, most: int, what: str) -> list[Element]:
    return [_soft(f"{most} of {count:,} {what} are shown.")] if count > most else []


def _soft(text: str) -> Element:
    return tag("p", text, class_="soft")


def _name(name: str) -> str:
    return _words.shortened(name, _LONGEST_NAME)
