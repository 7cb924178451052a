"""Headrace on large data, in its default order."""

import importlib
from typing import Any

from headrace.stages import Loader, open_data
from headrace.store import DataStore

from ._jobs import Epochs
from ._large import Data

# `open_data` would import these on the clock.
for _library in ("h5py", "pyarrow.compute", "pyarrow.parquet", "tensorstore", "zarr"):
    importlib.import_module(_library)


def shuffled(
    data: Data, path: str, folder: str, spill: bool = True, fields: Any = None, **options: Any
) -> Epochs:
    store = DataStore(memory=data.memory, spill="auto" if spill else False)
    with Loader(open_data(path, fields=fields), data.batch, store=store, **options) as loader:
        while True:
            yield ((batch.indices, batch["samples"], batch["labels"]) for batch in loader)
