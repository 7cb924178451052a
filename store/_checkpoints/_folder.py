"""A run's checkpoints: save in the background, and load the newest sound one."""

import logging
import os
from collections import defaultdict
from concurrent.futures import Future
from functools import cache
from pathlib import Path

from ...pipeline._background import before_exit, submit
from . import _names
from ._encode import Encoded
from ._format import Damage, local_part
from ._reader import Saved, read_checkpoint
from ._snapshot import SnapshotBuffer
from ._writer import write_checkpoint

logger = logging.getLogger("headrace.checkpoint")


class CheckpointFolder:
    """The checkpoints in `path`, of which the newest `keep` stay (all, if None).

    Nothing is created until the first save. One thread of one job uses a folder at a time.
    """

    def __init__(self, path: str | os.PathLike[str], keep: int | None = 3) -> None:
        if keep is not None and keep < 1:
            raise ValueError(f"keep={keep} would leave no checkpoint. Pass 1 or more, or None to keep all.")
        self.path = Path(path).absolute()
        self.keep = keep
        self._buffers: defaultdict[str, SnapshotBuffer] = defaultdict(SnapshotBuffer)
        self._write: Future[None] | None = None
        self._reported_slow = False

    def save(self, step: int, *, replicated: object, leading: object, local: object) -> None:
        """Copy three state trees now, and write them in the background.

        `replicated` is equal on all ranks, only rank 0's `leading` counts, and `local` is each rank's own.
        This first waits for an earlier write and raises its failure. Saving a step again replaces it.
        """
        self._report_if_slow(step)
        self.wait()
        self._check_step(step)
        states = {
            "replicated": Encoded("replicated", replicated),
            "leading": Encoded("leading", leading),
            local_part(0): Encoded("local", local),
        }
        parts = {
            name: self._buffers[name].take(state, {"step": step, "part": name})
            for name, state in states.items()
        }
        self._write = submit(write_checkpoint, self.path, step, parts, self.keep).future
        _unawaited_writes(os.getpid()).add(self._write)

    def wait(self) -> None:
        """Return once the last save is durable, or raise its failure, once. Ctrl-C leaves the write going."""
        if self._write is None:
            return
        failure = self._write.exception()
        _unawaited_writes(os.getpid()).discard(self._write)
        self._write = None
        if failure is not None:
            raise failure

    def load_newest(self) -> Saved | None:
        """The newest sound checkpoint, or None if there never was one. Damaged ones are set aside."""
        self.wait()
        entries = _names.complete(self.path)
        for entry in reversed(entries):
            try:
                return read_checkpoint(entry.path, rank=0, ranks=1)
            except Damage as damage:
                _set_aside(entry.path, damage)
        if lost := _names.damaged(self.path) or [entry.path.name for entry in entries]:
            raise ValueError(
                f"every checkpoint in {self.path} is damaged ({', '.join(lost)}), so the run cannot resume. "
                "Restore one from a backup, or start afresh by removing that folder or using another."
            )
        return None

    def _report_if_slow(self, step: int) -> None:
        if self._write is not None and not self._write.done() and not self._reported_slow:
            self._reported_slow = True
            logger.warning(
                "Saves are slower than their interval: training waits at step %d for the previous "
                "checkpoint to reach %s. Save less often, or to a faster disk.",
                step,
                self.path,
            )

    def _check_step(self, step: int) -> None:
        if type(step) is not int or not 0 <= step <= _names.MAX_STEP:
            raise ValueError(
                f"step {step!r} cannot name a checkpoint. Pass an int, 0 to {_names.MAX_STEP:,}."
            )
        if (entries := _names.complete(self.path)) and entries[-1].step > step:
            raise ValueError(
                f"step {step} was not saved, since a restart would take the later {entries[-1].path} in its "
                "place. Resume from that checkpoint, or use another run folder."
            )


def _set_aside(path: Path, damage: Damage) -> None:
    try:
        outcome = f"It was set aside as {_names.set_aside(path).name}"
    except OSError as error:
        outcome = f"It could not be set aside ({error.strerror})"
    logger.warning("Checkpoint %s is damaged: %s. %s; looking for an earlier one.", path, damage, outcome)


@cache
def _unawaited_writes(process: int) -> set[Future[None]]:
    """The writes to finish at exit. Kept per process: a forked child must not wait for its parent's."""
    writes: set[Future[None]] = set()

    def finish() -> None:
        while writes:
            if failure := writes.pop().exception():
                logger.error("%s", failure)

    before_exit(finish)
    return writes
