"""Headrace on large data, in its default order. The formats' libraries are imported off the clock."""

from typing import Any

import tensorstore  # noqa: F401

from headrace.stages import Loader, open_data
from headrace.store import DataStore

from . import _with_formats  # noqa: F401
from ._jobs import Epochs
from ._large import Data


def shuffled(
    data: Data, path: str, folder: str, spill: bool = True, fields: Any = None, **options: Any
) -> Epochs:
    store = DataStore(memory=data.memory, spill="auto" if spill else False)
    with Loader(open_data(path, fields=fields), data.batch, store=store, **options) as loader:
        while True:
            yield ((batch.indices, batch["samples"], batch["labels"]) for batch in loader)
