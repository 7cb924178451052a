"""Checkpoints in a folder that all ranks see. All write into one group; only rank 0 lists and renames."""

import logging
from pathlib import Path

from . import _format, _names
from ._reader import Saved, read_or_damage
from ._team import Team, Write
from ._visibility import appears

_log = logging.getLogger("headrace.checkpoint")


class SharedCheckpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def write(self, write: Write) -> None:
        try:
            await write.on_rank_0(_create_group, write)
            await write.fill_group(_join_group, _finish_own_parts)
            await write.on_rank_0(_publish, write)
        except Exception:
            if write.team.rank == 0:
                await write.clear_group()
            raise

    def load_newest(self, team: Team, *, lazily: bool) -> Saved | None:
        names = [entry.path.name for entry in team.first(_names.complete, self._folder)]
        for name in reversed(names):
            if isinstance(found := _read(self._folder / name, team, lazily=lazily), Saved):
                return found
            if team.rank == 0:
                _log.warning("%s", _names.set_aside(self._folder / name, found))
        if lost := team.first(_names.damaged, self._folder) or names:
            raise _names.none_left(self._folder, lost)
        return None

    def load(self, step: int, team: Team) -> Saved | None:
        entries = [entry for entry in team.first(_names.complete, self._folder) if entry.step == step]
        found = _read(self._folder / entries[-1].path.name, team) if entries else None
        return found if isinstance(found, Saved) else None


def _marker(write: Write) -> Path:
    """Tells rank 0's new group from one that an earlier job left under that name on another disk."""
    return write.group / f"save-{write.save_id}"


def _create_group(write: Write) -> None:
    _names.check_not_behind(write.folder, write.step)
    _names.prepare(write.folder)
    for path in (write.group, _marker(write), write.group / "replicated", write.group / "leading"):
        path.mkdir()


def _join_group(write: Write) -> None:
    if not appears(_marker(write)):
        raise _not_shared(write.group, f"step {write.step} was not saved")
    (write.group / _format.local_part(write.team.rank)).mkdir()


def _finish_own_parts(write: Write) -> None:
    for name, part in write.parts.items():
        if name != "replicated" or write.team.rank == 0:
            write.finish_part(name)
        elif part.chunks:
            _format.sync_folder(write.group / name)


def _publish(write: Write) -> None:
    _marker(write).rmdir()
    _format.write_metadata(write.group, _format.group_document(write.step, write.team.size))
    _format.sync_folder(write.group)
    _names.publish(write.folder, write.step)
    _names.prune(write.folder, write.step, write.keep)


def _read(path: Path, team: Team, *, lazily: bool = False) -> Saved | str:
    """The checkpoint, or on all ranks the first damage that any has found."""

    def read() -> Saved | str:
        # Taking this for damage would set every sound checkpoint aside.
        if team.rank and not appears(path):
            raise _not_shared(path, "the run cannot resume")
        return read_or_damage(path, team.rank, team.size, distributed=False, lazily=lazily)

    found = team.own(read)
    return next(filter(None, team.gather(found if isinstance(found, str) else "")), found)


def _not_shared(path: Path, consequence: str) -> ValueError:
    return ValueError(
        f"{path} is not there as it is on rank 0: the ranks do not share that folder, so {consequence}. Use "
        "a run folder on a file system that all hosts share, or distributed checkpoints."
    )
