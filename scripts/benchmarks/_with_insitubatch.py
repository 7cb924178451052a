"""insitubatch, which shuffles the chunks, and then the rows within each block of chunks."""

from itertools import count

from insitubatch import InSituDataset, obstore_store, open_geometries, split_by_chunk

from ._jobs import Epochs
from ._large import Data


def shuffled(data: Data, path: str, folder: str, cache_dir: bool, **setting: int) -> Epochs:
    store = obstore_store(f"file://{path}")
    arrays = open_geometries(store)
    everything = split_by_chunk(arrays["samples"], fractions=(1, 0, 0))
    # It asks for room for two blocks, also where one is all the data.
    cache = {"cache_dir": folder, "cache_budget_bytes": 3 * data.rows * data.row_bytes} if cache_dir else {}
    dataset = InSituDataset(store, everything, arrays, batch_size=data.batch, **cache, **setting)
    try:
        for epoch in count():
            dataset.set_epoch(epoch)
            yield (
                (each.sample_indices, each.arrays["samples"], each.arrays["labels"]) for each in dataset.train
            )
    finally:
        dataset.close()
