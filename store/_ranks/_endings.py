"""Ending a job: all ranks together, or at once when one fails. Left to MPI, either would hang the rest."""

import io
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from ...pipeline._internal import before_exit, hurry
from ._collectives import Collectives, poll_until
from ._post import Post
from ._roll_call import RollCall

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

_log = logging.getLogger("headrace.ranks")

#: How long a rank that exits with a failure waits for the others to do so too, before it ends them.
_SECONDS_TO_FOLLOW = 5.0
#: The same after a signal, when the others have a step to finish and a checkpoint to write.
_SECONDS_TO_SAVE = 300.0
_WARN_AFTER_SECONDS = 60.0
_INTERRUPTED = 128 + signal.SIGINT
_TOP = ("__main__", "runpy")
#: On a rank, `os._exit` itself is replaced.
exit_now = os._exit


class _Exit(SystemExit):
    """What `sys.exit` raises on a rank. Python tells exit hooks nothing of the status, so this does."""

    #: The status that the interpreter is exiting with.
    status: int | None = None

    def __del__(self) -> None:
        # With no frame beneath, it was the interpreter that caught this, and not an `except` clause.
        # The first to go is the last that was raised; any others are its context.
        if sys._getframe().f_back is None and _Exit.status is None:
            _Exit.status = self.code if isinstance(self.code, int) else int(self.code is not None)


def _exit(status: object = None, /) -> NoReturn:
    raise _Exit(status)


class Ending:
    """`explained` tells the host's watcher that the ranks' end needs no word from it."""

    def __init__(self, comm: "Intracomm", explained: Callable[[], None]) -> None:
        self._comm = comm
        self.explained = explained
        self.roll_call = RollCall(comm.Dup(), explained, self._abort_now)
        self._notices_read = 0
        self._collectives: list[Collectives] = []
        self._posts: list[Post] = []
        self._process = os.getpid()
        self._print_exception = sys.excepthook
        self._warned = False
        #: The signal that this rank exits by and the ranks to tell of it, under the status that it gives.
        self._signalled: dict[int | None, tuple[signal.Signals, Sequence[int]]] = {}
        self._heard: signal.Signals | None = None

    def exit_by(self, received: signal.Signals, status: int, *, tell: bool) -> NoReturn:
        """Exit after a signal. Unless the script catches that, `tell` has all ranks learn of the signal.

        The next rank always learns of it, since that is the one to notice that this one has ended.
        """
        rank, size = self._comm.rank, self._comm.size
        others = [(rank + distance) % size for distance in range(1, size)]
        self._signalled[status] = received, others if tell and self._heard is None else others[:1]
        _exit(status)

    def signal_elsewhere(self) -> signal.Signals | None:
        """The signal by which another rank has ended, if one has told this one. It never waits."""
        if message := self._comm.Improbe():
            number = np.zeros(1, int)
            message.Recv(number)
            self._notices_read += 1
            self._heard = self._heard or signal.Signals(int(number[0]))
        return self._heard

    def include(self, collectives: Sequence[Collectives], post: Post | None = None) -> None:
        """Have a group's operations and post end with the job. All its ranks do this, the world's first."""
        for each in collectives:
            if each.comm is not None:
                each.circle = self.roll_call.enrol(each.comm, partial(getattr, each, "started"))
                self._collectives.append(each)
        self._posts += [] if post is None else [post]

    def install(self) -> None:
        sys.excepthook = self._fail
        from mpi4py import MPI

        finalize = MPI.Finalize

        def finish_and_finalize() -> None:
            self._finish()
            finalize()

        sys.exit, os._exit, MPI.Finalize = _exit, self._exit_abruptly, finish_and_finalize
        before_exit(self._finish)
        self.roll_call.start()

    def abort(self, status: int, message: str) -> NoReturn:
        """End the job. If several ranks do so at about the same time, only one gives its message."""
        self.roll_call.last_words = status, message
        time.sleep(_SECONDS_TO_FOLLOW)  # which passes only if rank 0 does not answer
        self._abort_now(status, message)

    def _abort_now(self, status: int, message: str) -> NoReturn:
        _log.error("%s", message)
        self._abort(status)

    def _exit_abruptly(self, status: int) -> NoReturn:
        """`os._exit` on a rank. After the real one, the launcher kills the rest and may report success."""
        from mpi4py import MPI

        if os.getpid() == self._process and not MPI.Is_finalized():
            if status or threading.current_thread() is not threading.main_thread():
                message = f"Rank {self._comm.rank} called os._exit({status}), which ends the job."
                self._abort_now(status or 1, message)
            MPI.Finalize()
        exit_now(status)

    def _fail(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != self._process:
            self._print_exception(kind, error, trace)
            return
        if isinstance(sys.stderr, io.StringIO):
            # torch.distributed's hook collects what this one prints until it returns, which it never does.
            sys.stderr = sys.__stderr__
        if isinstance(error, KeyboardInterrupt):
            self.abort(_INTERRUPTED, f"Stopped by SIGINT on rank {self._comm.rank}.")
        try:
            error.add_note(f"on rank {self._comm.rank} of {self._comm.size}, which ends the job")
            self._print_exception(kind, error, trace)
        finally:
            self._abort(1)

    def _abort(self, status: int) -> NoReturn:
        self.roll_call.job_is_ending = True
        self.explained()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        # The launcher drops output that it has not forwarded when the abort reaches it.
        time.sleep(0.3)
        from mpi4py import MPI

        with suppress(Exception):
            # The reason has been given, and the library would add a line of its own.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            MPI.COMM_WORLD.Abort(status)
        exit_now(status)  # Abort can return

    def _finish(self) -> None:
        """Serve this rank's samples until every rank has ended."""
        from mpi4py import MPI

        if MPI.Is_finalized():
            return
        # A library may have replaced the exception hook since.
        if self._main_has_failed():
            _log.error("Rank %d has failed, which ends the job.", self._comm.rank)
            self._abort(1)
        if _Exit.status in self._signalled:
            hurry()
        for post in self._posts:
            post.stop_asking()
        self.roll_call.has_ended = True
        signals, farewells = self._pass_signal_on(), [each.leave() for each in self._collectives]
        try:
            poll_until(self._comm.Ibarrier().Test, 0, self._while_waiting)
        except KeyboardInterrupt:
            self.abort(_INTERRUPTED, f"Stopped by SIGINT on rank {self._comm.rank}, which had ended.")
        self.explained()
        self.roll_call.stop()
        for post in self._posts:
            post.stop()
        poll_until(self._all_notices_read, 0, lambda waited: None)
        self._receive_the_rest(len(signals))
        unsent = self.roll_call.unsent + [request for post in self._posts for request in post.unsent]
        MPI.Request.Waitall(signals + farewells + unsent)

    def _receive_the_rest(self, notices_sent: int) -> None:
        """MPI may be finalized only when every message has been received. No rank sends any more."""
        from mpi4py import MPI

        def drain() -> int:
            self.signal_elsewhere()
            others = self.roll_call.drain() + sum(post.drain() for post in self._posts)
            return others + notices_sent - self._notices_read

        under_way = np.ones(1, np.int64)
        while under_way[0]:
            under_way[0] = drain()
            poll_until(self._comm.Iallreduce(MPI.IN_PLACE, under_way).Test, 0, lambda waited: None)

    def _pass_signal_on(self) -> "list[Request]":
        received, ranks = self._signalled.get(_Exit.status, (0, ()))
        return [self._comm.Isend(np.array([received], int), rank) for rank in ranks]

    @staticmethod
    def _main_has_failed() -> bool:
        """Test runners set `sys.last_traceback` too, but it then starts inside them."""
        trace = getattr(sys, "last_traceback", None)
        return (
            trace is not None
            and trace.tb_frame.f_back is None
            and trace.tb_frame.f_globals["__name__"] in _TOP
        )

    def _all_notices_read(self) -> bool:
        return all(each.neighbours_last() is not None for each in self._collectives)

    def _while_waiting(self, waited: float) -> None:
        rank = self._comm.rank
        patience = _SECONDS_TO_SAVE if _Exit.status in self._signalled else _SECONDS_TO_FOLLOW
        if _Exit.status and waited > patience:
            _log.error("Rank %d exited with status %d, which ends the job.", rank, _Exit.status)
            self._abort(_Exit.status)
        # Only a rank whose neighbour is still at work speaks, so that a thousand do not.
        if (
            waited > _WARN_AFTER_SECONDS
            and not self._warned
            and self._collectives[0].neighbours_last() is None
        ):
            self._warned = True
            before = (rank - 1) % self._comm.size
            _log.warning("Rank %d ended a minute ago, but rank %d has not, so the job goes on.", rank, before)
