"""How long the image path holds the GIL: the process's CPU time, less that inside the compiled kernel.

That is an upper bound, since it counts system calls and copies too, during which the GIL is free.
"""

import time
from statistics import median
from typing import Any, Literal
from unittest.mock import patch

from . import _photos
from ._workload import Source

_KERNEL = "headrace.stages.transforms._kernel.render"


def measure(source: Source, rounds: int, seconds: float) -> list[str]:
    inside: list[float] = []

    def timed(*arguments: Any) -> Any:
        started = time.thread_time()
        result = render(*arguments)
        inside.append(time.thread_time() - started)
        return result

    lines = []
    stores: dict[str, Literal["auto"] | None] = {"files": None, "the default store": "auto"}
    render, _ = (patching := patch(_KERNEL, timed)).get_original()
    for name, store in stores.items():
        epoch, figures = _photos.headrace(source, store), []
        with patching:
            for _ in range(1 + rounds):
                before, kernel = time.process_time(), sum(inside)
                samples = epoch(lambda _: None, inspect=False)["samples"]
                kernel = sum(inside) - kernel
                figures.append(((time.process_time() - before - kernel) / samples, kernel / samples))
        outside, within = (1e6 * median(column) for column in zip(*figures[1:], strict=True))
        lines.append(
            f"From {name}: {outside:.0f} µs an image outside the kernel (target 50), {within:.0f} in it."
        )
    return lines
