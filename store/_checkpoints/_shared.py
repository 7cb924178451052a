"""Checkpoints in a folder that all ranks see. All write into one group; only rank 0 lists and renames."""

import shutil
from functools import partial
from pathlib import Path

from . import _damage, _format, _names
from ._format import Damage
from ._reader import Saved
from ._team import Team
from ._writer import Write


class SharedCheckpoints:
    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder = folder
        self._keep = keep

    async def write(self, write: Write) -> None:
        """Write, publish and prune. If cancelled, it leaves what a kill would, for the next save to clear."""
        try:
            await write.on_rank_0(_create_group, write)
            await write.fill_group(_join_group, _finish_own_parts)
            await write.on_rank_0(self._publish, write)
        except Exception:
            if write.team.rank == 0:
                await write.threads.run(partial(shutil.rmtree, write.group, ignore_errors=True))
            raise

    def _publish(self, write: Write) -> None:
        _marker(write).rmdir()
        _format.write_metadata(write.group, _format.group_document(write.step, write.team.size))
        _format.sync_folder(write.group)
        _names.publish(self._folder, write.step)
        _names.prune(self._folder, write.step, self._keep)

    def load_newest(self, team: Team) -> Saved | None:
        names = [entry.path.name for entry in team.first(_names.complete, self._folder)]
        for name in reversed(names):
            found = team.own(_read, self._folder / name, team)
            damages = team.gather(_damage.describe(found, team) if isinstance(found, Damage) else "")
            if isinstance(found, Saved) and not any(damages):
                return found
            del found
            if team.rank == 0:
                _damage.logger.warning(
                    "%s", _damage.set_aside(self._folder / name, next(filter(None, damages)))
                )
        if lost := team.first(_names.damaged, self._folder) or names:
            raise _damage.none_left(self._folder, lost)
        return None

    def load(self, step: int, team: Team) -> Saved | None:
        entries = [entry for entry in team.first(_names.complete, self._folder) if entry.step == step]
        found = team.own(_read, self._folder / entries[-1].path.name, team) if entries else None
        sound = found if isinstance(found, Saved) else None
        return sound if all(team.gather(sound is not None)) else None


def _marker(write: Write) -> Path:
    """Tells rank 0's new group from one that an earlier job left under that name on another disk."""
    return write.group / f"save-{write.save_id}"


def _create_group(write: Write) -> None:
    _names.check_not_behind(write.folder, write.step)
    _names.prepare(write.folder)
    for path in (write.group, _marker(write), write.group / "replicated", write.group / "leading"):
        path.mkdir()


def _join_group(write: Write) -> None:
    if not _marker(write).exists():
        raise _not_shared(write.group, f"step {write.step} was not saved")
    (write.group / _format.local_part(write.team.rank)).mkdir()


def _finish_own_parts(write: Write) -> None:
    for name, part in write.parts.items():
        if name != "replicated" or write.team.rank == 0:
            write.finish_part(name)
        elif part.chunks:
            _format.sync_folder(write.group / name)


def _read(path: Path, team: Team) -> Saved | Damage:
    # Taking this for damage would set every sound checkpoint aside.
    if team.rank and not path.exists():
        raise _not_shared(path, "the run cannot resume")
    return _damage.read_or_damage(path, team, distributed=False)


def _not_shared(path: Path, consequence: str) -> ValueError:
    return ValueError(
        f"{path} is not there as it is on rank 0: the ranks do not share that folder, so {consequence}. Use "
        "a run folder on a file system that all hosts share, or distributed checkpoints."
    )
