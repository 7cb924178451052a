"""Checkpoints with a folder for each rank, in which it writes a complete group of its own.

The ranks cannot rename at one moment, so a save counts only if every rank holds a copy with its id. None
renames until all copies are durable, and none prunes until all have renamed.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from . import _format, _names
from ._format import Damage
from ._names import Entry
from ._reader import Saved, read_group, read_or_damage, read_stored_part
from ._team import Team, Write

_log = logging.getLogger("headrace.checkpoint")


class _Copy(NamedTuple):
    entry: Entry
    #: None if the group's metadata is damaged.
    save_id: str | None


class DistributedCheckpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: Whether this rank may hold a copy of a save that another did not finish.
        self._unsettled = True

    async def write(self, write: Write) -> None:
        if self._unsettled:
            unfinished = await write.threads.run(self._unfinished, write.team)
            await write.on_each_rank(_names.remove, self._folder, unfinished)
        await write.on_each_rank(_names.check_not_behind, self._folder, write.step)
        await write.on_each_rank(_names.prepare, self._folder)
        try:
            await write.fill_group(_create_group, _finish_group)
        except Exception:
            await write.clear_group()
            raise
        self._unsettled = True
        await write.on_each_rank(_names.publish, self._folder, write.step)
        self._unsettled = False
        await write.on_each_rank(_names.prune, self._folder, write.step, write.keep)

    def load_newest(self, team: Team, *, lazily: bool) -> Saved | None:
        self._unsettled = True
        copies = team.own(self._copies, team)
        newest_step = max(team.gather(copies[-1].entry.step if copies else -1))
        damaged = False
        for wanted in reversed(team.first(lambda: copies)):
            own = _own_copy(copies, wanted)
            if wanted.save_id is not None and not all(team.gather(own is not None)):
                continue
            if saved := _read(own, team, lazily=lazily):
                if saved.step < newest_step and not damaged and team.rank == 0:
                    _log.warning(
                        "Not every rank has the checkpoint of step %d, so the run resumes from step %d.",
                        newest_step,
                        saved.step,
                    )
                return saved
            damaged = True
        if damaged:
            names = [copy.entry.path.name for copy in copies]
            raise _names.none_left(self._folder, team.first(lambda: names))
        self._check_never_finished(copies, team)
        return None

    def _copies(self, team: Team) -> list[_Copy]:
        return [_Copy(entry, _save_id(entry.path, team)) for entry in _names.complete(self._folder)]

    def _unfinished(self, team: Team) -> list[Entry]:
        """This rank's copies that come after the newest save that all ranks hold."""
        copies = team.own(self._copies, team)
        ids = [copy.save_id for copy in copies]
        for wanted in reversed(team.first(lambda: ids)):
            if wanted is not None and all(team.gather(wanted in ids)):
                return [copy.entry for copy in copies[ids.index(wanted) + 1 :] if copy.save_id is not None]
        self._check_never_finished(copies, team)
        return [copy.entry for copy in copies]

    def _check_never_finished(self, copies: list[_Copy], team: Team) -> None:
        """With no save that all hold, raise unless there was none, or a kill cut the first one short."""
        team.own(self._check_undamaged, copies)
        newest = [copy for copy in team.gather(copies[-1] if copies else None) if copy is not None]
        if newest:
            team.own(self._check_holds, newest[0], copies, team)

    def _check_undamaged(self, copies: list[_Copy]) -> None:
        unreadable = [copy.entry.path.name for copy in copies if copy.save_id is None]
        if lost := _names.damaged(self._folder) + unreadable:
            raise _names.none_left(self._folder, lost)

    def _check_holds(self, wanted: _Copy, copies: list[_Copy], team: Team) -> None:
        unrenamed = _names.partial_path(self._folder, wanted.entry.step)
        if _own_copy(copies, wanted) is None and _save_id(unrenamed, team) != wanted.save_id:
            raise ValueError(
                f"{self._folder} has no copy of {wanted.entry.path}, nor of any checkpoint that all ranks "
                f"have, so the run cannot go on. Distributed checkpoints fix the rank count at {team.size}, "
                "and each rank needs the folder that it wrote. Run on the same hosts in the same order, "
                "restore that folder, or start afresh by removing every rank's folder."
            )


def _save_id(path: Path, team: Team) -> str | None:
    with suppress(Damage):
        group = read_group(path, distributed=True)
        if group.ranks != team.size:
            raise ValueError(
                f"checkpoint {path} is distributed, so its rank count is fixed at {group.ranks}, and this "
                f"job has {team.size}. Run on {group.ranks}; only shared checkpoints resume on any number."
            )
        if group.rank != team.rank:
            raise ValueError(
                f"checkpoint {path} is the copy of rank {group.rank}, so rank {team.rank} cannot use it. "
                "Give each rank the folder that it wrote."
            )
        return group.save_id
    return None


def _own_copy(copies: list[_Copy], wanted: _Copy) -> Entry | None:
    """This rank's copy of a save, or else one of its step that is too damaged to tell."""
    for save_id in (wanted.save_id, None):
        for copy in reversed(copies):
            if (copy.entry.step, copy.save_id) == (wanted.entry.step, save_id) and copy.entry.path.exists():
                return copy.entry
    return None


def _read(own: Entry | None, team: Team, *, lazily: bool) -> Saved | None:
    """Every rank's copy, with rank 0's `leading`. None if any is damaged, which its rank sets aside."""
    found = team.own(
        lambda: own and read_or_damage(own.path, team.rank, team.size, distributed=True, lazily=lazily)
    )
    warning = _names.set_aside(own.path, found) if own and isinstance(found, str) else ""
    if warning := next(filter(None, team.gather(warning)), ""):
        if team.rank == 0:
            _log.warning("%s", warning)
        return None
    assert isinstance(found, Saved)
    if team.size == 1:
        return found
    leading = team.first(read_stored_part, found.path / "leading", found.step)
    return replace(found, leading=leading.decode())


def _create_group(write: Write) -> None:
    try:
        write.group.mkdir()
    except FileExistsError:
        raise ValueError(
            f"another rank also writes to {write.folder}, so step {write.step} was not saved. Distributed "
            "checkpoints need a folder for each rank."
        ) from None
    for name in write.parts:
        (write.group / name).mkdir()


def _finish_group(write: Write) -> None:
    for name in write.parts:
        write.finish_part(name)
    document = _format.group_document(write.step, write.team.size, rank=write.team.rank, save=write.save_id)
    _format.write_metadata(write.group, document)
    _format.sync_folder(write.group)
    _format.sync_folder(write.folder)
