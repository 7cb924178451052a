"""status.json: where the run stands, for whoever watches from outside."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._json_lines import encode

#: What stays true of a run from one launch to the next, such as when a finished run is started again.
_LASTING = ("epoch", "step", "steps_per_epoch", "limits", "verdict")
_LONGEST_ERROR = 2000


class Status:
    """Every rank keeps the fields, so that whichever fails can say so."""

    def __init__(self, path: Path | None, rank: int, ranks: int, device: str) -> None:
        self._path = path
        self._rank = rank
        self.fields: dict[str, Any] = {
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
            "error": None,
        }

    def inherited(self) -> dict[str, Any]:
        """The lasting fields of the file, if there is a sound one."""
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            if self._path is not None and (earlier := json.loads(self._path.read_bytes()))["format"] == 1:
                return {key: earlier[key] for key in _LASTING}
        return {}

    def write(self, **changes: Any) -> None:
        self.fields |= {**changes, "time": time.time()}
        if self._path is not None:
            draft = self._path.with_name(f".{self._path.name}.{self._rank}.partial")
            draft.write_bytes(encode(self.fields))
            draft.replace(self._path)

    def write_error(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self.write(state="stopped")
        else:
            where = f"rank {self._rank}: " if self.fields["ranks"] > 1 else ""
            self.write(state="failed", error=f"{where}{type(error).__name__}: {error}"[:_LONGEST_ERROR])
