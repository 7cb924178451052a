"""A small process on each host that outlives its ranks, since the launcher kills all when one dies.

It names the rank that died first, and removes the shared memory that MPICH leaves unless it is finalized.
It runs this file with only the standard library.
"""

import json
import os
import select
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_MPICH_FILES = "/dev/shm/mpich_shm_"

#: A rank's number, its process id, the namespace of that id, and the MPI library's files.
Member = tuple[int, int, str, list[str]]


def start(host: "Intracomm", rank: int) -> Callable[[], None]:
    """Have the host's ranks watched. Any of them calls the result once their end has been explained."""
    members = host.gather(_describe_process(rank))
    path = host.bcast(_spawn(members) if members else None)
    pipe = -1
    with suppress(OSError):
        pipe = os.open(path or "", os.O_WRONLY | os.O_NONBLOCK)

    def explained() -> None:
        with suppress(OSError):
            os.write(pipe, b"!")

    return explained


def _describe_process(rank: int) -> Member | None:
    try:
        with open("/proc/self/maps", errors="replace") as maps:  # noqa: PTH123
            files = {line.split(maxsplit=5)[-1].rstrip() for line in maps}
        namespace = os.readlink("/proc/self/ns/pid")  # noqa: PTH115
    except OSError:
        return None
    return rank, os.getpid(), namespace, [file for file in files if file.startswith(_MPICH_FILES)]


def _spawn(members: list[Member | None]) -> str | None:
    """The path of the watcher's input, if there can be a watcher."""
    if not all(member and members[0] and member[2] == members[0][2] for member in members):
        return None
    with ExitStack() as stack, suppress(AttributeError, OSError):  # it needs Linux 5.3
        handles = {}
        for member in filter(None, members):
            stack.callback(os.close, handle := os.pidfd_open(member[1]))
            handles[handle] = member
        theirs, ours = os.pipe()
        stack.callback(os.close, theirs)
        subprocess.run(
            [sys.executable, "-I", "-S", __file__, json.dumps(list(handles.items()))],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            pass_fds=list(handles),
            start_new_session=True,
            check=False,
        )
        return f"/proc/{os.getpid()}/fd/{ours}"
    return None


def _watch(members: dict[int, Member]) -> None:
    # Unlike select, epoll gives events in the order in which they happened.
    events = select.epoll()
    for handle in members:
        events.register(handle, select.EPOLLIN)
    if os.fork():
        return
    rank, process, *_ = members[events.poll()[0][0]]
    if not (select.select([0], [], [], 0)[0] and os.read(0, 1)):
        news = (
            f"Rank {rank} (pid {process}) was the first to die on {os.uname().nodename}, which ends the job. "
            "It crashed, or was killed: if by SIGKILL, most often for lack of memory.\n"
        )
        with suppress(OSError):
            os.write(2, news.encode())
    for _ in members:
        events.unregister(events.poll()[0][0])
    for file in {file for *_, files in members.values() for file in files}:
        with suppress(OSError):
            os.unlink(file)  # noqa: PTH108


if __name__ == "__main__":
    _watch(dict(json.loads(sys.argv[1])))
