"""For the tests that need a real GPU."""

import warnings
from contextlib import contextmanager

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def keep_busy():
    """Queue some milliseconds of work on the current stream."""
    torch.cuda._sleep(20_000_000)


def refuse_host_sync(refuse):
    """While it is on, an operation that makes any thread wait for a stream raises."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error" if refuse else "default")


@contextmanager
def no_host_sync():
    refuse_host_sync(True)
    try:
        yield
    finally:
        refuse_host_sync(False)
