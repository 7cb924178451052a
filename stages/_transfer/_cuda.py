"""Every call that is particular to CUDA. The tests put a simulated device in its place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

Event = torch.cuda.Event


class Cuda:
    """One GPU and the side stream on which batches are copied to it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        # A new thread starts on GPU 0, where pinning memory would make a context for every rank.
        with torch.cuda.device(self.device), torch.cuda.stream(self._side):
            yield

    def pinned(self, nbytes: int) -> torch.Tensor:
        """If it is dropped while a copy reads it, torch's allocator holds it back until that has finished."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def mark(self) -> Event:
        """An event that follows what is queued on this thread's stream. Waiting for it does not spin."""
        event = Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.device))
        return event

    def adopt(self, tensors: Iterable[torch.Tensor], ready: Event) -> None:
        """Let this thread's stream use tensors that the side stream is filling. The host does not wait."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(ready)
        for tensor in tensors:
            # Else, once dropped, its memory could take the next copy while this stream still reads it.
            tensor.record_stream(stream)


# Torch caches device memory per stream, so all loaders share one.
@cache
def cuda_of(device: torch.device) -> Cuda | None:
    return Cuda(device) if device.type == "cuda" else None
