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
from ._passes import Scaling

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


def read_record(folder: Path) -> dict[str, Any] | None:
    """The record of the run in `folder`, if that has one and a checkpoint."""
    record = folder / _RECORD
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, so it cannot hold a run. Name a folder.")
    if record.is_symlink() or (record.exists() and not record.is_file()):
        raise ValueError(f"{record} is a link or a pipe, which no run leaves, so it is not used. Remove it.")
    if not _is_resumed(folder):
        return None
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if record.stat().st_size <= _MOST_BYTES:
            recorded: dict[str, Any] = json.loads(record.read_bytes())
            _check_form(recorded)
            return recorded
    raise ValueError(
        f"{record} is damaged, so the run's options and the preparation of its data are unknown. Restore it, "
        "or remove it and repeat that run's command."
    )


def _check_form(recorded: Mapping[str, Any]) -> None:
    """Raise some error unless the record has what every version has written."""
    settings = recorded["settings"]
    _ = settings["--model"], settings["--batch-size"], settings["fields"]["samples"]
    (target,) = set(settings["fields"]) - {"samples"}
    _ = tuple(recorded["samples"]["shape"]), Scaling.saved(recorded["samples"])
    _ = recorded[target]["classes"] if target == "labels" else Scaling.saved(recorded[target])


def _is_resumed(folder: Path) -> bool:
    patterns = ("checkpoints/*.zarr", "trainer-*/checkpoints/*.zarr")
    return (folder / _RECORD).exists() and any(any(folder.glob(pattern)) for pattern in patterns)


def check_same(
    folder: Path,
    then: Mapping[str, Any],
    now: Mapping[str, Any],
    *,
    any_rate: bool,
    earlier_reading: Sequence[str],
) -> None:
    """Refuse to resume a run whose record has other settings or data.

    `earlier_reading` says how to read the data as version 0.1 did, where that differs.
    """
    saved = then["settings"]
    differences = [
        f"{name} {saved.get(name)!r}, not {value!r}"
        for name, value in now["settings"].items()
        if saved.get(name) != value and not (name == "--lr" and (any_rate or name not in saved))
    ] or [
        f"{change} of its {field}"
        for field in saved["fields"]
        if (change := _change(then[field], now[field]))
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


class Recording(Callback):
    """Writes a new run's record once the trainer has locked the folder, which another job may be using."""

    def __init__(self, folder: Path, record: Mapping[str, object]) -> None:
        self.folder, self._record = folder, record

    def on_train_begin(self, context: Context) -> None:
        if leads() and not _is_resumed(self.folder):
            draft = self.folder / f".{_RECORD}.partial"
            draft.unlink(missing_ok=True)
            draft.write_text(json.dumps(self._record) + "\n", "utf-8")
            draft.replace(self.folder / _RECORD)


def _change(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """What would give the network's inputs or outputs another meaning."""
    # Pictures are measured on a few, and decoders differ a little.
    if "resize" in now:
        return None
    if then.get("classes") != now.get("classes"):
        return "other classes"
    if then.get("flagged", []) != now.get("flagged", []):
        return "other missing values"
    if [*map(list, then.get("categories", []))] != [*map(list, now.get("categories", []))]:
        return "other categories"
    with suppress(KeyError, TypeError, ValueError):
        shifts = [np.subtract(then[key], now[key]) / now["deviation"] for key in ("mean", "deviation")]
        return "another mean or deviation" if np.abs(shifts).max() > _ROUNDING else None
    return None
