"""Keying the random generators that the user's code draws from: the global ones, and its own."""

import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from .._data._random import Words, random_words

T = TypeVar("T")

#: So many calls are watched one by one, to learn which generators they draw from.
_WATCHED_CALLS = 32


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    save: Callable[[], Any]
    restore: Callable[[Any], object]


class Generators:
    """Seeding them all takes longer than many a sample, so only those that are drawn from are seeded.

    A generator's seed depends only on the key and on the path to it, so that changes no draw.
    """

    def __init__(self, own: Mapping[str, Any]) -> None:
        self._all, self._names = list(_GLOBAL), [1, 2, 3]
        #: Each generator's place by its `id`, and its `id` by its path.
        self._places: dict[int, int] = {}
        self._paths: dict[str, int] = {}
        self._used: set[int] = set()
        self._watched = 0
        self.add(own)

    def add(self, own: Mapping[str, Any]) -> bool:
        """Whether any is at a new path. One at a known path takes the place of the one before."""
        known = len(self._all)
        for path, generator in own.items():
            if id(generator) in self._places:
                continue
            if path in self._paths:
                place = self._places.pop(self._paths[path])
                self._all[place] = _adapt(generator)
            else:
                place = len(self._all)
                self._names.append(4 + zlib.crc32(path.encode(errors="replace")))
                self._all.append(_adapt(generator))
            self._places[id(generator)], self._paths[path] = place, id(generator)
        return len(self._all) > known

    def places_of(self, own: Iterable[Any]) -> list[int]:
        """Those of the global ones, and of `own`."""
        return [0, 1, 2, *(self._places[id(each)] for each in own if id(each) in self._places)]

    def seed(self, key: Words, places: Sequence[int] | None = None) -> None:
        """Seed them all from one key, or those at `places`."""
        places = range(len(self._all)) if places is None else places
        for place, seed in zip(places, self._seeds(key[:1], places)[0], strict=True):
            self._all[place].seed(seed)

    def each(self, keys: Words, call: Callable[[int], T]) -> list[T]:
        """`call(row)` for each key, with draws that depend on that key alone."""
        watched = min(len(keys), _WATCHED_CALLS - self._watched)
        results = [self._watch(keys[row : row + 1], call, row) for row in range(watched)]
        while watched < len(keys):
            used = sorted(self._used)
            before = self._states_of_unused()
            seeders, rest = [self._all[place].seed for place in used], []
            for row, seeds in enumerate(self._seeds(keys[watched:], used), watched):
                for seed, value in zip(seeders, seeds, strict=True):
                    seed(value)
                rest.append(call(row))
            # Otherwise a rare draw came from a generator that was not seeded, and all is done again.
            if not self._note_draws(before):
                return results + rest
        return results

    def _watch(self, key: Words, call: Callable[[int], T], row: int) -> T:
        self.seed(key)
        before, result = self._states_of_unused(), call(row)
        self._note_draws(before)
        self._watched += 1
        return result

    def _states_of_unused(self) -> dict[int, Any]:
        return {place: _comparable(x.save()) for place, x in enumerate(self._all) if place not in self._used}

    def _note_draws(self, before: dict[int, Any]) -> bool:
        drawn = {place for place, state in before.items() if _comparable(self._all[place].save()) != state}
        self._used |= drawn
        return bool(drawn)

    def _seeds(self, keys: Words, places: Sequence[int]) -> list[list[int]]:
        """One for each generator: most are Mersenne Twisters, which one seed would tie together."""
        words = random_words(keys[:, None], np.array([self._names[place] for place in places], np.int64))
        seeds: list[list[int]] = (words >> np.uint64(32)).tolist()
        return seeds

    def states(self) -> list[Any]:
        return [generator.save() for generator in self._all]

    def restore(self, states: list[Any]) -> None:
        for generator, state in zip(self._all, states, strict=True):
            generator.restore(state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For the training thread, which gets its generators back as they were."""
        saved = [(generator, generator.save()) for generator in self._all]
        try:
            yield
        finally:
            for generator, state in saved:
                generator.restore(state)


def _adapt(generator: Any) -> _Generator:
    if isinstance(generator, torch.Generator):
        return _Generator(generator.manual_seed, generator.get_state, generator.set_state)
    if hasattr(generator, "getstate"):
        return _Generator(generator.seed, generator.getstate, generator.setstate)
    if hasattr(generator, "get_state"):
        return _Generator(generator.seed, partial(generator.get_state, legacy=False), generator.set_state)
    return _Generator(
        lambda seed: setattr(generator, "state", type(generator)(seed).state),
        lambda: generator.state,
        partial(setattr, generator, "state"),
    )


def _comparable(state: Any) -> Any:
    """NumPy's states are dicts that hold arrays, and torch's are tensors."""
    if isinstance(state, dict):
        return {name: _comparable(value) for name, value in state.items()}
    array = state.numpy() if isinstance(state, torch.Tensor) else state
    return array.tobytes() if isinstance(array, np.ndarray) else state


# `torch.manual_seed` also visits every kind of accelerator, which takes far longer than many a sample.
_GLOBAL = [_adapt(random), _adapt(np.random), _adapt(torch.default_generator)]
