"""The report: its sections, and writing it."""

import os
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate, cycle, pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from .._terminal import show
from . import _charts, _state, _words
from ._charts import COLOURS, FAINT, Column, Series
from ._folder import Run, read_run, runs_nearby
from ._history import RECENT, Stretch, activities, curves, runs_of, title
from ._html import document, table, tag
from ._records import UNNAMED

# These bound the page's size, however long and wide the run.
_MOST_CHARTS = 24
_MOST_COLUMNS = 60
_MOST_MODELS = 3
_MOST_STAGES = 12
_MOST_ROWS = 16
_LONGEST_NAME = 60

_MODE_STYLES = {"train": COLOURS[0], "validation": COLOURS[1], "test": COLOURS[2], RECENT: FAINT}
_SHARE_STYLES = dict(zip(_words.SHARES, ("dark", "warm", "pale"), strict=True))
_WAIT_STYLES = dict(zip(_words.WAITS, ("warm", "dark", "extra", "pale"), strict=True))
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


def report(folder: Path, trainer: int | None, output: Path) -> None:
    run = read_run(folder, trainer)
    if all(trainer.empty for trainer in run.trainers):
        cause = " ".join(run.notes[:3]) or "A run writes status.json, metrics.jsonl and stages.jsonl."
        raise ValueError(
            f"{folder} has no readable logs, so there is nothing to report. {cause}{runs_nearby(folder)}"
        )
    html = _page(run, time.time())
    draft = output.with_name(f".report-{os.getpid()}.partial")
    try:
        draft.write_text(html, encoding="utf-8")
        draft.replace(output)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise OSError(
            f"{output} cannot be written: {error.strerror}. Choose another place with --output."
        ) from None
    for note in run.notes:
        print(f"headrace: {note}", file=sys.stderr)
    show(f"Wrote {output}")


def _page(run: Run, now: float) -> str:
    body = [*_top(run, now)]
    if run.shown.number is not None:
        body += [tag("h2", "Trainers"), tag("p", _state.census(run, now))]
        body += [
            table(_state.standings(run, now, _MOST_ROWS)),
            *_more(len(run.trainers), _MOST_ROWS, "trainers"),
        ]
    body += _metrics(run, now)
    stretches = activities(run.shown)
    for (model, mode), stretch in list(stretches.items())[:_MOST_MODELS]:
        whose = _whose(run.shown.number, model, mode)
        body += _stages(whose, stretch)
        body += _ranks(whose, stretch, run.shown.status.ranks if run.shown.status else None)
    body += _more(len(stretches), _MOST_MODELS, "models' stages")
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
    verdict = _state.verdict(trainer) or ["None yet: no stage has been timed."]
    yield tag("section", tag("h2", "Verdict"), *(tag("p", text) for text in verdict), class_="box")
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
    coloured = [trainer.number for trainer in _state.foremost(run, now, len(COLOURS))]
    charts: dict[tuple[str, str, str], list[Series]] = {}
    for trainer in _state.foremost(run, now, _MOST_ROWS):
        label, style = "others", FAINT
        if trainer.number in coloured:
            label = f"trainer {trainer.number}{' (best)' * (trainer.number == run.best)}"
            style = COLOURS[coloured.index(trainer.number)]
        for key, modes in curves(trainer).items():
            for mode in [mode for mode in modes if mode != RECENT] or modes:
                charts.setdefault((*key, mode), []).append(Series(label, style, modes[mode]))
    return [(f"{_name(title(model, name))}, {_name(mode)}", s) for (model, name, mode), s in charts.items()]


def _stages(whose: str, stretch: Stretch) -> Iterator[Element]:
    stretch, several = stretch.telling()
    whole = stretch.total
    names, limit = list(whole.stages)[:_MOST_STAGES], whole.bottleneck
    yield tag("h2", f"Stages{whose}")
    yield _soft(
        f"Over {_words.duration(stretch.seconds)}{several}. A starved stage waits for the one before it, "
        "and a blocked stage for the one after it. Compute counts as busy while it waits for ranks, and "
        "as blocked by checkpoints and callbacks. p50 and p99 are an item's latency."
    )
    rows = [[_name(name) + " (limit)" * (name == limit), *_words.stage(whole, name)] for name in names]
    yield table([["stage", *_words.STAGE_HEADINGS], *rows], names.index(limit) if limit in names else None)
    yield from _more(len(whole.stages), _MOST_STAGES, "stages")
    yield tag("p", " ".join(_words.remarks(whole)))
    yield tag("div", *_over_time(names, stretch, several), class_="grid")


def _over_time(names: list[str], stretch: Stretch, several: str) -> Iterator[Element]:
    """The clock runs only while the loader does, so a night in the queue between launches takes no room."""
    unit, scale = next(((u, s) for u, s in _UNITS if stretch.seconds >= 3 * s), ("seconds", 1))
    parts, label = stretch.periods(_MOST_COLUMNS), f"{unit} of work"
    edges = pairwise(accumulate((part.seconds / scale for part in parts), initial=0.0))
    spans = [(ends, part.total) for ends, part in zip(edges, parts, strict=True)]
    series = [
        Series(name, style, [(x, _words.rate(total, name)) for ends, total in spans for x in ends])
        for name, style in zip(names, cycle(COLOURS), strict=False)
    ]
    yield _charts.lines(f"Samples per second{several}", label, series, from_zero=True)
    waits = [Column(*ends, _words.waits(total)) for ends, total in spans]
    yield _charts.stack("What compute waits for", label, waits, _WAIT_STYLES)
    for name in names:
        columns = [Column(*ends, _words.shares(total, name)) for ends, total in spans]
        yield _charts.stack(f"{_name(name)}: use of time", label, columns, _SHARE_STYLES)


def _ranks(whose: str, stretch: Stretch, total: int | None) -> Iterator[Element]:
    ranks, straggler = stretch.ranks, stretch.total.straggler
    if len(ranks) < 2:
        return
    listed, total = stretch.slowest(ranks, _MOST_ROWS), max(len(ranks), total or 0)
    yield tag("h2", f"Ranks{whose}")
    yield _soft(
        "The rank that waits least for the others is the slowest."
        + f" The log has {len(ranks):,} of the {total:,} ranks." * (len(ranks) < total)
        + f" The table lists the slowest {len(listed)}." * (len(listed) < len(ranks))
    )
    rows = [["rank", "samples/s", "waits for data", *(f"for {x}" for x in _words.WAITS[1:]), "limited by"]]
    for rank in listed:
        own = ranks[rank]
        figures = [_words.count(_words.rate(own, "compute")), *map(_words.percent, _words.waits(own))]
        name = f"{rank}{' (straggler)' * (rank == straggler)}"
        rows.append([name, *figures, _name(own.bottleneck or _words.UNKNOWN)])
    yield table(rows, listed.index(straggler) if straggler in listed else None)
    columns, groups = [], runs_of(list(ranks), _MOST_COLUMNS)
    for group in groups:
        # A mean would hide the one slow rank of a group.
        (rank,) = stretch.slowest(group, 1)
        columns.append(Column(group[0] - 0.45, group[-1] + 0.45, _words.waits(ranks[rank])))
    label = "rank" if len(groups) == len(ranks) else "rank (the slowest of each group)"
    chart = _charts.stack("What each rank waits for", label, columns, _WAIT_STYLES, whole=True)
    yield tag("div", chart, class_="grid")


def _more(count: int, most: int, what: str) -> list[Element]:
    return [_soft(f"{most} of {count:,} {what} are shown.")] if count > most else []


def _soft(text: str) -> Element:
    return tag("p", text, class_="soft")


def _name(name: str) -> str:
    return _words.shortened(name, _LONGEST_NAME)
