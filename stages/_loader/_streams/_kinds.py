"""The kinds of stream, and what each allows."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from copy import deepcopy
from types import FunctionType
from typing import Any

from torch.utils.data import IterableDataset

from ....pipeline._internal import is_context_manager
from ..._data._turn import is_thread_safe

_RETURNS_ITSELF = (lambda self: self).__code__.co_code


def is_stream(data: object) -> bool:
    if isinstance(data, IterableDataset):
        return True
    return isinstance(data, Iterable | AsyncIterable) and not hasattr(data, "__len__")


def is_torchs(source: object) -> bool:
    return isinstance(source, IterableDataset) and not isinstance(source, AsyncIterable)


def expects_loops_thread(source: object) -> bool:
    """Whether it was written for `DataLoader`. Other iterables may block for ever, and so get a thread."""
    return is_torchs(source) and not is_thread_safe(source)


def has_state(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def has_epochs(source: object) -> bool:
    return callable(getattr(source, "set_epoch", None))


def has_one_place(source: object) -> bool:
    """Whether all loops over it move the same position, or use the same connection."""
    return has_state(source) or isinstance(source, Iterator | AsyncIterator) or is_context_manager(source)


def is_one_shot(source: object) -> bool:
    """Whether a new loop surely goes on where the last stopped. Many iterators start over in `__iter__`."""
    if has_epochs(source) or not isinstance(source, Iterator | AsyncIterator):
        return False
    begin = getattr(type(source), "__aiter__" if isinstance(source, AsyncIterator) else "__iter__")
    return not isinstance(begin, FunctionType) or begin.__code__.co_code == _RETURNS_ITSELF


def may_run_ahead(source: object) -> bool:
    """Whether prefetching is sure to lose nothing, or was asked for. Cancelling may end an async iterator."""
    kept = is_one_shot(source) and not isinstance(source, AsyncIterable)
    return kept or has_state(source) or is_thread_safe(source)


def state_of(source: Any) -> Any:
    return deepcopy(source.state_dict()) if has_state(source) else None
