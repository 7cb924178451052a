"""What a stream does by itself, as the names in its code show. None of that code runs.

They choose seeds and threads. Whether a dataset is divided among the ranks is for its samples to show.
"""

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from torch.utils.data import IterableDataset

from ..._processes import reach_of
from ._hugging_face import MODULE, is_hugging_faces

_OF_RANKS = re.compile(r"(^|_)(rank|procid|process_index)($|_)", re.IGNORECASE)
_SEEDING = {"seed", "manual_seed", "setstate", "set_state", "set_rng_state", "bit_generator"}
_SHUFFLING = {"shuffle", "permutation", "randperm"}
#: These divide a dataset only as its values say.
_KNOWN = ("torch.utils.data.dataset", MODULE, "datasets.arrow_dataset")


class Habits:
    def __init__(self, source: object) -> None:
        reach = reach_of({"": source})
        functions = [x for x in _with_methods(reach.objects) if type(x) is FunctionType]
        codes = [x.__code__ for x in functions if x.__module__ not in _KNOWN]
        names = {name for code in codes for _, name in _names(code)}
        # `self.seed` is a number, and what `__init__` seeds only tells where a generator begins.
        reading = (pair for code in codes if code.co_name != "__init__" for pair in _names(code))
        seeded = {owner for owner, name in reading if name in _SEEDING and owner != "self"}
        wraps_hugging_face = any(map(is_hugging_faces, reach.objects))

        self.asks_worker = wraps_hugging_face or "get_worker_info" in names
        self.names_rank = any(map(_OF_RANKS.search, names))
        self.shuffles = bool(names & _SHUFFLING)
        #: Whether ranks may each take a part of one random order, which they must then draw alike.
        self.divides_a_shuffle = self.shuffles and (self.asks_worker or self.names_rank)
        #: Whether it seeds or restores the global generators, and so counts on how they go on.
        self.seeds_globals = bool(seeded & {"random", "torch"})
        #: Its own generators, unless it looks after them. Hugging Face's stand for the user's `seed=`.
        self.generators = {} if wraps_hugging_face or seeded - {"random", "torch"} else reach.generators


def _with_methods(objects: list[Any]) -> Iterator[Any]:
    """The walk leaves out the methods of libraries' classes, and a library's dataset may ask for its rank."""
    yield from objects
    for kind in {type(x) for x in objects if issubclass(type(x), IterableDataset)}:
        yield from (method for base in kind.__mro__ for method in vars(base).values())


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> set[tuple[str, str]]:
    """The names that it uses, also of environment variables, each after that which it is an attribute of."""
    found = {("self", name) for name in code.co_freevars + code.co_cellvars}
    for before, step in pairwise(dis.get_instructions(code)):
        value, owner = step.argval, before.argval
        if isinstance(value, CodeType):
            found |= _names(value)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            # Python 3.13 loads two variables in one step.
            found.add((str(owner[-1] if isinstance(owner, tuple) and owner else owner), value))
        elif isinstance(value, str) and (step.opcode in dis.hasname or value.isupper()):
            found.add(("self", value))
    return found
