"""The work of `_jpeg` in later epochs, when Headrace's default store has the files' bytes."""

from functools import partial

from . import _photos
from ._jpeg import THREADS, dali
from ._workload import Contender, Workload

WORKLOAD = Workload(
    "JPEG to 224 px, in later epochs from the default store",
    [
        Contender("Headrace", partial(_photos.headrace, store="auto")),
        Contender("DALI on the CPU", dali, THREADS, 2),
    ],
    _photos.TOLERANCES,
)
