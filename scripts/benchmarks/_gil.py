"""How long the image path may hold the GIL: the process's CPU time, less that inside the compiled kernel.

That is an upper bound, since it counts system calls too, during which the GIL is free.
"""

import time
from itertools import chain, product
from statistics import median
from typing import Any, Literal
from unittest.mock import patch

from headrace.stages import Loader

from . import _photos
from ._workload import Source

_KERNEL = "headrace.stages.transforms._kernel.render"
_STORES: dict[str, Literal["auto"] | None] = {"files": None, "the default store": "auto"}


def measure(source: Source, rounds: int, seconds: float) -> list[str]:
    calls: list[tuple[float, int]] = []

    def timed(*arguments: Any) -> Any:
        started = time.thread_time()
        result = render(*arguments)
        calls.append((time.thread_time() - started, len(result)))
        return result

    lines, (render, _) = [], (patching := patch(_KERNEL, timed)).get_original()
    for (name, store), size in product(_STORES.items(), (_photos.BATCH, 256)):
        figures, recipe = [], _photos.recipe(_photos.SIDE)
        with patching, Loader(_photos.reader(source), size, transforms=recipe, store=store) as loader:
            for _ in range(1 + rounds):
                before, first = time.process_time(), len(calls)
                # Several epochs, so that calls under way at either end count for little.
                for _batch in chain(*[loader] * 4):
                    pass
                spent, (kernel, count) = (
                    time.process_time() - before,
                    map(sum, zip(*calls[first:], strict=True)),
                )
                figures.append(((spent - kernel) / count, kernel / count))
        outside, within = (1e6 * median(column) for column in zip(*figures[1:], strict=True))
        lines.append(
            f"From {name}, by {size}: {outside:.0f} µs an image outside the kernel, {within:.0f} in it."
        )
    return lines
