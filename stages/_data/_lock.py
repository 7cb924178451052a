"""A lock for what readers share between threads."""

import os
import threading
from contextlib import AbstractContextManager
from typing import Any


class ProcessLock:
    """Use it as `with lock():`. A forked child or a copy has its own, which no thread holds."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()

    def __call__(self) -> AbstractContextManager[object]:
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.Lock())
