"""Seeing, from another thread, that the script stands in a call of its own to mpi4py or torch.distributed.

Such calls pass Headrace by. If every rank has ended or stands in one, none of them will ever return.
"""

import dis
import inspect
import re
import sys
import threading
import time
from contextlib import suppress
from itertools import pairwise
from types import FrameType
from typing import Any

from torch import distributed

#: How the names of mpi4py's blocking methods begin.
_BLOCKING = re.compile("all|barrier|bcast|gather|scatter|reduce|(ex)?scan|split|dup|recv|s?send|probe|wait")
_OF_DDP = ("torch.autograd", "torch.nn.parallel")


class OwnWaits:
    def __init__(self) -> None:
        self._place: tuple[int, int] | None = None
        self._since = 0.0

    def look(self) -> FrameType | None:
        """Note where the main thread stands. This must be called often."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if (place := frame and (id(frame), frame.f_lasti)) != self._place:
            self._place, self._since = place, time.monotonic()
        return frame

    def call(self, seconds: float, joined: int | None) -> str | None:
        """The name of the call, if the main thread has been in it at every look for that long.

        A rank that has ended had `joined` that many operations of torch's default group, if it still had one.
        """
        if (frame := self.look()) is None or time.monotonic() - self._since < seconds:
            return None
        if (module := frame.f_globals.get("__name__", "")) == "torch.distributed.distributed_c10d":
            return f"torch.distributed.{frame.f_code.co_name}"
        # With NCCL, any later line that needs a result is where the wait is. Gloo's count has messages too.
        is_ahead = joined is not None and (torch_operations() or 0) > joined
        if is_ahead and (module.startswith(_OF_DDP) or distributed.get_backend() == "nccl"):
            return "an operation of torch.distributed"
        names = _names_called(frame)
        blocking = len(names) > 1 and _BLOCKING.match(names[-1].lower())
        return ".".join(names) if blocking and _may_be_mpis(frame, names[:-1]) else None


def torch_operations() -> int | None:
    """How many this process has started in torch's default group."""
    with suppress(AttributeError, RuntimeError):  # there is none, or its backend does not count
        return int(distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return None


def _may_be_mpis(frame: FrameType, names: list[str]) -> bool:
    """Whether that dotted name is an object of mpi4py's, or a function or property that may give one."""
    owner: Any = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:]:
        if not isinstance(owner, property):
            owner = inspect.getattr_static(owner, name, None)
    kind = owner if isinstance(owner, type) else type(owner)
    hidden = isinstance(owner, property) or inspect.isfunction(owner)
    return hidden or any(base.__module__.startswith("mpi4py") for base in kind.__mro__)


def _names_called(frame: FrameType) -> list[str]:
    """The dotted name of what the frame is calling, which has no frame itself if it is compiled."""
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    if not done or "CALL" not in done[-1].opname or (place := done[-1].positions) is None:
        return []
    start, names = (place.lineno, place.col_offset), list[str]()
    for before, each in pairwise(done):
        if each.positions and (each.positions.lineno, each.positions.col_offset) == start:
            # From Python 3.13 one step may handle two variables, and it has the position of the first.
            if not names and each.opname == "LOAD_ATTR" and isinstance(before.argval, tuple):
                names.append(before.argval[-1])
            names += [each.argval] * (each.opname.startswith("LOAD_") and isinstance(each.argval, str))
    return names
