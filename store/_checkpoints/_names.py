"""Which checkpoints a folder holds, and the renames that change that.

Every change is one rename, so at any moment each `*.zarr` is a complete checkpoint.
"""

import itertools
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ._format import make_folder, sync_folder

MAX_STEP = 10**12 - 1

_COMPLETE = re.compile(r"step-([0-9]{12})(?:_([0-9]+))?\.zarr")
_LEFTOVER = re.compile(r"step-[0-9_]+\.(partial|removed)")
_DAMAGED = re.compile(r"step-[0-9_]+\.damaged(-[0-9]+)?")


class Entry(NamedTuple):
    step: int
    #: Above 0 while a second save of a step stands beside the first.
    revision: int
    path: Path


def complete(folder: Path) -> list[Entry]:
    """The checkpoints, oldest first."""
    found = _matching(folder, _COMPLETE)
    return sorted(Entry(int(name[1]), int(name[2] or 0), folder / name[0]) for name in found)


def damaged(folder: Path) -> list[str]:
    return sorted(name[0] for name in _matching(folder, _DAMAGED))


def partial_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:012}.partial"


def prepare(folder: Path) -> None:
    """Create the folder durably, or clear what killed saves left in it."""
    make_folder(folder)
    clear_leftovers(folder)


def clear_leftovers(folder: Path) -> None:
    """A partial group loses its name first, so that a save under way cannot publish it half deleted."""
    for name in sorted(_matching(folder, _LEFTOVER), key=lambda name: name[1] == "partial"):
        path = folder / name[0]
        _delete(path.rename(path.with_suffix(".removed")))


def check_not_behind(folder: Path, step: int) -> None:
    if (entries := complete(folder)) and entries[-1].step > step:
        raise ValueError(
            f"step {step} was not saved, since a restart would take the later {entries[-1].path} in its "
            "place. Resume from that checkpoint, or use another run folder."
        )


def publish(folder: Path, step: int) -> None:
    """Make the step's durable partial group a checkpoint. Nothing is removed."""
    replaced = [entry for entry in complete(folder) if entry.step == step]
    final = _final_path(folder, step)
    # A rename cannot replace a folder, so the new one first stands beside the old, sorting after it.
    first = final.with_stem(f"{final.stem}_{replaced[-1].revision + 1}") if replaced else final
    partial_path(folder, step).rename(first)
    sync_folder(folder)


def prune(folder: Path, step: int, keep: int | None) -> None:
    """Remove what the checkpoint just published supersedes."""
    entries = complete(folder)
    *replaced, new = [entry for entry in entries if entry.step == step]
    if replaced:
        remove(folder, replaced)
        new.path.rename(_final_path(folder, step))
        sync_folder(folder)
    if keep is not None:
        earlier = [entry for entry in entries if entry.step < step]
        kept = sorted({entry.step for entry in earlier}, reverse=True)[: keep - 1]
        remove(folder, [entry for entry in earlier if entry.step not in kept])


def set_aside(path: Path, damage: str) -> str:
    """Take a damaged checkpoint out of use, and give the warning to log."""
    suffixes = (f".damaged-{number}" if number > 1 else ".damaged" for number in itertools.count(1))
    try:
        aside = path.rename(next(name for name in map(path.with_suffix, suffixes) if not name.exists()))
        outcome = f"It was set aside as {aside.name}"
    except OSError as error:
        outcome = f"It could not be set aside ({error.strerror})"
    return f"Checkpoint {path} is damaged: {damage}. {outcome}; looking for an earlier one."


def none_left(folder: Path, names: list[str]) -> ValueError:
    """A run never starts afresh unasked."""
    return ValueError(
        f"every checkpoint in {folder} is damaged ({', '.join(names)}), so the run cannot resume. "
        "Restore one from a backup, or start afresh by removing that folder or using another."
    )


def remove(folder: Path, entries: list[Entry]) -> None:
    for entry in entries:
        removed = entry.path.rename(entry.path.with_suffix(".removed"))
        sync_folder(folder)
        _delete(removed)


def discard(folder: Path) -> None:
    """Delete a whole folder, if it exists. A kill leaves no half of a checkpoint under its name."""
    if not folder.is_symlink():
        remove(folder, complete(folder))
    if folder.is_symlink() or folder.exists():
        _delete(folder)


def _final_path(folder: Path, step: int) -> Path:
    return partial_path(folder, step).with_suffix(".zarr")


def _delete(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink()
    else:
        shutil.rmtree(path)


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    # Not glob, which takes a folder that it may not read for an empty one.
    try:
        return [match for path in folder.iterdir() if (match := pattern.fullmatch(path.name))]
    except FileNotFoundError:
        return []
