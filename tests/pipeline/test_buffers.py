import numpy as np
import torch

from headrace.pipeline._buffers import allocate


def fresh():
    return allocate((700, 333), np.dtype("f4"))


def test_memory_is_used_again_only_when_the_last_view_has_gone():
    array = fresh()
    address = array.ctypes.data
    kept = torch.from_numpy(array[5:7].reshape(-1))[3:]
    del array
    others = [fresh() for _ in range(20)]
    assert address not in [other.ctypes.data for other in others]
    del kept
    assert fresh().ctypes.data == address
