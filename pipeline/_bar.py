"""A progress bar that leaves `multiprocessing` alone.

tqdm's own lock comes from there, also for a hidden bar. That fixes the start method, and from Python 3.14 it
starts a helper process, which warns of a leaked semaphore when a job is killed.
"""

from tqdm import std, tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    pass


# The part of that lock which is for threads, so that these bars still take turns with the script's.
Bar.set_lock(std.TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]
