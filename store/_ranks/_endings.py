"""Ending a job: all ranks together, or at once when one raises. Left to the engine, either might hang it.

Python tells an exit hook nothing of the status, so a rank that exits ends like any other. It serves its
samples until all have ended, a rank that waits for it raises, and the launcher then reports the status. A
rank that dies without the hooks, by a signal or `os._exit`, is the launcher's to notice.
"""

import io
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from types import TracebackType
from typing import NamedTuple, NoReturn

import numpy as np

from ...pipeline._internal import before_exit, hurry
from ._comm import Engine, RankLost, poll_until
from ._post import Post
from ._roll_call import RollCall

_log = logging.getLogger("headrace.ranks")

#: How long a rank that a signal has ended waits for the others to finish a step and write a checkpoint.
_SECONDS_TO_SAVE = 300.0
#: How long an ending rank waits for the replies to what it had prefetched: usually, and after a signal.
_SECONDS_FOR_REPLIES, _HURRIED_SECONDS_FOR_REPLIES = 3.0, 0.3
_INTERRUPTED = 128 + signal.SIGINT


class _Signalled(NamedTuple):
    received: signal.Signals
    status: int
    tell_all: bool


class _Exit(SystemExit):
    """An exit that calls `if_uncaught` if it ends the script, before the exit hooks run."""

    def __init__(self, status: int, if_uncaught: Callable[[], None]) -> None:
        super().__init__(status)
        self._if_uncaught = if_uncaught

    def __del__(self) -> None:
        # With no frame beneath, it was the interpreter that caught this, and not an `except` clause.
        if sys._getframe().f_back is None:
            self._if_uncaught()


class Ending:
    """All ranks make one together. It hooks into an uncaught exception, Python's exit and the engine's."""

    def __init__(self, engine: Engine) -> None:
        engine.open(self._finish)
        self._engine, self._comm = engine, engine.everyone.dup("ending")
        self._rank = self._comm.rank
        self.roll_call = RollCall(engine)
        self._everyone = self.roll_call.enrol(self._comm, lambda: 0)
        #: Each group's, to be stopped at the end.
        self.posts: list[Post] = []
        self._process = os.getpid()
        self._signalled: _Signalled | None = None
        self._finished = self._warned = False
        self._print_exception, sys.excepthook = sys.excepthook, self._fail
        before_exit(self._finish)

    def exit_by(self, received: signal.Signals, status: int, *, tell: bool) -> NoReturn:
        """Exit after a signal. Unless the script catches that, `tell` has all ranks learn of the signal.

        The next rank always learns of it, since that is the one to notice that this one has ended.
        """
        signalled = _Signalled(received, status, tell and self.signal_elsewhere() is None)
        raise _Exit(status, partial(setattr, self, "_signalled", signalled))

    def signal_elsewhere(self) -> signal.Signals | None:
        """The signal by which another rank has ended, if one has told this one."""
        return ended[0] if (ended := self.roll_call.signal_elsewhere) else None

    def follow_signal(self) -> None:
        """Exit as another rank has, if that was by a signal."""
        if ended := self.roll_call.signal_elsewhere:
            self.exit_by(*ended, tell=False)

    def abort(self, status: int, message: str) -> NoReturn:
        """End the job. If several ranks do so at about the same time, only one gives its message."""
        self.roll_call.ask_to_abort(status, message)
        time.sleep(self.roll_call.time_outs.answer)  # which passes only if rank 0 does not answer
        self._engine.abort(status, message)

    def _fail(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if self._finished or os.getpid() != self._process:
            self._print_exception(kind, error, trace)
            return
        if isinstance(sys.stderr, io.StringIO):
            # torch.distributed's hook collects what this one prints until it returns, which it never does.
            sys.stderr = sys.__stderr__
        if isinstance(error, KeyboardInterrupt):
            self.abort(_INTERRUPTED, f"Stopped by SIGINT on rank {self._rank}.")
        try:
            error.add_note(f"on rank {self._rank} of {self._comm.size}, which ends the job")
            self._print_exception(kind, error, trace)
        finally:
            self._close(failed=True)

    def _finish(self) -> None:
        """Serve this rank's samples until every rank has ended."""
        if self._finished or os.getpid() != self._process:
            return None
        if not self._signalled and _script_has_raised():  # and a library has replaced the exception hook
            _log.error("Rank %d has failed, which ends the job.", self._rank)
            return self._close(failed=True)
        if signalled := self._signalled:
            hurry()
        for post in self.posts:
            post.stop_asking(_HURRIED_SECONDS_FOR_REPLIES if signalled else _SECONDS_FOR_REPLIES)
        if signalled:
            self.roll_call.tell_of(signalled.received, signalled.status, everyone=signalled.tell_all)
        self.roll_call.leave()
        try:
            poll_until(self._comm.start_sum(np.zeros(1, np.int32)), 0, self._while_others_work)
            self._finished = True
            self._drain()
        except KeyboardInterrupt:
            self.abort(_INTERRUPTED, f"Stopped by SIGINT on rank {self._rank}, which had ended.")
        except RankLost:
            return self._close(failed=True)
        return self._close(failed=False)

    def _close(self, *, failed: bool) -> None:
        self._finished = True
        self._engine.close(failed=failed)
        for talker in self._talkers:
            talker.stop()

    @property
    def _talkers(self) -> list[RollCall | Post]:
        return [self.roll_call, *self.posts]

    def _while_others_work(self, waited: float) -> None:
        if self._signalled and waited > _SECONDS_TO_SAVE:
            status = self._signalled.status
            self._engine.abort(status, f"Rank {self._rank} exited with status {status}, which ends the job.")
        # Only a rank whose neighbour is still at work speaks, so that a thousand do not.
        if waited > self.roll_call.time_outs.warn and not (self._warned or self._everyone.is_deserted(1)):
            self._warned = True
            _log.warning(
                "Rank %d ended %.0f s ago, but rank %d has not, so the job goes on. For one rank to end a "
                "job, have it raise an exception.",
                self._rank,
                waited,
                self._everyone.before,
            )

    def _drain(self) -> None:
        """An engine may be ended only when every message has been received."""
        for talker in self._talkers:
            talker.stop()
        under_way = np.ones(1, np.int64)
        while under_way[0]:
            under_way[0] = sum(talker.drain() for talker in self._talkers)
            poll_until(self._comm.start_sum(under_way))
        poll_until(lambda: all(done() for talker in self._talkers for done in talker.unsent))


def _script_has_raised() -> bool:
    """Test runners set `sys.last_traceback` too, but it then starts inside them."""
    if multiprocessing.parent_process():  # which catches all, and runs the exit hooks while it has the status
        return any(
            x.f_code.co_name == "_bootstrap" and x.f_locals.get("exitcode") for x, _ in walk_stack(None)
        )
    trace = getattr(sys, "last_traceback", None)
    return (
        trace is not None
        and trace.tb_frame.f_back is None
        and trace.tb_frame.f_globals["__name__"] in ("__main__", "runpy")
    )
