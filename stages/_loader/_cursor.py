"""Where a loader stands, and the state that says so."""

import logging
from collections.abc import Mapping
from typing import Any

from ...pipeline._internal import whole_number
from .._data._batch import Delivery
from .._data._unreadable import Skipped
from ._from_torch import UNSEEDED_SPLIT, other_choice
from ._schedule import Position, Schedule

_log = logging.getLogger("headrace.loader")

#: Format 2 adds `batch_sizes`, without which a step would mean other samples. Other states keep format 1.
_VERSIONS = (1, 2)


class Cursor:
    """The position of the next batch, moved by the newest loop over the loader."""

    #: None for a stream, where only its end tells how many batches an epoch has.
    schedule: Schedule | None = None
    #: What of its identity a state need not have alike.
    _free: tuple[str, ...] = ()

    def __init__(self, identity: Mapping[str, Any], skip_bad: int, *, speaks: bool) -> None:
        self._speaks = speaks
        #: What is wrong with each sample that is known to be unreadable, also in prefetched batches.
        self.faults: dict[int, str] = {}
        self._skip_bad = skip_bad
        #: The distinct samples that have been left out of the batches handed out so far.
        self.skipped: set[int] = set()
        self._identity = identity
        #: What torch's `Subset`s in the dataset had chosen when the loader was made.
        self.subsets: dict[str, list[str]] = {}
        self._position = Position(0, 0)
        #: The loop that has begun the position's epoch, if one has.
        self._loop: object | None = None
        #: Whether the position is that of a state just loaded, and whether the next loop is to be empty.
        self._loaded = self._spent = False

    @property
    def next_start(self) -> Position:
        """Where a new loop would begin."""
        return self._position if self._loop is None else Position(self._position.epoch + 1, 0)

    def skips_loop(self) -> bool:
        """Whether this loop is for an epoch that a loaded state had finished, and so has no batches."""
        spent, self._spent, self._loaded = self._spent, False, False
        return spent

    def begin(self) -> object:
        """Begin a loop at `next_start`. What it returns stands for that loop."""
        self._position, self._loop = self.next_start, object()
        return self._loop

    def advance(self, loop: object, position: Position, delivery: Delivery | None) -> None:
        """Move past a batch, or a stream's end, unless that would leave out too many samples."""
        for each in delivery.skipped if delivery else ():
            if each.sample not in self.skipped:
                if len(self.skipped) >= self._skip_bad:
                    raise too_many(self._skip_bad, each)
                self.skipped.add(each.sample)
                if self._speaks:
                    _log.warning("Skipped: sample %d %s.", *each)
        if loop is self._loop:
            self._position = position
            if position.step == 0:
                self._loop = None

    def set_epoch(self, epoch: int) -> None:
        # Scripts call this at the top of each epoch, also the one that a loaded state is in the middle of.
        self._spent = self._loaded and self._position == (epoch + 1, 0)
        if not self._spent and (self._loop is not None or epoch != self._position.epoch):
            self._position, self._loop, self._loaded = Position(epoch, 0), None, False

    def seek(self, position: Position) -> None:
        steps = self.schedule and self.schedule.steps_in(position.epoch)
        if position.step >= (steps or 1):
            limit = f"an epoch has {steps}" if steps else "a stream cannot be entered without reading"
            raise ValueError(f"cannot seek step {position.step}, since {limit}")
        self._position, self._loop, self._loaded, self._spent = position, None, False, False

    def state(self) -> dict[str, Any]:
        state = {"version": 1, **self._position._asdict(), **self._identity}
        return state | {k: x for k, x in (("skipped", sorted(self.skipped)), ("subsets", self.subsets)) if x}

    def state_for_copy(self) -> dict[str, Any]:
        """A state whose next loop is this one's."""
        own = {"just loaded": (self._loaded, self._spent), "subsets": {}}
        return self.state() | self.next_start._asdict() | own

    def load(self, state: Mapping[str, Any]) -> None:
        """A state that is refused changes nothing."""
        position, skipped = self._checked(state)
        self._position, self.skipped = self._follow(state, position), skipped
        self._loop, (self._loaded, self._spent) = None, state.get("just loaded", (True, False))
        for sample in self.skipped:
            self.faults.setdefault(sample, "was unreadable before the resume")

    def _follow(self, state: Mapping[str, Any], position: Position) -> Position:
        """Take over what else the state says of the order, or refuse it. Gives where to go on."""
        return position

    def _checked(self, state: Mapping[str, Any]) -> tuple[Position, set[int]]:
        if not isinstance(state, Mapping) or not {"version", "epoch", "step"} <= state.keys():
            raise ValueError("this is not a loader's state; pass what Loader.state_dict() returned")
        if state["version"] not in _VERSIONS:
            raise ValueError(
                f"this loader state has format {state['version']!r}, and this Headrace reads formats up to "
                f"{_VERSIONS[-1]}; upgrade Headrace to resume from it"
            )
        differences = [
            f"{key} was {state.get(key)!r} and is now {value!r}"
            for key, value in self._identity.items()
            if state.get(key) != value and key not in self._free
        ]
        if not differences and (which := other_choice(state.get("subsets"), self.subsets)):
            differences = [
                f"a Subset holds another choice of samples, perhaps because {UNSEEDED_SPLIT}. {which}"
            ]
        if differences:
            raise ValueError(
                f"the state is from another loader: {'; '.join(differences)}. Resuming would repeat some "
                "samples and miss others. Restore those settings, or start afresh."
            )
        position = Position(*(whole_number(f"the state's {key}", state[key], 0) for key in Position._fields))
        return position, {whole_number("a skipped sample", index, 0) for index in state.get("skipped", ())}


def too_many(limit: int, latest: Skipped) -> ValueError:
    return ValueError(
        f"more than skip_bad={limit} samples are unreadable. The latest is sample {latest.sample} "
        f"{latest.reason}. Repair or remove them, or raise skip_bad."
    )
