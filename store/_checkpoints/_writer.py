"""The actor that makes a snapshot durable, on the background loop."""

import errno
import shutil
from functools import partial
from pathlib import Path

import trio

from ...pipeline._threads import Threads
from . import _format, _names
from ._snapshot import Snapshot

#: Enough for one chunk to be checksummed and written while others wait in fsync.
THREADS = 4

_REMEDIES = {
    errno.ENOSPC: "The disk is full: free some space or keep fewer checkpoints",
    errno.EDQUOT: "The disk quota is used up: free some space or keep fewer checkpoints",
    errno.EROFS: "The file system is read-only: use a run folder that can be written",
    errno.EACCES: "The folder is read-only to this user: change its permissions or use another run folder",
}


async def write_checkpoint(folder: Path, step: int, parts: dict[str, Snapshot], keep: int | None) -> None:
    """Write, publish and prune. If cancelled, it leaves what a kill would, for the next save to clear."""
    group = _names.partial_path(folder, step)
    async with Threads("checkpoint", THREADS) as threads:
        try:
            await threads.run(_begin, group, parts)
            await _write_chunks(threads, group, parts)
            await threads.run(_finish, group, step, parts)
            await threads.run(_names.publish, folder, step, keep)
        except Exception as error:
            await threads.run(partial(shutil.rmtree, group, ignore_errors=True))
            if isinstance(error, OSError):
                raise _explained(error, folder, step) from error
            raise


def _begin(group: Path, parts: dict[str, Snapshot]) -> None:
    _names.prepare(group.parent)
    group.mkdir()
    for name in parts:
        (group / name).mkdir()


async def _write_chunks(threads: Threads, group: Path, parts: dict[str, Snapshot]) -> None:
    chunks = (
        (_format.chunk_path(group / name, index), chunk)
        for name, part in parts.items()
        for index, chunk in enumerate(part.chunks)
    )
    failures: list[Exception] = []

    async def work() -> None:
        # A failure cancels nothing: the other threads must be done before the group is cleared.
        while not failures and (chunk := next(chunks, None)):
            try:
                await threads.run(_format.write_chunk, *chunk)
            except Exception as error:
                failures.append(error)

    async with trio.open_nursery() as nursery:
        for _ in range(THREADS):
            nursery.start_soon(work)
    if failures:
        raise failures[0]


def _finish(group: Path, step: int, parts: dict[str, Snapshot]) -> None:
    for name, part in parts.items():
        _format.write_metadata(group / name, part.document)
        _format.sync_folder(group / name)
    _format.write_metadata(group, _format.group_document(step, ranks=1))
    _format.sync_folder(group)


def _explained(error: OSError, folder: Path, step: int) -> OSError:
    remedy = _REMEDIES.get(error.errno or 0, "Check the folder and its disk")
    return OSError(
        error.errno,
        f"saving the checkpoint of step {step} in {folder} failed: {error.strerror}. {remedy}. "
        "Earlier checkpoints are intact.",
    )
