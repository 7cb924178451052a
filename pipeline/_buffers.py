"""Large arrays whose memory is used again once nothing refers to them.

The kernel clears each page of a fresh array on first touch, which costs more than filling it.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST = 2**18
#: The most that lies idle. The longest idle goes first.
_IDLE_BYTES = 256 * 2**20

# Finalizers run on any thread at any moment, so this uses only a deque's atomic operations, and no lock.
_idle: deque[NDArray[np.uint8]] = deque()


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `numpy.empty`. No view of the result, nor a tensor made from one, is ever overwritten."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= nbytes <= _IDLE_BYTES:
        return np.empty(shape, dtype)
    # Eight sizes for each power of two, so that parcels of about the same size share blocks.
    grain = 1 << (nbytes.bit_length() - 4)
    block = _take(-(-nbytes // grain) * grain)
    # NumPy lets a view refer past its parent to the owner of the memory, but not past a memoryview.
    lent = np.frombuffer(block.data, np.uint8, nbytes)
    weakref.finalize(lent, _give_back, block).atexit = False
    return lent.view(dtype).reshape(shape)


def _take(nbytes: int) -> NDArray[np.uint8]:
    for _ in range(len(_idle)):
        try:
            block = _idle.pop()
        except IndexError:
            break
        if nbytes <= block.nbytes < 2 * nbytes:
            return block
        _idle.appendleft(block)
    return np.empty(nbytes, np.uint8)


def _give_back(block: NDArray[np.uint8]) -> None:
    _idle.append(block)
    try:
        while sum(each.nbytes for each in _idle.copy()) > _IDLE_BYTES:
            _idle.popleft()
    except IndexError:
        pass
