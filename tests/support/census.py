"""What a process holds, as the kernel and the interpreter count it."""

import gc
import os
import threading
from collections import Counter
from pathlib import Path

from headrace.store import world
from headrace.store._internal import group_of


def status(field, process="self"):
    """A size from /proc, in bytes."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


def children():
    found = []
    for task in Path("/proc/self/task").iterdir():
        try:
            found += (task / "children").read_text().split()
        except OSError:  # the thread has just ended
            continue
    return found


def descriptors(process="self"):
    """What each open descriptor refers to, by its path in /proc."""
    found = {}
    for path in Path(f"/proc/{process}/fd").iterdir():
        try:
            found[path] = os.fspath(path.readlink())
        except OSError:  # it has just been closed
            continue
    return found


def held():
    """The things that a leak would add to. Trio's and the executors' idle threads are capped by them."""
    counts = {
        "threads": sum(thread.name.startswith("headrace") for thread in threading.enumerate()),
        "descriptors": len(descriptors()),
        "children": len(children()),
    }
    if (post := group_of(world()).post) is not None:
        from mpi4py import MPI

        # MPICH uses freed handles again, so a new one's number rises only as communicators are kept.
        probe = MPI.COMM_SELF.Dup()
        counts["communicators"] = probe.py2f() & 0xFFFF
        probe.Free()
        counts |= {"services": len(post._services), "requests": len(post._questions) + len(post.unsent)}
    return counts


def objects():
    """Less Trio's deadlines: it lets a thousand stale ones gather, each a tuple, a scope and its reason."""
    gc.collect()
    kinds = Counter(type(each).__name__ for each in gc.get_objects())
    return kinds.total() - 2 * kinds["CancelScope"] - kinds["CancelReason"]


def everyones(value):
    return group_of(world()).meetings.meet("comparing notes", value)
