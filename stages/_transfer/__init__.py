"""The last stage of a loader: arrays become tensors on the device.

_stage    the stage, and the `Route` by which a run's batches reach the loop that takes them
_sender   a batch's copies and the arithmetic that its transforms left for the device
_ring     the pinned buffers that copies pass through
_cuda     every call that is particular to CUDA
"""

from ._stage import Route, finishing, transferring

__all__ = ["Route", "finishing", "transferring"]
