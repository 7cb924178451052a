"""The chunks of one array.

zarr-python interprets the metadata. TensorStore reads the chunks, many times faster and without the GIL,
except in a forked child, in zip files, and of arrays that it does not know: text, and some codecs. Both
decode a chunk once per call.
"""

import asyncio
import math
import re
import warnings
from copy import deepcopy
from dataclasses import replace
from typing import Any, NoReturn, cast

import numpy as np
import tensorstore
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import StorePath

from ....pipeline._internal import allocate
from ..._data._axes import stored_order, to_front
from ..._data._columns import Array, Indices
from ..._data._machine import MachineFault, is_machine_fault
from ..._data._variable import Box, Variable
from .._stamps import state_without
from ._forks import Handle, can_run_inline, run_inline, tensorstore_is_barred
from ._nodes import Node
from ._remote import reason
from ._storage import Storage
from ._watch import watch

#: A chunk is decoded whole, and a failed allocation inside TensorStore would abort the process.
_MOST_CHUNK_BYTES = 2**33
_MOST_RUNS = 16
#: Those of TensorStore's statuses that a damaged or missing chunk can cause.
_ABOUT_DATA = ("DATA_LOSS", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE", "NOT_FOUND")


class ZarrVariable(Variable):
    whole_chunks = True

    def __init__(self, node: Node, strict: bool, axis: int = 0) -> None:
        """`axis` is the stored axis that counts samples."""
        self._axis = axis
        self._name, self._storage, self._strict = node.name, node.storage, strict
        self._array = _open_array(node)
        self.shape, self.dtype = to_front(self._array.shape, axis), self._array.dtype
        self.fill_value = self._array.fill_value
        # In a sharded array these are the inner chunks, which can be read one by one.
        self.chunk_rows = self._array.chunks[axis] if self.shape else None
        size = math.prod(self._array.chunks) * self.dtype.itemsize
        if size > _MOST_CHUNK_BYTES:
            raise ValueError(
                f"{node.name} has chunks of {size:,} bytes (shape {self.shape}, chunks "
                f"{self._array.chunks}), past the limit of 8 GiB. Write it with smaller ones."
            )
        self._engine = _open_engine(node, strict) if self.dtype.kind in "biufc" else None
        self._gaps = _Gaps(node, self._array) if strict else None
        self._watch = watch(node, self._array, axis)

    def cache_facts(self) -> object:
        return state_without(self, "_array", "_engine", "_gaps")

    def take(self, indices: Indices) -> Array:
        if not len(indices):
            return np.empty((0, *self.row_shape), self.dtype)
        self.check_row_fits(self._name, _MOST_CHUNK_BYTES)
        return self.take_box(indices, ())

    def chunk_shape(self) -> tuple[int, ...]:
        return to_front(self._array.chunks, self._axis)[1:]

    def take_box(self, indices: Indices, box: Box) -> Array:
        self._storage.check_readable()
        return self._watch.read(self._take, indices, box)

    def _take(self, indices: Indices, box: Box) -> Array:
        breaks = np.flatnonzero(np.diff(indices) != 1) + 1
        rows = indices if len(breaks) else slice(int(indices[0]), int(indices[-1]) + 1)
        chosen = stored_order(rows, box, self._axis)
        try:
            if self._engine is not None and not tensorstore_is_barred():
                engine = self._engine.get()
                if not box and self._are_few_runs(indices, breaks):
                    return self._read_runs(engine, np.split(indices, breaks))
                found = engine[chosen].read(order="C").result()
            elif self._gaps is not None:
                found = self._gaps.checked(chosen, indices, self._axis, box)
            else:
                found = _select(self._array, chosen)
            return np.ascontiguousarray(np.moveaxis(found, self._axis, 0))
        except (OSError, MemoryError):
            raise
        except Exception as error:  # Each codec has exceptions of its own.
            raise self._explained(error) from None

    def _are_few_runs(self, indices: Indices, breaks: Indices) -> bool:
        """Whether the rows are a few runs, of which no two share a chunk."""
        if len(breaks) >= _MOST_RUNS or self._axis or not self.chunk_rows:
            return False
        return bool((indices[breaks] // self.chunk_rows > indices[breaks - 1] // self.chunk_rows).all())

    def _read_runs(self, engine: tensorstore.TensorStore, runs: list[Indices]) -> Array:
        """Side by side, into memory that is used again. As a list of indices, they take twice as long."""
        result = allocate((sum(map(len, runs)), *engine.shape[1:]), self.dtype.newbyteorder("="))
        targets = np.split(result, np.cumsum([len(run) for run in runs[:-1]]))
        copies = [
            tensorstore.array(target, copy=False, write=True).write(engine[int(run[0]) : int(run[-1]) + 1])
            for run, target in zip(runs, targets, strict=True)
        ]
        for copy in copies:
            copy.result()
        return result

    def _explained(self, error: Exception) -> Exception:
        cause = reason(error)
        status = cause.partition(":")[0]
        if status == "NOT_FOUND" and self._strict:
            return ValueError(
                f"a chunk of {self._name} is missing ({cause!r}). Copy or write the store again. If its "
                "writer left out chunks that hold only the fill value, pass strict=False."
            )
        if "ignored by server" in cause:
            return MachineFault(
                f"{self._name} is sharded, but its server ignores requests for a byte range. "
                "Use a server that supports them, or copy the store to a disk."
            )
        if (re.fullmatch("[A-Z_]{7,}", status) and status not in _ABOUT_DATA) or is_machine_fault(error):
            return MachineFault(
                f"a chunk of {self._name} could not be fetched ({cause!r}). "
                "Check the connection or the mount, the permissions, and the limits on memory and open files."
            )
        return ValueError(f"a chunk of {self._name} could not be read ({cause!r}). Copy or write it again.")


def _select(array: "zarr.Array[Any]", chosen: Any) -> Array:
    if tensorstore_is_barred() and can_run_inline():
        return np.asarray(run_inline(array.async_array.oindex.getitem(chosen)))
    return np.asarray(array.oindex[chosen])


class _Gaps:
    """Finds missing chunks, for which zarr-python gives the fill value and no sign.

    The array is read with a rare fill value. Where that shows, and the true one reads differently, is a gap.
    """

    def __init__(self, node: Node, array: "zarr.Array[Any]") -> None:
        rare = (np.array(b"%d" % n if array.dtype.kind == "O" else n).astype(array.dtype) for n in (165, 0))
        self._mark = next(mark for mark in rare if mark != array.fill_value)
        with warnings.catch_warnings(action="ignore"):  # They were judged when the array was opened.
            metadata: Any = replace(array.metadata, fill_value=cast(Any, self._mark[()]))
            self._marked = zarr.Array(zarr.AsyncArray(metadata, array.store_path))
        self._array = array
        # A gap shows at its chunk's corner. Where shards are nested or transposed, corners may be anywhere.
        codecs = node.metadata.get("codecs", [])
        odd = str(codecs).count("sharding_indexed") > (len(codecs) == 1)
        self._corners = [slice(None, None, 1 if odd else step) for step in array.chunks]

    def checked(self, chosen: Any, rows: Indices, axis: int, box: Box) -> Array:
        found = _select(self._marked, chosen)
        # A box need not hold its chunks' corners.
        corners = np.moveaxis(
            found if box else found[*self._corners[:axis], :, *self._corners[axis + 1 :]], axis, 0
        )
        suspects = np.flatnonzero((corners == self._mark).any(axis=tuple(range(1, found.ndim))))
        if len(suspects):
            again = _select(self._array, stored_order(rows[suspects], box, axis))
            gaps = np.argwhere((found.take(suspects, axis) == self._mark) & (again != self._mark))
            if len(gaps):
                gaps[:, axis] = rows[suspects[gaps[:, axis]]]
                gaps += np.insert([edge.start for edge in box], axis, 0) if box else 0
                place = (gaps[0] // (self._array.shards or self._array.chunks)).tolist()
                # In TensorStore's words.
                raise ValueError(
                    f"NOT_FOUND: it belongs in {self._array.metadata.encode_chunk_key(tuple(place))}"
                )
        return found


class _ReadOnlyStore(Store):
    """For zarr-python. Its store for servers needs fsspec, and that for folders allows one loop only."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, storage: Storage, prefix: str) -> None:
        super().__init__(read_only=True)
        self._storage, self._prefix = storage, prefix

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        match byte_range:
            case RangeByteRequest():
                part = slice(byte_range.start, byte_range.end)
            case OffsetByteRequest():
                part = slice(byte_range.offset, None)
            case SuffixByteRequest():
                part = slice(-byte_range.suffix, None)
            case _:
                part = slice(None)
        value = await asyncio.to_thread(self._storage.get, self._prefix + key, part)
        return None if value is None else prototype.buffer.from_bytes(value)

    def _unused(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("this store only gives the chunks of one array")

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused


def single_value(node: Node) -> Any:
    return _select(_open_array(node), ())


def _open_array(node: Node) -> "zarr.Array[Any]":
    if node.fault is not None:
        raise node.damaged(node.fault)
    store = _ReadOnlyStore(node.storage, node.prefix)
    try:
        with warnings.catch_warnings():
            # Advice for whoever writes such an array.
            warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3")
            warnings.filterwarnings("ignore", "Combining a `sharding_indexed` codec")
            return zarr.Array.from_dict(StorePath(store), deepcopy(node.metadata))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise node.damaged(error) from error


def _open_engine(node: Node, strict: bool) -> Handle[tensorstore.TensorStore] | None:
    spec = {"driver": "zarr3" if node.version == 3 else "zarr", "fill_missing_data_reads": not strict}
    try:
        if tensorstore_is_barred() or (kvstore := node.storage.kvstore(node.prefix)) is None:
            return None
        return Handle(tensorstore.open(spec, kvstore=kvstore, read=True).result())
    except ValueError:
        return None
