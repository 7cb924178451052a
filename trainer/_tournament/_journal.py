"""What one trainer keeps of the rounds, so that it can go through them again without the others.

Trainers save at different steps, so after a kill one may be rounds behind its former partners. Each therefore
makes a round's outcome durable, with any state that it adopts, and no trainer goes on until all have. A round
that all its players recorded is replayed from here. Any other has changed nothing yet, and is played again.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...store._internal import CheckpointFolder, checkpoint_names
from .._reporting._json_lines import JsonLines, encode
from .._team._team import Team

Entry = dict[str, Any]

#: A checkpoint follows each adoption. The older one serves if that checkpoint is damaged.
_ADOPTIONS_KEPT = 2
_KINDS = {"round": int, "players": int, "model": str, "step": int, "adopted": bool}


class Journal:
    """All the trainer's ranks call each method together."""

    def __init__(self, folder: Path, team: Team) -> None:
        self._team = team
        self._log = JsonLines(folder / "tournament.jsonl")
        self._adoptions = CheckpointFolder(folder / "adoptions", keep=_ADOPTIONS_KEPT, ranks=team.ranks)

    def read(self) -> list[Entry]:
        return self._team.by_leader("reading the tournament's log", lambda: [x for x, _ in self._lines()])

    def forget_after(self, last_round: int) -> None:
        def forget() -> None:
            lines = self._lines()
            if len(kept := [line for entry, line in lines if entry["round"] <= last_round]) < len(lines):
                self._log.replace(kept)
            folder = self._adoptions.path
            checkpoint_names.remove(
                folder, [each for each in checkpoint_names.complete(folder) if each.step > last_round]
            )

        self._team.by_leader("dropping an unfinished round", forget)

    def write(self, entry: Entry, adopted: dict[str, Any] | None) -> None:
        if adopted is not None:
            self._adoptions.save(entry["round"], replicated=adopted, leading={}, local={})
            self._adoptions.wait()
        self._team.by_leader("logging a round", lambda: self._log.append(encode(entry), durable=True))

    def adopted_in(self, round_number: int) -> dict[str, Any] | None:
        saved = self._adoptions.load(round_number)
        return None if saved is None else dict(saved.replicated)

    def _lines(self) -> list[tuple[Entry, bytes]]:
        lines = enumerate(self._log.read(), 1)
        return [(self._entry(number, line), line) for number, line in lines if not line.isspace()]

    def _entry(self, number: int, line: bytes) -> Entry:
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            entry = json.loads(line)
            if all(_is_of(kind, entry[key]) for key, kind in _KINDS.items()):
                return {key: entry[key] for key in _KINDS}
        raise ValueError(
            f"Line {number} of {self._log.path} is not a round, so the tournament cannot resume. Restore "
            "that file, or choose another run folder."
        )


def _is_of(kind: type, value: Any) -> bool:
    return type(value) is kind and (not isinstance(value, int) or 0 <= value <= checkpoint_names.MAX_STEP)


def last_finished_round(latest: list[Entry | None]) -> int:
    """Given each trainer's last entry, the last round that all its players have recorded."""
    entries = [entry for entry in latest if entry is not None]
    number: int = max((entry["round"] for entry in entries), default=0)
    last = [entry for entry in entries if entry["round"] == number]
    return number - 1 if last and len(last) < last[0]["players"] else number
