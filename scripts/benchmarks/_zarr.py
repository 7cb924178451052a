"""The first shuffled epoch from Zarr, as zarr-python writes it by default: v3, with Zstandard."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import tensorstore
import zarr

from . import _fashion
from ._chunks import CACHE_BYTES, CHUNK_ROWS, FIELDS, Rows, first_epoch, headrace_epoch, shuffled, whole_epoch
from ._workload import Contender, Epoch, Source, Workload


def _path(source: Source) -> str:
    return f"{source.scratch}/fashion.zarr"


def _write(source: Source) -> None:
    group = zarr.open_group(_path(source), mode="w")
    for name, array in zip(FIELDS, _fashion.arrays(source), strict=True):
        group.create_array(name, data=array, chunks=(CHUNK_ROWS, *array.shape[1:]))


def _open(source: Source, cache_bytes: int = 0) -> list[Any]:
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    spec = {"driver": "zarr3", "recheck_cached_data": False}
    return [
        tensorstore.open(spec | {"kvstore": f"file://{_path(source)}/{name}/"}, context=context).result()
        for name in FIELDS
    ]


def _random_reads(source: Source, in_flight: int, cache_bytes: int = 0) -> Epoch:
    def batches() -> Iterator[Rows]:
        images, labels = _open(source, cache_bytes)
        asked = ((rows, images[rows].read(), labels[rows].read()) for rows in shuffled(labels.shape[0]))
        waiting = deque(islice(asked, in_flight))
        while waiting:
            rows, some_images, some_labels = waiting.popleft()
            yield rows, some_images.result(), some_labels.result()
            waiting.extend(islice(asked, 1))

    return first_epoch(source, batches, cached=cache_bytes > 0)


def _cached_reads(source: Source, in_flight: int) -> Epoch:
    return _random_reads(source, in_flight, CACHE_BYTES)


def _tensorstore_whole(source: Source) -> Epoch:
    return whole_epoch(source, lambda: [read.result() for read in [x.read() for x in _open(source)]])


def _zarr_whole(source: Source) -> Epoch:
    def read() -> list[Any]:
        return [zarr.open_array(f"{_path(source)}/{name}", mode="r")[:] for name in FIELDS]

    return whole_epoch(source, read)


_IN_FLIGHT = [{"in_flight": count} for count in (1, 4)]

WORKLOAD = Workload(
    "Zarr: the first shuffled epoch of Fashion-MNIST in batches of 64, from Zstandard chunks of 1,000",
    [
        Contender("Headrace", lambda source: headrace_epoch(source, _path(source))),
        Contender("TensorStore, random reads", _random_reads, _IN_FLIGHT, 20),
        Contender("TensorStore, random reads, cache for all chunks", _cached_reads, _IN_FLIGHT),
        Contender("TensorStore, whole array, unshuffled", _tensorstore_whole, target=0.5),
        Contender("zarr-python, whole array, unshuffled", _zarr_whole, target=0.5),
    ],
    tolerances={},
    set_up=_write,
)
