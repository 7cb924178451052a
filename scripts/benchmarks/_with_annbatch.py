"""annbatch, which reads runs of rows from random places, and shuffles as many as it holds."""

import importlib
import warnings
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import zarr
from annbatch import DatasetCollection, Loader

from ._jobs import Epoch, Epochs
from ._large import Data, write_samples

# The pre-shuffle would import these on the clock.
for _library in ("dask.array", "xarray"):
    importlib.import_module(_library)
zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
warnings.filterwarnings("ignore", "Consolidated metadata")


def write(data: Data, path: str, folder: str) -> Epochs:
    """A job of no epochs, since only its Python has anndata.

    Chunks hold whole rows. anndata's default cuts the columns too, which annbatch cannot read in place.
    """
    rows = np.arange(data.rows)
    cells = pd.DataFrame({"row": rows, "label": data.labels(rows)}, index=rows.astype(str))
    anndata.AnnData(obs=cells, shape=(data.rows, *data.shape)).write_zarr(path)
    encoding = {"encoding-type": "array", "encoding-version": "0.2.0"}
    write_samples(data, Path(path, "X"), attributes=encoding)
    zarr.consolidate_metadata(path)
    return (epoch for epoch in list[Epoch]())


def _opened(group: Any) -> Any:
    return anndata.AnnData(group["X"], anndata.io.read_elem(group["obs"])[["row", "label"]])


def shuffled(data: Data, path: str, folder: str, convert: bool, chunk_size: int) -> Epochs:
    held = data.memory // data.row_bytes // data.batch * data.batch
    loader = Loader(
        batch_size=data.batch, chunk_size=chunk_size, preload_nchunks=held // chunk_size, shuffle=True
    )
    if convert:
        collection = DatasetCollection(f"{folder}/shuffled.zarr")
        collection.add_adatas([path], dataset_size=held, shuffle_chunk_size=data.chunk)
        loader.use_collection(collection, load_adata=_opened)
    else:
        loader.add_adata(_opened(zarr.open_group(path, mode="r")))
    while True:
        yield ((batch["obs"]["row"], batch["X"], batch["obs"]["label"]) for batch in loader)
