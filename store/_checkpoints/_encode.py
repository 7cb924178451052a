"""A state tree as JSON, with its tensors, arrays and bytes given places in one run of bytes."""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

ALIGNMENT = 64
MAX_DEPTH = 64
MAX_TIES = 1024
_HARMLESS_BYTES = 1 << 30
_MOST_EMPTY_ROWS = 1 << 26

COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter, "default": defaultdict}
FACTORIES: dict[str, Any] = {"none": None} | {
    kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter)
}
_TAGS = {kind: tag for tag, kind in (COLLECTIONS | MAPPINGS).items()}
# torch cannot copy its bit-level types, so narrow values are copied as integers of their width.
_INTEGERS = {1: torch.uint8, 2: torch.int16}

Array = torch.Tensor | NDArray[Any]
TreePath = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Spread:
    """A tensor whose rows lie on the ranks of a torch process group. It is stored whole, like any other."""

    dtype: torch.dtype
    shape: torch.Size
    group: Any
    #: Gives this rank's `rows_held`. All the ranks call it together.
    own_rows: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def rows_held(rows: int, rank: int, ranks: int) -> tuple[int, int]:
    """The range that a rank has of a sharded dimension, which torch cuts as `torch.chunk` does."""
    each = -(-rows // ranks)
    return min(rank * each, rows), min((rank + 1) * each, rows)


def most_named_bytes(stored: int) -> int:
    """The limit on the bytes of all names together, since whoever takes a state may copy each."""
    return max(_HARMLESS_BYTES, MAX_TIES * stored)


def has_absurd_rows(empty_shape: Sequence[int]) -> bool:
    """An array of the shape (2**40, 0) takes no memory until something lists its rows."""
    return any(rows > _MOST_EMPTY_ROWS for rows in accumulate(empty_shape, mul))


class Encoded:
    """One state tree. Its `arrays` and `spread` tensors are still the caller's own, and not copies."""

    def __init__(self, name: str, state: object) -> None:
        self.size = 0
        self.arrays: list[tuple[int, Array]] = []
        self.spread: list[tuple[int, Spread]] = []
        self.index: dict[str, dict[str, Any]] = {}
        self._name = name
        self._stored = 0
        self._offsets: dict[Hashable, int] = {}
        self.tree = self._encode(state, ())
        if sum(entry["nbytes"] for entry in self.index.values()) > most_named_bytes(self._stored):
            raise self._refusal((), f"holds the same tensors over {MAX_TIES:,} times", "Hold each once")

    def _encode(self, value: Any, path: TreePath) -> Any:
        # Exact types only: a subclass (an enum, a named tuple) could not come back as it was.
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if kind is int:
            # Other JSON readers round larger numbers, and Python refuses very long decimal ones.
            return value if abs(value) < 2**53 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._tensor(value, path)
        if kind is Spread:
            return {"tensor": self._place(value, _dtype_name(value.dtype), path, value)}
        if len(path) > MAX_DEPTH:
            raise self._refusal(
                path[:8], f"contains itself or is nested over {MAX_DEPTH} levels deep", "Flatten it"
            )
        if kind is list:
            return self._items(value, path)
        if kind in _TAGS:
            return self._mapping(value, path) if isinstance(value, dict) else self._collection(value, path)
        if kind is deque:
            return {"deque": self._items(value, path), "maxlen": value.maxlen}
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._numpy(value, path)
        return self._leaf(value, path)

    def _leaf(self, value: Any, path: TreePath) -> Any:
        kind = type(value)
        if kind is complex:
            return {"complex": self._items((value.real, value.imag), path)}
        if kind is bytes:
            return {"bytes": self._place(np.frombuffer(value, np.uint8), "uint8", path)}
        if kind is torch.dtype:
            return {"dtype": _dtype_name(value)}
        if kind is torch.device:
            return {"device": str(value)}
        raise self._refusal(
            path,
            f"is of type {kind.__module__}.{kind.__qualname__}, which would need pickle",
            "Have state_dict() give plain tensors, arrays, numbers, strings, lists and dicts in its place, "
            "and rebuild it in load_state_dict()",
        )

    def _items(self, items: Any, path: TreePath) -> list[Any]:
        return [self._encode(item, (*path, place)) for place, item in enumerate(items)]

    def _collection(self, value: Any, path: TreePath) -> Any:
        # A set's own order differs between processes, and every rank must find the same layout.
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return {_TAGS[type(value)]: self._items(items, path)}

    def _mapping(self, value: Any, path: TreePath) -> Any:
        pairs = [
            [
                key if type(key) is str else self._encode(key, (*path, key, "key")),
                self._encode(item, (*path, key)),
            ]
            for key, item in value.items()
        ]
        node: dict[str, Any] = {_TAGS[type(value)]: pairs}
        if type(value) is OrderedDict and "_metadata" in vars(value):
            node["metadata"] = self._encode(vars(value)["_metadata"], (*path, "_metadata"))
        if type(value) is defaultdict:
            names = [name for name, factory in FACTORIES.items() if factory is value.default_factory]
            if not names:
                raise self._refusal(
                    path, f"is a defaultdict of {value.default_factory!r}, which is code", "Save dict(value)"
                )
            node["factory"] = names[0]
        return node

    def _tensor(self, value: torch.Tensor, path: TreePath) -> Any:
        node: dict[str, Any]
        if value.layout is torch.sparse_coo:
            pieces = self._items((value._indices(), value._values()), path)
            node = {"sparse": pieces, "shape": list(value.shape), "coalesced": value.is_coalesced()}
        elif value.layout is not torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            raise self._refusal(
                path,
                "is a quantized, nested, meta or compressed sparse tensor",
                "Save a dense or COO tensor that has values, from dequantize() or to_sparse_coo() say",
            )
        else:
            # state_dict() makes a new object for each name of a tied weight, so compare what they view.
            view = (value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg())
            identity = (value.device, value.data_ptr(), view)
            node = {"tensor": self._place(value, _dtype_name(value.dtype), path, identity)}
        if value.requires_grad:
            node["requires_grad"] = True
        if type(value) is torch.nn.Parameter:
            node["parameter"] = True
        return node

    def _numpy(self, value: Any, path: TreePath) -> Any:
        array = np.asarray(value)
        dtype = array.dtype
        if dtype.hasobject or not dtype.itemsize or descr_to_dtype(dtype_to_descr(dtype)) != dtype:
            raise self._refusal(
                path, f"has the NumPy type {dtype}, which would need pickle", "Save its tolist()"
            )
        dtype_name = dtype.name if dtype.isnative and dtype.kind in "biufc" else dtype.str
        tag, identity = ("array", id(value)) if array is value else ("scalar", None)
        name = self._place(array, dtype_name, path, identity)
        return {tag: name, "descr": self._encode(dtype_to_descr(dtype), path)}

    def _place(self, array: Array | Spread, dtype: str, path: TreePath, identity: Hashable = None) -> str:
        """Enter `array` in the index and give its name. Arrays of one identity share their bytes."""
        nbytes, shape = array.nbytes, [*array.shape]
        if not nbytes and has_absurd_rows(shape):
            raise self._refusal(path, f"has no values but the shape {tuple(shape)}", "Leave it out")
        offset = self._offsets.get(identity)
        if offset is None:
            offset = 0
            if nbytes:
                offset = self.size + -self.size % ALIGNMENT
                self.size = offset + nbytes
                self._stored += nbytes
                if isinstance(array, Spread):
                    self.spread.append((offset, array))
                else:
                    self.arrays.append((offset, array))
            if identity is not None:
                self._offsets[identity] = offset
        name = plain_name = "/".join(map(str, path))
        repeats = 1
        while name in self.index:
            repeats += 1
            name = f"{plain_name}~{repeats}"
        self.index[name] = {"dtype": dtype, "shape": shape, "offset": offset, "nbytes": nbytes}
        return name

    def _refusal(self, path: TreePath, problem: str, remedy: str) -> TypeError:
        place = self._name + "".join(f"[{key!r}]" for key in path)
        return TypeError(f"{place} {problem}, so the checkpoint was not saved. {remedy}.")


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def flat_bytes(array: Array) -> Array:
    """The bytes in C order, since a chunk may end inside a value. A view, if they lie in that order."""
    if not isinstance(array, torch.Tensor):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    dense = copyable(array.detach()).resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    integer = _INTEGERS.get(tensor.itemsize)
    return tensor if integer is None else tensor.resolve_neg().view(integer)
