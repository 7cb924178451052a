"""A run's checkpoints: save in the background, and load the newest sound one."""

import hashlib
import json
import logging
import os
import secrets
import time
from collections import defaultdict
from concurrent import futures
from concurrent.futures import Future
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path

from ...pipeline._internal import Threads, before_exit, submit, tracing
from .._ranks._collectives import Collectives
from .._ranks._group import Ranks, group_of
from .._waits import waiting
from . import _names
from ._distributed import DistributedCheckpoints
from ._encode import Encoded
from ._format import local_part
from ._reader import Saved
from ._shared import SharedCheckpoints
from ._snapshot import CHUNK_BYTES, Snapshot, SnapshotBuffer
from ._team import THREADS, Team, Write

_log = logging.getLogger("headrace.checkpoint")

_ALONE = Collectives(None)
_NOTICEABLE_SECONDS = 0.5
#: Shorter waits are reported once they add up to this long, and to this share of the time.
_NOTICEABLE_TOTAL, _NOTICEABLE_SHARE = 1.0, 0.1


class CheckpointFolder:
    """The checkpoints in `path`, of which the newest `keep` stay (all, if None).

    All `ranks` (None: this process alone) make the same calls, and a failure on one is raised on all. They
    share `path`, unless `distributed`: then it is this rank's own, and the number of ranks is fixed.
    Nothing is created until the first save. One thread of one job uses a folder at a time.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        keep: int | None = 3,
        ranks: Ranks | None = None,
        distributed: bool = False,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        if keep is not None and keep < 1:
            raise ValueError(f"keep={keep} would leave no checkpoint. Pass 1 or more, or None to keep all.")
        self.path = Path(path).absolute()
        self.keep = keep
        self.distributed = distributed
        group = None if ranks is None or ranks.size == 1 else group_of(ranks)
        if group:  # now, so that the exit hook that ends these ranks runs after the one for their writes
            group.join()
        self._meetings, self._writing = (group.meetings, group.writing) if group else (_ALONE, _ALONE)
        self._checkpoints = (DistributedCheckpoints if distributed else SharedCheckpoints)(self.path)
        self._kind = "distributed" if distributed else "shared"
        self._buffers: defaultdict[str, SnapshotBuffer] = defaultdict(partial(SnapshotBuffer, chunk_bytes))
        self._write: Future[None] | None = None
        self._reported_slow = False
        self._made, self._waited = time.monotonic(), 0.0

    @waiting("checkpoints")
    def save(self, step: int, *, replicated: object, leading: object, local: object) -> None:
        """Copy three state trees now, and write them in the background.

        `replicated` is equal on all ranks, only rank 0's `leading` counts, and `local` is each rank's own.
        `replicated` may hold `Spread` tensors.
        This first waits for an earlier write and raises its failure. Saving a step again replaces it.
        """
        self._report_if_slow(step)
        self.wait()
        if self._writing.size > 1:
            # Another folder's write may still be using the writers' communicator.
            futures.wait(self._unawaited())
        # The ranks meet here, away from any disk, so that a write begins on all of them or on none.
        team = Team(self._meetings, f"saving a {self._kind} checkpoint of step {step!r}")
        layout, parts = team.own(self._snapshot, team, step, replicated, leading, local)
        _check_same_layout(layout, team)
        self._buffers["replicated"].collect(layout, team.gather)
        save_id = team.gather(secrets.token_hex(8))[0]
        self._write = submit(self._write_out, step, save_id, parts).future
        self._unawaited().add(self._write)

    @waiting("checkpoints")
    def wait(self) -> None:
        """Return once the last save is durable, or raise its failure, once. Ctrl-C leaves the write going.

        It needs nothing of the other ranks but their background writers, so one rank may call it alone.
        """
        if self._write is None:
            return
        failure = self._write.exception()
        self._unawaited().discard(self._write)
        self._write = None
        if failure is not None:
            raise failure

    def load_newest(self, *, lazily: bool = False) -> Saved | None:
        """The newest sound checkpoint, or None if there never was one. Damaged ones are set aside.

        With `lazily`, the tensors of `replicated` are `Stored`. Read them before the next save.
        """
        self.wait()
        # A write whose trainer has raised may still be publishing and pruning in this folder.
        futures.wait(self._unawaited().copy())
        team = Team(self._meetings, f"loading a {self._kind} checkpoint")
        return self._checkpoints.load_newest(team, lazily=lazily)

    def load(self, step: int) -> Saved | None:
        """The checkpoint of that step in a shared folder, or None if it is missing or damaged."""
        assert isinstance(self._checkpoints, SharedCheckpoints)
        self.wait()
        return self._checkpoints.load(step, Team(self._meetings, f"loading the checkpoint of step {step}"))

    def _snapshot(
        self, team: Team, step: int, replicated: object, leading: object, local: object
    ) -> tuple[Encoded, dict[str, Snapshot]]:
        self._check_step(step)
        states = {"replicated": Encoded("replicated", replicated)}
        if self.distributed or team.rank == 0:
            states["leading"] = Encoded("leading", leading)
        states[local_part(team.rank)] = Encoded("local", local)
        parts = {}
        for name, state in states.items():
            share = (team.rank, team.size) if name == "replicated" and not self.distributed else (0, 1)
            parts[name] = self._buffers[name].take(state, {"step": step, "part": name}, *share)
        return states["replicated"], parts

    async def _write_out(self, step: int, save_id: str, parts: dict[str, Snapshot]) -> None:
        started = time.perf_counter()
        team = Team(self._writing, f"writing the checkpoint of step {step}")
        async with Threads("checkpoint", THREADS) as threads:
            await self._checkpoints.write(Write(team, threads, self.path, self.keep, step, save_id, parts))
        if tracing.active:
            tracing.span("checkpoint", started, time.perf_counter(), f"writing step {step}")

    def _unawaited(self) -> set[Future[None]]:
        return _unawaited_writes(os.getpid(), self._writing)

    def _report_if_slow(self, step: int) -> None:
        if self._write is None or self._reported_slow or self._meetings.rank != 0:
            return
        began = time.monotonic()
        late = futures.wait([self._write], timeout=_NOTICEABLE_SECONDS).not_done
        self._waited += time.monotonic() - began
        if late or self._waited > max(_NOTICEABLE_TOTAL, _NOTICEABLE_SHARE * (began - self._made)):
            self._reported_slow = True
            _log.warning(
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
        # With other ranks this is left to the writer, so that they do not wait for rank 0's disk.
        if self._meetings.size == 1:
            _names.check_not_behind(self.path, step)


def _check_same_layout(state: Encoded, team: Team) -> None:
    """Raise unless all ranks have the same tensors in the same places, or their chunks would not add up."""
    if team.size == 1:
        return
    digests = team.gather(hashlib.sha256(json.dumps(state.index).encode()).digest())
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if odd is None:
        return
    layout = [
        f"{name!r} ({entry['dtype']}, shape {entry['shape']}, at byte {entry['offset']:,})"
        for name, entry in state.index.items()
    ]
    layouts = team.gather(layout if team.rank in (0, odd) else [])
    pairs = zip_longest(layouts[0], layouts[odd], fillvalue="nothing")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    raise ValueError(
        f"the replicated state has {first} on rank 0 where rank {odd} has {other}, so the checkpoint was "
        "not saved. Build the same model and optimizer on every rank."
    )


@cache
def _unawaited_writes(process: int, writers: Collectives) -> set[Future[None]]:
    """The writes to finish at exit.

    Kept per process, since a forked child must not wait for its parent's, and per group of writers, so
    that the hook is younger than the one that ends their ranks and runs before it.
    """
    writes: set[Future[None]] = set()

    def finish() -> None:
        while writes:
            if failure := writes.pop().exception():
                _log.error("%s", failure)

    before_exit(finish)
    return writes
