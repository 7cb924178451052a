"""A folder that gets its name only once it is whole."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._terminal import say


def check_free(out: Path) -> None:
    if ":/" in str(out):
        raise ValueError(f"{str(out)!r} is a URL, but the store is written to a disk. Upload it afterwards.")
    if os.path.lexists(out):
        raise FileExistsError(f"{str(out)!r} exists, and is never overwritten. Remove it, or name another.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A new folder beside `out`, which becomes `out` if the block ends well, and is removed if not."""
    stem = f"{out.name}.partial-"
    out.parent.mkdir(parents=True, exist_ok=True)
    for other in out.parent.iterdir():
        if other.name.startswith(stem):
            say(f"{str(other)!r} is from another conversion. Unless that is still running, remove it.")
    folder = out.with_name(stem + secrets.token_hex(4))
    folder.mkdir()
    try:
        yield folder
        _flush_tree(folder)
        check_free(out)
        folder.rename(out)  # This fails too if another conversion has just finished there.
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    _flush(out.parent)


def write_metadata(folder: Path, metadata: Mapping[str, Any]) -> None:
    """Make `folder` a Zarr array or group. Until then no Zarr library opens it."""
    folder.mkdir(exist_ok=True)
    (folder / "zarr.json").write_text(json.dumps(metadata, indent=1))


def _flush_tree(folder: Path) -> None:
    """Otherwise the new name could survive a power cut that the contents do not."""
    for path in (*folder.rglob("*"), folder):
        _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
