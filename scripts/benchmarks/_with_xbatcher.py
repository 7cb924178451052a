"""xbatcher under a DataLoader. A batch is a run of rows, and the batches are shuffled."""

from typing import Any

import numpy as np
import xarray as xr
from torch.utils.data import DataLoader
from xbatcher import BatchGenerator
from xbatcher.loaders.torch import MapDataset

from ._jobs import Epochs
from ._large import Data


class _Numbered(MapDataset):  # type: ignore[misc]
    def __getitem__(self, number: int) -> tuple[Any, ...]:
        return number, *super().__getitem__(number)


def shuffled(data: Data, path: str, folder: str, workers: int) -> Epochs:
    # Without dask, which would plan each small read.
    arrays = xr.open_zarr(path, chunks=None, consolidated=False)
    runs = [
        BatchGenerator(array, {**array.sizes, "time": data.batch})
        for array in (arrays.samples, arrays.labels)
    ]
    forked: dict[str, Any] = (
        {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    )
    loader: DataLoader[Any] = DataLoader(_Numbered(*runs), None, shuffle=True, num_workers=workers, **forked)
    while True:
        yield (
            (np.arange(data.batch) + number * data.batch, samples, labels)
            for number, samples, labels in loader
        )
