"""Faults of the machine that a test can cause."""

import resource
from contextlib import contextmanager


@contextmanager
def files_limited(size):
    """As on a full disk, a write takes what fits and the next one fails. This needs no privilege."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
