"""Figures as both viewers spell them. One that is unknown is a dash."""

from headrace.pipeline import Interval

UNKNOWN = "-"
SHARES = ("busy", "starved", "blocked")
WAITS = ("data", "other ranks", "checkpoints", "callbacks")
STAGE_HEADINGS = ("samples/s", *SHARES, "workers", "bytes/s", "queue", "p50", "p99")


def metric(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{min(1.0, max(0.0, share)):.0%}"


def count(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if 100 <= value < 1e12 else f"{value:.3g}"


def size(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} TB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 0.001 else f"{seconds * 1000:.3f} ms"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{count(days)} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def shortened(name: str, most: int) -> str:
    """With its middle left out, since related names often differ at the end."""
    half = (most - 2) // 2
    return name if len(name) <= most else f"{name[:half]}..{name[-half:]}"


def stage(interval: Interval, name: str) -> list[str]:
    """A stage's cells, under `STAGE_HEADINGS`."""
    figures = interval.stages[name]
    return [
        count(figures["samples_per_second"]),
        *map(percent, shares(interval, name)),
        count(figures["workers"] and round(figures["workers"])),
        size(figures["bytes_per_second"]),
        percent(figures["queue_fill"]),
        duration(figures["latency"]["p50"]),
        duration(figures["latency"]["p99"]),
    ]


def shares(interval: Interval, name: str) -> list[float | None]:
    """A stage's use of its time, in the order of `SHARES`."""
    stage = interval.stages.get(name)
    return [stage["busy"], stage["starved"], stage["blocked"]] if stage else [None] * len(SHARES)


def waits(interval: Interval) -> list[float | None]:
    """In the order of `WAITS`."""
    shares = interval.waits
    return [shares["data"], shares["ranks"], shares["checkpoints"], shares["callbacks"]]


def use_of_time(seconds: dict[str, float | None]) -> str:
    """The parts of a call that take at least a hundredth of it, if it has several."""
    known = {name: part for name, part in seconds.items() if part and part > 0}
    least = sum(known.values()) / 100
    parts = [f"{shortened(name, 30)} {duration(part)}" for name, part in known.items() if part >= least]
    return f"Time: {', '.join(parts)}." if len(known) > 1 else ""


def rate(interval: Interval, name: str) -> float | None:
    return interval.stages[name]["samples_per_second"] if name in interval.stages else None


def remarks(interval: Interval) -> list[str]:
    """Sentences on compute's waits and on the store, as far as those are known."""
    known = [
        f"{percent(x)} for {name}" for name, x in zip(WAITS, waits(interval), strict=True) if x is not None
    ]
    sentences = [f"Compute waits {', '.join(known)}."] if known else []
    if (store := interval.store) and (store["hit_rate"] is not None or store["memory"]):
        exchanged, seconds = store["bytes_exchanged"], interval.seconds
        exchange = f", exchanges {size(exchanged / seconds)}/s" if exchanged and seconds else ""
        sentences.append(
            f"Store: {percent(store['hit_rate'])} hits, holds {size(store['memory'])}{exchange}."
        )
    return sentences
