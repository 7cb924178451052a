"""The run folder, and its record of which experiment it holds."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from headrace.trainer import Callback, Context

from .._ranks import leads

_RECORD = "experiment.json"
_MOST_BYTES = 1 << 30
#: In deviations.
_ROUNDING = 1e-4


def new_run_dir(data: str, model: str) -> Path:
    """A new, empty folder such as `runs/digits-mlp-1`."""
    stem = re.sub(r"[^\w-]+", "_", f"{Path(data).name.partition('.')[0][:60]}-{model}").strip("-")
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", f"{stem}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


class Experiment(Callback):
    """The `settings` that a resumed run must repeat, and the `preparation` of the data that it records."""

    def __init__(
        self, folder: Path, settings: Mapping[str, object], preparation: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self.folder, self._record = folder, folder / _RECORD
        self._settings, self._preparation = settings, preparation

    def check_resumable(self, *, any_rate: bool, earlier_reading: Sequence[str]) -> None:
        """Refuse the folder if checkpoints there come from an experiment with other settings or data.

        `earlier_reading` says how to read the data as version 0.1 did, where that differs.
        """
        folder, record = self.folder, self._record
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file, so it cannot hold a run. Give --run-dir a folder.")
        if record.is_symlink() or (record.exists() and not record.is_file()):
            raise ValueError(
                f"{record} is a link or a pipe, which no run leaves, so it is not used. Remove it."
            )
        if not self._is_resumed():
            return
        recorded = _recorded(record)
        saved = recorded["settings"]
        differences = [
            f"{name} {saved.get(name)!r}, not {value!r}"
            for name, value in self._settings.items()
            if saved.get(name) != value and not (name == "--lr" and (any_rate or name not in saved))
        ] or [
            f"{change} of its {field}"
            for field, now in self._preparation.items()
            if (change := _change(recorded.get(field), now))
        ]
        if differences:
            rereading = (
                f" If version 0.1 began it: {'; '.join(earlier_reading)}. "
                "Write an option as --option NAME=VALUE, with a list in JSON."
            )
            raise ValueError(
                f"{folder} holds a run with {'; '.join(differences)}, so it cannot be resumed. "
                "Repeat that run's options and data, or choose another --run-dir."
                + (rereading if earlier_reading else "")
            )

    def on_train_begin(self, context: Context) -> None:
        """Write the record, now that the trainer has locked a folder that another job may be using."""
        if leads() and not self._is_resumed():
            draft = self.folder / f".{_RECORD}.partial"
            draft.unlink(missing_ok=True)
            draft.write_text(json.dumps({"settings": self._settings, **self._preparation}) + "\n", "utf-8")
            draft.replace(self._record)

    def _is_resumed(self) -> bool:
        patterns = ("checkpoints/*.zarr", "trainer-*/checkpoints/*.zarr")
        return self._record.exists() and any(any(self.folder.glob(pattern)) for pattern in patterns)


def _change(then: object, now: Mapping[str, Any]) -> str | None:
    """What would give the network's inputs or outputs another meaning."""
    # Pictures are measured on a few, and decoders differ a little.
    if not isinstance(then, dict) or "resize" in now:
        return None
    if then.get("classes") != now.get("classes"):
        return "other classes"
    with suppress(KeyError, TypeError, ValueError):
        shifts = [np.subtract(then[key], now[key]) / now["deviation"] for key in ("mean", "deviation")]
        return "another mean or deviation" if np.abs(shifts).max() > _ROUNDING else None
    return None


def _recorded(record: Path) -> Any:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        small = record.stat().st_size <= _MOST_BYTES
        if small and isinstance((recorded := json.loads(record.read_bytes()))["settings"], dict):
            return recorded
    raise ValueError(
        f"{record} is damaged, so the run's options cannot be compared with these. Restore it, or remove it "
        "and repeat that run's options."
    )
