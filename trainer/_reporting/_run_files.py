"""stages.jsonl and status.json. They only describe the run, so the run does not end for want of them."""

import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...pipeline import Interval
from ._json_lines import JsonLines, encode

logger = logging.getLogger("headrace.trainer")

#: What stages.jsonl and the file of its older lines take together.
MOST_BYTES = 8 * 2**20
#: Keys whose numbers are added up or compared, and so keep more digits than a share needs.
_PRECISE = ("time", "seconds", "values")
#: What stays true of a run from one launch to the next, such as when a finished run is started again.
_LASTING = ("epoch", "step", "steps_per_epoch", "limits", "verdict")
_LONGEST_ERROR = 2000


class RunFiles:
    """Writes nothing without a folder. Every rank keeps the status, so that whichever fails can say so."""

    def __init__(self, folder: Path | None, rank: int, ranks: int, device: str) -> None:
        self._folder = folder
        self._rank = rank
        self._warned = False
        self.status: dict[str, Any] = {
            "format": 1,
            "state": "running",
            "time": 0.0,
            "started": 0.0,
            "interval": 0.0,
            "ranks": ranks,
            "device": device,
            "model": None,
            "mode": None,
            "epoch": 0,
            "step": 0,
            "steps_per_epoch": None,
            "limits": {"epochs": None, "batches": None, "seconds": None},
            "verdict": None,
            "later_verdict": None,
            "error": None,
        }

    def lasting_status(self) -> dict[str, Any]:
        """What still holds of status.json, if there is a sound one."""
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            earlier = self._folder and json.loads((self._folder / "status.json").read_bytes())
            if earlier and earlier["format"] == 1:
                return {key: earlier[key] for key in _LASTING}
        return {}

    def write_status(self, **changes: Any) -> None:
        self.status |= {**changes, "time": time.time()}
        if self._folder is not None:
            with self.writing():
                draft = self._folder / f".status.json.{self._rank}.partial"
                draft.write_bytes(encode(self.status))
                draft.replace(self._folder / "status.json")

    def write_error(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self.write_status(state="stopped")
        else:
            where = f"rank {self._rank}: " if self.status["ranks"] > 1 else ""
            text = f"{where}{type(error).__name__}: {error}"
            self.write_status(state="failed", error=text[:_LONGEST_ERROR])

    def write_intervals(self, intervals: Sequence[Interval]) -> None:
        if self._folder is not None and intervals:
            with self.writing():
                append_intervals(self._folder, intervals)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns the first failure to write into a warning, and ignores the others."""
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning("A log could not be written, so it will have gaps: %s", error)


def append_intervals(folder: Path, intervals: Sequence[Interval], most_bytes: int = MOST_BYTES) -> None:
    """Add lines to stages.jsonl, which becomes stages.1.jsonl when it has its half of the bytes.

    Only the files' sizes decide, so the bound holds over any number of launches.
    """
    log, older = JsonLines(folder / "stages.jsonl"), folder / "stages.1.jsonl"
    lines = b"".join(encode(_rounded(vars(interval))) for interval in intervals)
    if _size(log.path) + len(lines) > most_bytes // 2:
        log.append(b"")  # which removes a line that a killed launch left unfinished
        log.path.replace(older)
    # A log that version 0.1 wrote may have nearly all the bytes to itself.
    if _size(older) + _size(log.path) + len(lines) > most_bytes:
        older.unlink(missing_ok=True)
    log.append(lines)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _rounded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: item if key in _PRECISE else _rounded(item) for key, item in value.items()}
    return float(f"{value:.5g}") if isinstance(value, float) else value
