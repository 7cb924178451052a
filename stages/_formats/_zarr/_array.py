"""The chunks of one array.

zarr-python interprets the metadata. TensorStore reads the chunks, many times faster and without the GIL,
except those in zip files and those of arrays that it does not know: text, and some codecs. Both decode a
chunk once per call.
"""

import math
import warnings
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from ....pipeline._internal import allocate
from ..._data._columns import Array, Indices
from ..._data._variable import Variable
from ._nodes import Node
from ._remote import reason
from ._shards import has_odd_shards, shard_with_gap, with_another_fill_value

if TYPE_CHECKING:
    import tensorstore
    import zarr

#: A chunk is decoded whole, and a failed allocation inside TensorStore would abort the process.
_MOST_CHUNK_BYTES = 2**33
_MOST_RUNS = 16


class ZarrVariable(Variable):
    whole_chunks = True

    def __init__(self, node: Node, strict: bool, axis: int = 0) -> None:
        """`axis` is the stored axis that counts samples."""
        self._axis = axis
        self._node, self._name, self._strict = node, node.name, strict
        self._array = _open_array(node, strict)
        stored, self.dtype = self._array.shape, self._array.dtype
        self.shape = (*stored[axis : axis + 1], *stored[:axis], *stored[axis + 1 :])
        self.fill_value = self._array.fill_value
        # In a sharded array these are the inner chunks, which can be read one by one.
        self.chunk_rows = self._array.chunks[axis] if self.shape else None
        size = max(math.prod(self._array.chunks), self.row_size) * self.dtype.itemsize
        if size > _MOST_CHUNK_BYTES:
            raise ValueError(
                f"{node.name} has chunks or rows of {size:,} bytes (shape {self.shape}, chunks "
                f"{self._array.chunks}), past the limit of 8 GiB. Write it with smaller ones."
            )
        self._engine = _open_engine(node, strict) if self.dtype.kind in "biufc" else None
        self._refilled = None
        if strict and self._engine is None and has_odd_shards(node):
            self._refilled = _open_array(with_another_fill_value(node, self._array), strict)

    def take(self, indices: Indices) -> Array:
        if not len(indices):
            return np.empty((0, *(size or 0 for size in self.shape[1:])), self.dtype)
        breaks = np.flatnonzero(np.diff(indices) != 1) + 1
        rows = indices if len(breaks) else slice(int(indices[0]), int(indices[-1]) + 1)
        chosen: Any = (*[slice(None)] * self._axis, rows)
        try:
            if self._engine is not None and self._are_few_runs(indices, breaks):
                return self._read_runs(self._engine, np.split(indices, breaks))
            if self._engine is not None:
                found = self._engine[chosen].read(order="C").result()
            elif self._refilled is not None:
                found = np.asarray(self._array.oindex[chosen])
                if not np.array_equal(found, self._refilled.oindex[chosen], self.dtype.kind in "fcmM"):
                    raise ValueError("NOT_FOUND: it belongs in a shard")
            elif self._strict and (key := shard_with_gap(self._node, self._array, indices, self._axis)):
                raise ValueError(f"NOT_FOUND: it belongs in the shard {key}")
            else:
                found = np.asarray(self._array.oindex[chosen])
            return np.ascontiguousarray(np.moveaxis(found, self._axis, 0))
        except (OSError, MemoryError):
            raise
        except Exception as error:  # Each codec has exceptions of its own.
            raise self._explained(reason(error)) from None

    def _are_few_runs(self, indices: Indices, breaks: Indices) -> bool:
        """Whether the rows are a few runs, of which no two share a chunk."""
        if not 0 < len(breaks) < _MOST_RUNS or self._axis or not self.chunk_rows:
            return False
        return bool((indices[breaks] // self.chunk_rows > indices[breaks - 1] // self.chunk_rows).all())

    def _read_runs(self, engine: "tensorstore.TensorStore", runs: list[Indices]) -> Array:
        """Side by side. TensorStore takes twice as long for the same rows as a list of indices."""
        import tensorstore

        result = allocate((sum(map(len, runs)), *engine.shape[1:]), self.dtype.newbyteorder("="))
        targets = np.split(result, np.cumsum([len(run) for run in runs[:-1]]))
        copies = [
            tensorstore.array(target, copy=False, write=True).write(engine[int(run[0]) : int(run[-1]) + 1])
            for run, target in zip(runs, targets, strict=True)
        ]
        for copy in copies:
            copy.result()
        return result

    def _explained(self, cause: str) -> Exception:
        status = cause.partition(":")[0]
        if status == "NOT_FOUND" and self._strict:
            return ValueError(
                f"a chunk of {self._name} is missing ({cause!r}). Copy or write the store again. If its "
                "writer left out chunks that hold only the fill value, pass strict=False."
            )
        if "ignored by server" in cause:
            return OSError(
                f"{self._name} is sharded, but its server ignores requests for a byte range. "
                "Use a server that supports them, or copy the store to a disk."
            )
        if status in ("ABORTED", "UNAVAILABLE", "DEADLINE_EXCEEDED", "PERMISSION_DENIED", "UNAUTHENTICATED"):
            return OSError(
                f"a chunk of {self._name} could not be fetched ({cause!r}). "
                "Check the connection and the permissions."
            )
        return ValueError(f"a chunk of {self._name} could not be read ({cause!r}). Copy or write it again.")


def _open_array(node: Node, strict: bool) -> "zarr.Array[Any]":
    import zarr
    from zarr.storage import StorePath

    from ._adapter import Adapter

    if node.fault is not None:
        raise node.damaged(node.fault)
    try:
        with warnings.catch_warnings():
            # Advice for whoever writes such an array.
            warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3")
            warnings.filterwarnings("ignore", "Combining a `sharding_indexed` codec")
            place = StorePath(Adapter(node.storage, node.prefix, strict))
            return zarr.Array.from_dict(place, deepcopy(node.metadata))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise node.damaged(error) from error


def _open_engine(node: Node, strict: bool) -> "tensorstore.TensorStore | None":
    import tensorstore

    spec = {"driver": "zarr3" if node.version == 3 else "zarr", "fill_missing_data_reads": not strict}
    try:
        if (kvstore := node.storage.kvstore(node.prefix)) is None:
            return None
        return tensorstore.open(spec, kvstore=kvstore, read=True).result()
    except ValueError:
        return None
