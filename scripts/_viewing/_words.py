"""Numbers as both viewers spell them. One that is unknown is a dash."""

from ._records import Figures

UNKNOWN = "-"
SHARES = ("busy", "starved", "blocked")
WAITS = {"data": "data", "ranks": "other ranks", "checkpoints": "checkpoints"}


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


def waits(shares: Figures) -> str | None:
    known = [f"{percent(shares[key])} for {name}" for key, name in WAITS.items() if shares[key] is not None]
    return f"Compute waits {', '.join(known)}." if known else None


def store(figures: Figures) -> str | None:
    if not figures:
        return None
    exchange = f", exchanges {size(figures['exchange_rate'])}/s" if figures["exchange_rate"] else ""
    return f"Store: {percent(figures['hit_rate'])} hits, holds {size(figures['memory'])}{exchange}."
