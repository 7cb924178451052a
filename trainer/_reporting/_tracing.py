"""One trace of all ranks, by rank 0's clock."""

import logging
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ...pipeline._internal import MOST_SPANS, Recording, Span, write_trace
from .._team._team import Team

logger = logging.getLogger("headrace.trainer")

#: Of more ranks than this, as many are traced, evenly spread.
_MOST_RANKS = 32
_CLOCK_ROUNDS = 8
_DOING = "gathering the trace"

#: A rank's clock before and after each of some collectives.
Rounds = Sequence[tuple[float, float]]


class TeamTrace:
    """The first spans of a trainer's calls. All ranks call its methods together, except `write`."""

    def __init__(self, path: Path, team: Team) -> None:
        self._path = path
        self._team = team
        rank, size = team.ranks.rank, team.ranks.size
        traced = min(size, _MOST_RANKS)
        self._traced = rank in {each * size // traced for each in range(traced)}
        self.recording = Recording(MOST_SPANS // traced if self._traced else 0)
        self._name = f"rank {rank} ({socket.gethostname()})"
        self._others: dict[str, list[Span]] = {}
        self._complete = False

    def gather(self, *, only_if_full: bool) -> bool:
        """Bring the spans to rank 0, and say whether it has news to write. The first full rank ends it."""
        if self._complete:
            return False
        team, spans = self._team, list(self.recording.spans)
        self._complete = team.anyone(self._traced and self.recording.full, _DOING)
        if only_if_full and not self._complete:
            return False
        if self._complete:
            self.recording.limit = 0
        shift = self._shift_to_leaders_clock()
        own = [(lane, started + shift, ended + shift, label) for lane, started, ended, label in spans]
        everyones = team.meet(_DOING, {self._name: own} if self._traced and not team.leads else {})
        if team.leads:
            self._others = {name: theirs for each in everyones for name, theirs in each.items()}
            if self._complete:
                logger.info("The trace is full, and ends here: %s", self._path)
        return team.leads

    def write(self) -> None:
        """On rank 0: its own spans, and the others' as they were last gathered."""
        write_trace(self._path, {self._name: list(self.recording.spans), **self._others})

    def _shift_to_leaders_clock(self) -> float:
        rounds = []
        for _ in range(_CLOCK_ROUNDS):
            before = time.perf_counter()
            self._team.vote([False], _DOING)
            rounds.append((before, time.perf_counter()))
        return clock_shift(self._team.meet(_DOING, rounds if self._team.leads else [])[0], rounds)


def clock_shift(leaders: Rounds, own: Rounds) -> float:
    """What to add to this rank's clock. No rank leaves a collective before all have entered it."""
    pairs = list(zip(leaders, own, strict=True))
    least = max(entered - left for (entered, _), (_, left) in pairs)
    most = min(left - entered for (_, left), (entered, _) in pairs)
    # The ranks of one host share their clock.
    return 0.0 if least <= 0 <= most else (least + most) / 2
