"""A state tree back from its JSON and its arrays' bytes, which a checkpoint or another rank gave.

Only the types named here can be made.
"""

import json
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype

from .._ranks._collectives import Peers
from . import _encode
from ._encode import COLLECTIONS, FACTORIES, MAPPINGS, MAX_DEPTH, MAX_TIES, Encoded, flat_bytes
from ._stored import Chunks, Stored, new_bytes

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

#: A level of a state is at most two calls of `decode`, and a leaf such as a complex number a few more.
_MOST_CALLS = 2 * MAX_DEPTH + 8

#: The offset and length of an array's bytes.
Span = tuple[int, int]


class Decoder:
    """Decodes the nodes of one tree. `data` holds a uint8 tensor for each span in `index`."""

    def __init__(self, index: dict[str, Any], data: dict[Span, torch.Tensor]) -> None:
        self._index = index
        self._data = data
        self._tied: dict[Hashable, Any] = {}
        self._depth = 0
        self._bytes_left = _encode.most_named_bytes(sum(length for _, length in data))

    def decode(self, node: Any) -> Any:
        self._depth += 1
        if self._depth > _MOST_CALLS:
            raise ValueError(f"its state is nested over {MAX_DEPTH} levels deep")
        value = self._value(node)
        self._depth -= 1
        return value

    def _value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag = next(iter(node), "")
        content = node[tag]
        if tag in COLLECTIONS:
            return COLLECTIONS[tag](self.decode(content))
        if tag in MAPPINGS:
            return self._mapping(tag, node)
        match tag:
            case "int":
                return int(content, 16)
            case "float":
                return float(content)
            case "complex":
                return complex(*self.decode(content))
            case "deque":
                return deque(self.decode(content), node["maxlen"])
            case "dtype":
                return _DTYPES[content]
            case "device":
                return torch.device(content)
            case "bytes":
                return self._take(content).numpy().tobytes()
            case "scalar":
                return self._take(content).numpy().view(self._numpy_dtype(node))[0]
            case "array" | "tensor":
                return self._array(tag, node)
            case "sparse":
                return self._sparse(node)
        raise ValueError(f"it holds a value of the unknown kind {tag!r}")

    def _mapping(self, tag: str, node: dict[str, Any]) -> Any:
        mapping: Any = defaultdict(FACTORIES[node["factory"]]) if tag == "default" else MAPPINGS[tag]()
        for key, item in node[tag]:
            mapping[self.decode(key)] = self.decode(item)
        if "metadata" in node:
            mapping._metadata = self.decode(node["metadata"])
        return mapping

    def _span(self, name: str) -> Span:
        return self._index[name]["offset"], self._index[name]["nbytes"]

    def _take(self, name: str) -> torch.Tensor:
        """Bytes that will be copied are given out once, so that a small file cannot fill the memory."""
        span = self._span(name)
        return self._data.pop(span) if span[1] else self._data[span]

    def _numpy_dtype(self, node: dict[str, Any]) -> Any:
        dtype = descr_to_dtype(self.decode(node["descr"]))
        if dtype.hasobject:
            raise ValueError("it holds an array of Python objects")
        return dtype

    def _array(self, tag: str, node: dict[str, Any]) -> Any:
        entry, span = self._index[node[tag]], self._span(node[tag])
        self._count(node[tag], entry)
        value: Any
        if tag == "array":
            value = self._data[span].numpy().view(self._numpy_dtype(node)).reshape(entry["shape"])
        else:
            # detach() makes it a tensor in its own right, not a view of bytes.
            dense = self._data[span].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"]).detach()
            value = _with_autograd(dense, node)
        if not entry["nbytes"]:
            return value
        return self._tied.setdefault((tag, span, "parameter" in node, "requires_grad" in node), value)

    def _count(self, name: str, entry: dict[str, Any]) -> None:
        self._bytes_left -= entry["nbytes"]
        if self._bytes_left < 0:
            raise ValueError(f"it names its tensors, such as {name!r:.80}, over {MAX_TIES:,} times each")
        shape = entry["shape"]
        if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise ValueError(f"{name!r:.80} has {shape!r:.80} in place of a shape")
        if not entry["nbytes"] and _encode.has_absurd_rows(shape):
            raise ValueError(f"{name!r:.80} has no values, but claims the shape {shape!r:.80}")

    def _sparse(self, node: dict[str, Any]) -> torch.Tensor:
        indices, values = self.decode(node["sparse"])
        with torch.sparse.check_sparse_tensor_invariants():  # type: ignore[no-untyped-call]
            tensor = torch.sparse_coo_tensor(
                indices, values, node["shape"], device="cpu", is_coalesced=node["coalesced"]
            )
        return _with_autograd(tensor, node)


class LazyDecoder(Decoder):
    """Gives a `Stored` for each plain tensor that only dicts, lists and tuples lead to. Reads the rest."""

    def __init__(self, index: dict[str, Any], spans: list[Span], chunks: Chunks) -> None:
        super().__init__(index, dict.fromkeys(spans, new_bytes(0)))
        self._chunks, self._unread = chunks, set(spans)
        self._lazy = True

    def _value(self, node: Any) -> Any:
        if not (self._lazy and isinstance(node, dict)) or next(iter(node), "") in (
            "dict",
            "ordered",
            "tuple",
        ):
            return super()._value(node)
        if list(node) == ["tensor"] and (entry := self._index[node["tensor"]])["nbytes"]:
            self._count(node["tensor"], entry)
            stored = Stored(self._chunks, entry["offset"], _DTYPES[entry["dtype"]], entry["shape"])
            if stored.nbytes != entry["nbytes"]:
                raise ValueError(f"the shape of {node['tensor']!r:.80} does not fit its bytes")
            return self._tied.setdefault((entry["offset"], stored.dtype, stored.shape), stored)
        self._lazy = False
        value = super()._value(node)
        self._lazy = True
        return value

    def _span(self, name: str) -> Span:
        if (span := super()._span(name)) in self._unread:
            self._unread.remove(span)
            self._data[span] = self._chunks.read(*span)
        return span


def _with_autograd(tensor: torch.Tensor, node: dict[str, Any]) -> torch.Tensor:
    if "parameter" in node:
        return torch.nn.Parameter(tensor, requires_grad="requires_grad" in node)
    return tensor.requires_grad_("requires_grad" in node)


def swap_states(peers: Peers, group: int, state: object, doing: str) -> Any:
    """Give `state` to the rank at this one's place in `group`, and return its, with tensors on the CPU."""
    own = Encoded("the state", state)
    own_head = np.frombuffer(json.dumps([own.index, own.tree]).encode(), np.uint8)
    length = np.zeros(1, np.int64)
    peers.swap(group, [np.array([len(own_head)], np.int64).view(np.uint8)], [length.view(np.uint8)], doing)
    head = np.empty(length[0], np.uint8)
    peers.swap(group, [own_head], [head], doing)
    index, tree = json.loads(head.tobytes())
    spans = sorted({(entry["offset"], entry["nbytes"]) for entry in index.values()})
    data = {span: new_bytes(span[1]) for span in spans}
    flat = (flat_bytes(array) for _, array in own.arrays)
    outgoing = [each.cpu().numpy() if isinstance(each, torch.Tensor) else each for each in flat]
    peers.swap(group, outgoing, [each.numpy() for each in data.values()], doing)
    return Decoder(index, data).decode(tree)
