"""The run folder, and its record of which experiment it holds."""

import itertools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_RECORD = "experiment.json"
_MOST_BYTES = 1 << 30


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


def check_resumable(folder: Path, settings: Mapping[str, object]) -> None:
    """Refuse `folder` if checkpoints there come from an experiment with other `settings`."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, so it cannot hold a run. Give --run-dir a folder.")
    record = folder / _RECORD
    if record.is_symlink() or (record.exists() and not record.is_file()):
        raise ValueError(f"{record} is a link or a pipe, which no run leaves, so it is not used. Remove it.")
    if _is_resumed(folder):
        _check_same(folder, _recorded_settings(record), settings)


def record_experiment(
    folder: Path, settings: Mapping[str, object], preparation: Mapping[str, object]
) -> None:
    if not _is_resumed(folder):
        draft = folder / f".{_RECORD}.partial"
        draft.unlink(missing_ok=True)
        draft.write_text(json.dumps({"settings": settings, **preparation}) + "\n", encoding="utf-8")
        draft.replace(folder / _RECORD)


def _recorded_settings(record: Path) -> Mapping[str, object]:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        small = record.stat().st_size <= _MOST_BYTES
        if small and isinstance(settings := json.loads(record.read_bytes())["settings"], dict):
            return settings
    raise ValueError(
        f"{record} is damaged, so the run's options cannot be compared with these. Restore it, or remove it "
        "and repeat that run's options."
    )


def _is_resumed(folder: Path) -> bool:
    found = (path for inside in ("", "trainer-*/") for path in folder.glob(f"{inside}checkpoints/*.zarr"))
    return (folder / _RECORD).exists() and any(found)


def _check_same(folder: Path, saved: Mapping[str, object], settings: Mapping[str, object]) -> None:
    differences = [
        f"{name} {saved.get(name)!r}, not {value!r}"
        for name, value in settings.items()
        if saved.get(name) != value
    ]
    if differences:
        raise ValueError(
            f"{folder} holds a run with {'; '.join(differences)}, so it cannot be resumed. "
            "Repeat that run's options, or choose another --run-dir."
        )
