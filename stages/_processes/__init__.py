"""Worker processes for the user's dataset, the transforms and `collate_fn`.

_pool        where each call goes: to a worker, or to the loop's own thread; _headcount counts the workers
_crew        one run's workers: their start, the calls to them, and their end; _worker is one, from outside
_fork        how each begins
_serve       a worker's loop, around its _job; _attempts gives that the reader's time-out and retries
_generators  keying the user's random draws
_reach       finding what the user's code refers to; _hazards says what of that a fork would get wrong
_shelf       the shared memory that a message lies in; _pickling makes the message
"""

from ._generators import Generators
from ._headcount import Headcount
from ._job import Recipe
from ._pool import Pool, Shift
from ._reach import reach_of

__all__ = ["Generators", "Headcount", "Pool", "Recipe", "Shift", "reach_of"]
