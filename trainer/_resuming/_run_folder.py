"""The run folder: its lock, its checkpoints, and when the next one is due."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...store import Ranks
from ...store._internal import CheckpointFolder, Saved, checkpoint_names
from .._reporting._json_lines import JsonLines, encode
from .._team._team import Team
from ._checkpoint import Schedule
from ._lock import check_own_files, locked

_TRAINERS = "trainers.json"


def _own_folder(run_dir: Path, ranks: Ranks) -> Path:
    """The trainers of one job each have a folder inside the run's."""
    return run_dir if ranks.groups == 1 else run_dir / f"trainer-{ranks.group}"


def _recorded_trainers(path: Path) -> int:
    if not path.exists():
        return 1
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        if type(count := json.loads(path.read_bytes())["trainers"]) is int:
            return count
    raise ValueError(
        f"{path} does not give the number of trainers, so the run cannot resume. Restore it, as in "
        '{"trainers": 2}, or choose another run folder.'
    )


def _is_unclaimed(run_dir: Path, ranks: Ranks) -> bool:
    """Whether this job's number of trainers is yet to be recorded. Refuses the work of another number."""
    saved = _recorded_trainers(run_dir / _TRAINERS)
    if saved == ranks.groups:
        return False
    inside = "" if saved == 1 else "trainer-*/"
    if any(run_dir.glob(f"{inside}checkpoints/*.zarr")) or any(run_dir.glob(f"{inside}metrics.jsonl")):
        raise ValueError(
            f"{run_dir} holds a run whose number of trainers is {saved}, but this job has {ranks.groups}, "
            f"so it cannot resume. Run with {saved}, or choose another run folder to start a new run."
        )
    return True


class RunFolder:
    """Without a path, nothing is locked, found or due."""

    def __init__(self, run_dir: Path | None, schedule: Schedule, team: Team) -> None:
        #: That of the whole job.
        self.run_dir = run_dir
        #: This trainer's.
        self.path = run_dir and _own_folder(run_dir, team.ranks)
        self.schedule = schedule
        self._team = team
        self._checkpoints: CheckpointFolder | None = None
        self._holders = 0
        #: The newest checkpoint when the lock was last held; None if a save was left under way.
        self._newest_seen: list[Path] | None = None
        self._saved_at = 0.0

    @property
    def held_by_script(self) -> bool:
        """Whether there is a folder, and the call under way is the script's own and not a callback's."""
        return self._holders == 1

    @contextmanager
    def held(self, found: Callable[[Saved], None]) -> Iterator[None]:
        """Lock the folder, and on leaving wait for the last save. A callback may enter this again.

        The first time, `found` is given the newest checkpoint, if there is one.
        """
        with ExitStack() as stack:
            if self.path is not None:
                if not self._holders:
                    stack.enter_context(self._taken(self.path, found))
                stack.callback(setattr, self, "_holders", self._holders)
                self._holders += 1
            yield

    def due_after_step(self, step: int) -> bool:
        return self.path is not None and self.schedule.due_after_step(step, time.monotonic() - self._saved_at)

    def save(self, step: int, *, replicated: object, leading: object, local: object) -> None:
        if self._checkpoints is not None:
            self._checkpoints.save(step, replicated=replicated, leading=leading, local=local)
            self._saved_at = time.monotonic()

    def wait(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.wait()

    @contextmanager
    def _taken(self, path: Path, found: Callable[[Saved], None]) -> Iterator[None]:
        with ExitStack() as stack:
            self._team.by_leader("locking the run folder", lambda: self._lock(path, stack))
            checkpoints = self._open(path, found)
            self._saved_at, self._newest_seen = time.monotonic(), None
            if self._team.several:
                # Not after an error: the other ranks may never finish the save, and the job must end.
                yield
                self._finish_saving(checkpoints)
            else:
                stack.callback(self._finish_saving, checkpoints)
                yield

    def _lock(self, path: Path, stack: ExitStack) -> None:
        ranks, run_dir = self._team.ranks, self.run_dir or path
        for folder in dict.fromkeys([run_dir, path]):
            check_own_files(folder)
        # The trainers of a split job share the run's lock, which keeps out a job that is not split.
        stack.enter_context(locked(run_dir, shared=path != run_dir))
        unclaimed = self._checkpoints is None and _is_unclaimed(run_dir, ranks)
        if path != run_dir:
            stack.enter_context(locked(path))
        if unclaimed and ranks.group == 0:
            JsonLines(run_dir / _TRAINERS).replace([encode({"trainers": ranks.groups})])
        if self._checkpoints is None or self._newest_seen is None:
            return
        if (newest := _newest(self._checkpoints)) and newest != self._newest_seen:
            raise RuntimeError(
                f"Another trainer has saved {newest[0]} since this one last ran, and going on would "
                "overwrite its work. Make a new Trainer, which resumes from there."
            )

    def _open(self, path: Path, found: Callable[[Saved], None]) -> CheckpointFolder:
        if self._checkpoints is None:
            ranks, local = self._team.ranks, self.schedule.distributed
            checkpoints = CheckpointFolder(
                path / "checkpoints" if local is None else _own_folder(local, ranks) / f"rank-{ranks.rank}",
                keep=self.schedule.keep,
                ranks=ranks,
                distributed=local is not None,
            )
            # Lazily, since a rank may need only its own parts of a model.
            if (newest := checkpoints.load_newest(lazily=self._team.several)) is not None:
                found(newest)
            # A run that was killed in its last save's clean-up never saves again. The load has waited for
            # any write that an earlier trainer left under way.
            if self._team.leads:
                with suppress(OSError):
                    checkpoint_names.clear_leftovers(path / "checkpoints")
            self._checkpoints = checkpoints
        return self._checkpoints

    def _finish_saving(self, checkpoints: CheckpointFolder) -> None:
        checkpoints.wait()
        self._newest_seen = _newest(checkpoints) if self._team.leads else None


def _newest(checkpoints: CheckpointFolder) -> list[Path]:
    """The newest checkpoint, if there is one."""
    return sorted(checkpoints.path.glob("step-*.zarr"))[-1:]
