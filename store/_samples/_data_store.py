"""The user's settings for keeping samples."""

import os
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from ...pipeline._internal import byte_count
from ._tiers import Budget

Mode = Literal["lazy", "preload", "node"]


class Settings(NamedTuple):
    mode: Mode
    memory: int | None
    spill: Path | None
    decoded: bool


class DataStore:
    """Keeps samples in the ranks' memory, so that the job reads each from storage once.

    Loaders over the same reader, or over parts of it, share its samples if their stores' settings are equal.

    Args:
        mode: `"lazy"`: each sample has one owner rank, which reads it when it is first asked for and serves
            it from then on. `"preload"`: owners read everything while the loader is made. `"node"`: likewise,
            and then each host has one copy in shared memory, so batches need no exchange.
        memory: The bytes of samples that one rank may keep; by default its share of half the host's memory.
        spill: A folder on the host's own disk for what exceeds `memory`. Without one, that is read again.
        decoded: Whether to keep images as pixels, and not as the bytes of their files.
    """

    def __init__(
        self,
        mode: Mode = "lazy",
        *,
        memory: int | None = None,
        spill: str | os.PathLike[str] | None = None,
        decoded: bool = False,
    ) -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, not {mode!r}")
        limit = None if memory is None else byte_count("memory", memory)
        self._settings = Settings(mode, limit, None if spill is None else Path(spill).expanduser(), decoded)
        self._budget = None if limit is None else Budget(limit)
        #: Keeps the samples for a later loader, after those that read them have gone.
        self._leases: set[object] = set()

    def __repr__(self) -> str:
        mode, memory, spill, decoded = self._settings
        return f"DataStore({mode!r}, memory={memory}, spill={spill and str(spill)!r}, decoded={decoded})"


def settings_of(store: DataStore) -> Settings:
    return store._settings


def keep(store: DataStore, lease: object) -> None:
    """Let the cache of `lease` live as long as `store` does."""
    store._leases.add(lease)
