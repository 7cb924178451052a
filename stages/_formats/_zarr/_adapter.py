"""A storage as a read-only store for zarr-python."""

import asyncio
from typing import Any, NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype

from ._storage import Storage


class Adapter(Store):
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, storage: Storage, prefix: str, strict: bool) -> None:
        super().__init__(read_only=True)
        self._storage, self._prefix, self._strict = storage, prefix, strict

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        value = await asyncio.to_thread(self._storage.get, self._prefix + key, _as_slice(byte_range))
        if value is None and self._strict:
            raise ValueError(f"NOT_FOUND: the chunk {key} is missing")  # in TensorStore's words
        return None if value is None else prototype.buffer.from_bytes(value)

    def _unused(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("this store only gives the chunks of one array")

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused


def _as_slice(request: ByteRequest | None) -> slice:
    match request:
        case RangeByteRequest():
            return slice(request.start, request.end)
        case OffsetByteRequest():
            return slice(request.offset, None)
        case SuffixByteRequest():
            return slice(-request.suffix, None)
    return slice(None)
