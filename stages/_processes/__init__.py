"""Worker processes for the user's reader, the transforms and `collate_fn`.

_pool      what they do for a loader, and keeping them while anyone needs them
_crew      one set of them: their start, the calls to them, and their end; _worker is one, seen from outside
_boot      the script that each begins with
_serve     a worker's loop, around its _job; _attempts gives that the reader's time-out and retries
_shelf     the shared memory that a message lies in; _pickling makes the message
_arrays    how tensors, views and mapped arrays are pickled
"""

from ._job import Recipe
from ._pool import Pool, leaves_for_workers

__all__ = ["Pool", "Recipe", "leaves_for_workers"]
