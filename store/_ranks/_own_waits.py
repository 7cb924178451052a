"""Seeing, from another thread, that the script waits for all ranks in a call of its own.

Such a call to mpi4py or torch.distributed passes Headrace by, and never returns once a rank has ended.
"""

import dis
import inspect
import sys
import threading
import time
from types import FrameType
from typing import Any

#: No rank can leave these before all have come.
_OF_ALL = ("barrier", "all")
#: A rank may have done its part in these and ended, so they tell something only if there is no third.
_OF_TWO = ("bcast", "broadcast", "gather", "scatter", "reduce", "recv", "send", "ssend", "probe")


class OwnWaits:
    def __init__(self, ranks: int) -> None:
        self._ranks, self._calls = ranks, _OF_ALL + _OF_TWO * (ranks == 2)
        self._place: tuple[int, int] | None = None
        self._since = 0.0

    def stuck_in(self, seconds: float) -> str | None:
        """The call that needs all ranks, if the main thread has been in one each time for that long."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        place, now = frame and (id(frame), frame.f_lasti), time.monotonic()
        if frame is None or place != self._place:
            self._place, self._since = place, now
        elif now - self._since > seconds:
            self._since, (names, size) = now, _in_torch(frame) or _in_mpi4py(frame)
            if size == self._ranks and names[-1].lower().startswith(self._calls):
                return ".".join(names)
        return None


def _in_torch(frame: FrameType) -> tuple[list[str], int] | None:
    """The call's dotted name, and the size of its group."""
    if frame.f_globals.get("__name__") != "torch.distributed.distributed_c10d":
        return None
    # A collective waits for its `work`, and has its `group` by then.
    group = frame.f_locals.get("group") if "work" in frame.f_locals else None
    known = isinstance(group, sys.modules["torch.distributed"].ProcessGroup)
    return ["torch.distributed", frame.f_code.co_name], group.size() if group and known else 0


def _in_mpi4py(frame: FrameType) -> tuple[list[str], int]:
    from mpi4py import MPI

    names = _names_called(frame)
    owner: Any = names and frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:-1]:
        owner = inspect.getattr_static(owner, name, None)
    return names, owner.size if isinstance(owner, MPI.Intracomm) and owner else 0


def _names_called(frame: FrameType) -> list[str]:
    """The dotted name of what the frame is calling, which has no frame itself if it is compiled."""
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    if not done or "CALL" not in done[-1].opname or (place := done[-1].positions) is None:
        return []
    start, names = (place.lineno, place.col_offset), []
    for each in done:
        if each.positions and (each.positions.lineno, each.positions.col_offset) == start:
            names += [each.argval] * (each.opname.startswith("LOAD_") and isinstance(each.argval, str))
    return names
