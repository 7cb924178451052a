"""The run folder, and its record of which experiment it holds."""

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path

_RECORD = "experiment.json"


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


def claim(folder: Path, settings: Mapping[str, object], preparation: Mapping[str, object]) -> None:
    """Record the experiment in `folder`, unless checkpoints there come from one with other `settings`."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, so it cannot hold a run. Give --run-dir a folder.")
    record = folder / _RECORD
    if record.exists() and any(
        any(folder.glob(f"{inside}checkpoints/*.zarr")) for inside in ("", "trainer-*/")
    ):
        _check_same(folder, json.loads(record.read_text(encoding="utf-8"))["settings"], settings)
        return
    folder.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps({"settings": settings, **preparation}) + "\n", encoding="utf-8")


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
