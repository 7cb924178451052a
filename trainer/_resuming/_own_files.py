"""A run folder may come from a stranger, so what a trainer would open there is looked at first."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

#: What a trainer reads or writes, with the drafts of each. Whatever else the user keeps there is left alone.
_OWN = re.compile(
    r"\.lock(-gate)?|\..*\.partial|(metrics|stages(\.1)?|tournament)\.jsonl"
    r"|(status|trace|trainers|standings)\.json|checkpoints|adoptions|best|tensorboard|trainer-[0-9]+",
    re.IGNORECASE,
)
#: The reader checks what is inside a checkpoint, and each trainer its own folder.
_NOT_ENTERED = re.compile(r"step-[0-9_]+\.(zarr|partial|removed|damaged(-[0-9]+)?)|trainer-[0-9]+")
_IN_CHECKPOINTS = re.compile(r"step-.*|\..*", re.IGNORECASE)
_HARMLESS_BYTES = 64 << 20


def check_own_files(folder: Path) -> None:
    """Refuse what would send a write elsewhere, block a read for ever, or fill the memory."""
    waiting = [path for path in _children(folder) if _OWN.fullmatch(path.name)]
    while waiting:
        path = waiting.pop()
        with suppress(FileNotFoundError):  # a draft that another rank has just renamed
            status = path.lstat()
            if fault := _fault(path, status):
                raise ValueError(f"{str(path)!r} {fault}")
            if stat.S_ISDIR(status.st_mode) and not (
                _NOT_ENTERED.fullmatch(path.name) and (path.parent == folder or path.suffix)
            ):
                waiting += [child for child in _children(path) if _is_used(child, folder)]


def _is_used(path: Path, folder: Path) -> bool:
    """Beside the checkpoints, users keep links such as `latest`."""
    return path.parent != folder / "checkpoints" or bool(_IN_CHECKPOINTS.fullmatch(path.name))


def _children(folder: Path) -> Iterator[Path]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        yield from folder.iterdir()


def _fault(path: Path, status: os.stat_result) -> str | None:
    if stat.S_ISLNK(status.st_mode):
        return (
            "is a link, through which the run would write outside its folder. Move what it points to into "
            "its place. To keep a run on another disk, such as scratch, move the whole run folder there, and "
            "pass its new path or a link to it."
        )
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return "is a pipe, a socket or a device, on which the run could wait for ever. Remove it."
    if stat.S_ISREG(status.st_mode) and status.st_size > _HARMLESS_BYTES:
        with path.open("rb", buffering=0) as file:
            if ".json" in path.suffix and os.lseek(file.fileno(), 0, os.SEEK_HOLE) < status.st_size:
                return f"claims {status.st_size:,} bytes but has holes, so no run wrote it. Remove it."
    return None
