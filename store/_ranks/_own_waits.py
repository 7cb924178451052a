"""Seeing, from another thread, that the script waits for all ranks in a call of its own.

Such a call to mpi4py or torch.distributed passes Headrace by, and never returns once a rank has ended.
"""

import dis
import inspect
import sys
import threading
from types import FrameType
from typing import Any, NamedTuple

_COLLECTIVES = (
    "barrier",
    "bcast",
    "gather",
    "scatter",
    "reduce",
    "allgather",
    "allreduce",
    "alltoall",
    "scan",
)
_BETWEEN_TWO = ("recv", "send", "ssend", "probe")


class OwnWait(NamedTuple):
    """Equal for as long as the script stands at the same place."""

    call: str
    frame: int
    instruction: int


def own_wait(ranks: int) -> OwnWait | None:
    """The call that the main thread is in, if it needs every one of the job's `ranks`."""
    if (frame := sys._current_frames().get(threading.main_thread().ident or 0)) is None:
        return None
    call = _in_torch(frame, ranks) or _in_mpi4py(frame, ranks)
    return OwnWait(call, id(frame), frame.f_lasti) if call else None


def _in_torch(frame: FrameType, ranks: int) -> str | None:
    if frame.f_globals.get("__name__") != "torch.distributed.distributed_c10d":
        return None
    torch, variables = sys.modules["torch.distributed"], frame.f_locals
    # A collective waits for its `work`, and has its `group` by then.
    waits = "work" in variables and isinstance(group := variables.get("group"), torch.ProcessGroup)
    return f"torch.distributed.{frame.f_code.co_name}" if waits and group.size() == ranks else None


def _in_mpi4py(frame: FrameType, ranks: int) -> str | None:
    from mpi4py import MPI

    if len(names := _names_called(frame)) < 2:
        return None
    owner: Any = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:-1]:
        owner = inspect.getattr_static(owner, name, None)
    needs_all = names[-1].lower().startswith(_COLLECTIVES + _BETWEEN_TWO * (ranks == 2))
    return ".".join(names) if needs_all and isinstance(owner, MPI.Intracomm) and owner.size == ranks else None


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
