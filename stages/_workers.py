"""How much each of a loader's stages does at once."""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from ..pipeline._checks import whole_number
from ._fetcher import reads_async
from ._reader import Reader
from ._rows import reads_batches

WorkersSetting: TypeAlias = int | Literal["auto"] | Mapping[str, int]


class Workers:
    """The meaning of a loader's `workers` argument."""

    def __init__(self, setting: WorkersSetting, cores: int) -> None:
        self._cores = cores
        self.inline = False
        self._given: dict[str, int] = {}
        if isinstance(setting, Mapping):
            if unknown := setting.keys() - {"read", "transform"}:
                raise ValueError(f"workers can be set for 'read' and 'transform', not for {min(unknown)!r}")
            self._given = {name: whole_number(f"workers[{name!r}]", n, 1) for name, n in setting.items()}
        elif setting != "auto":
            count = whole_number('workers, unless it is "auto" or a dict,', setting, 0)
            self.inline = count == 0
            # Hundreds of reads may wait at once, but transforms need cores.
            self._given = {"read": max(1, count), "transform": max(1, min(count, 4 * cores))}

    @property
    def automatic(self) -> bool:
        return "read" not in self._given

    @property
    def transform(self) -> int:
        return self._given.get("transform", min(self._cores, 16))

    def calls(self, leaf: Any) -> int:
        """The calls to one reader that may be under way at once."""
        if "read" in self._given:
            return self._given["read"]
        if isinstance(leaf, Reader):
            return min(self._cores + 1, 8)
        if reads_async(leaf):
            return 16 if reads_batches(leaf) else 128
        return 8

    def parcels(self, leaf: Any, batch_size: int) -> int:
        """The parcels that must be in the read stage to keep those calls going."""
        if not getattr(leaf, "thread_safe", True) and not reads_async(leaf):
            return 1
        calls = self.calls(leaf)
        return calls if reads_batches(leaf) else math.ceil(calls / batch_size) + 1
