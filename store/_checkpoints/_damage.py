"""What a load does about damage: set the checkpoint aside, say so once, and never start afresh unasked."""

import logging
from pathlib import Path

from . import _names
from ._format import Damage
from ._reader import Saved, read_checkpoint
from ._team import Team

logger = logging.getLogger("headrace.checkpoint")


def read_or_damage(path: Path, team: Team, *, distributed: bool) -> Saved | Damage:
    try:
        return read_checkpoint(path, rank=team.rank, ranks=team.size, distributed=distributed)
    except Damage as damage:
        return damage


def set_aside(path: Path, damage: str) -> str:
    """Gives the warning to log."""
    try:
        outcome = f"It was set aside as {_names.set_aside(path).name}"
    except OSError as error:
        outcome = f"It could not be set aside ({error.strerror})"
    return f"Checkpoint {path} is damaged: {damage}. {outcome}; looking for an earlier one."


def describe(damage: Damage, team: Team) -> str:
    return str(damage) if team.size == 1 else f"on rank {team.rank}, {damage}"


def none_left(folder: Path, names: list[str]) -> ValueError:
    return ValueError(
        f"every checkpoint in {folder} is damaged ({', '.join(names)}), so the run cannot resume. "
        "Restore one from a backup, or start afresh by removing that folder or using another."
    )
