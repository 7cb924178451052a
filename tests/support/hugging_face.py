"""Streams made with Hugging Face's `datasets`."""

import itertools
import random

import datasets
import torch
from datasets.distributed import split_dataset_by_node

from headrace.stages import Loader
from headrace.store import world

COUNT = 24


def _rows(shards, step):
    for shard in shards:
        yield from ({"id": number} for number in range(shard, COUNT, step))


def generated(shards=4, chosen=slice(None)):
    return datasets.IterableDataset.from_generator(
        _rows, gen_kwargs={"shards": list(range(shards))[chosen], "step": shards}
    )


def tabled(shards=3):
    return datasets.Dataset.from_dict({"id": list(range(COUNT))}).to_iterable_dataset(shards)


def noisy(row):
    return {"noise": random.random()}


class Wrapping(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict
        self.set_epoch = inner.set_epoch

    def __iter__(self):
        yield from self.inner


RESUMABLE = {
    "buffered": lambda: generated().shuffle(seed=1, buffer_size=10),
    "table": lambda: tabled().shuffle(seed=1, buffer_size=10).map(noisy),
    "wrapped": lambda: Wrapping(generated().shuffle(seed=1, buffer_size=10)),
    "shards only": lambda: generated().shuffle(seed=1, buffer_size=1),
    "shards of a table": lambda: tabled().shuffle(seed=1, buffer_size=1),
}


def ids(batches):
    return [number for batch in batches if batch for number in batch["id"].tolist()]


def on_ranks():
    rank = world().rank

    def across_a_resume(make, **options):
        first = ids(itertools.islice(loader := Loader(make(), 4, **options), 2))
        (resumed := Loader(make(), 4, **options)).load_state_dict(loader.state_dict())
        return first + ids(resumed)

    makers = RESUMABLE | {
        "split": lambda: split_dataset_by_node(RESUMABLE["buffered"](), rank, 2),
        "wrapped and split": lambda: Wrapping(split_dataset_by_node(RESUMABLE["buffered"](), rank, 2)),
        "drawing on threads": lambda: tabled().map(noisy).shuffle(seed=1, buffer_size=10),
        "own files": lambda: generated(chosen=slice(rank, None, 2)),
        "filtered": lambda: generated().filter(lambda row: row["id"] % 2 == world().rank),
    }
    found = {name: across_a_resume(make) for name, make in makers.items()}
    found["shared"] = across_a_resume(RESUMABLE["table"], same_stream="share")
    try:
        Loader(generated().shuffle(), 4)
    except ValueError as error:
        found["no seed"] = str(error)
    return found
