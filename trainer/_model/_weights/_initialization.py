"""Which initializers are still due, and applying them."""

import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn.parameter import is_lazy

from ..._checks import fitted, some
from ..._layouts._placement import Placement
from ..._team._random_state import derived_seed

Initializer = Callable[[torch.Tensor], object]

#: The parameters that have their values, by the layer that holds them. So another `Model` of the same
#: layers knows too, and a layer that replaces one starts afresh.
_SETTLED: WeakKeyDictionary[torch.nn.Module, set[str]] = WeakKeyDictionary()


class _Due(NamedTuple):
    parameter: torch.Tensor
    #: torch's count of writes to the parameter; a lazy one has its first still to come.
    writes: int | None


class Initialization:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._parts = placement.parts
        self.initializers: dict[str, Initializer] = {}
        self._due: dict[str, _Due] = {}

    def choose(self, name: str, initializer: Initializer | None) -> None:
        if initializer is None:
            self.initializers.pop(name, None)
            self._due.pop(name, None)
        elif isinstance(initializer, type) or not callable(initializer):
            raise TypeError(
                f"The initializer for {name!r} is {initializer!r}, which cannot fill a tensor. Pass one such "
                "as initializers.HeNormal() or initializers.Constant(0)."
            )
        else:
            self.initializers[name] = initializer
            self._due[name] = _as_it_is(self._parts.module.get_parameter(name))

    def settle(self, name: str) -> None:
        """No initializer may replace this weight's values any more."""
        settled, attribute = self._record(name)
        settled.add(attribute)

    @contextmanager
    def overlooking_writes(self) -> Iterator[None]:
        """For a load, which also writes the weights that it does not have back onto themselves."""
        parameters = dict(self._parts.module.named_parameters(remove_duplicate=False))
        unwritten = [x for x in self._due if x in parameters and not self._has_values(x, parameters[x])]
        yield
        self._due |= {name: _as_it_is(parameters[name]) for name in unwritten}

    def apply(self, seed: int) -> None:
        parameters = dict(self._parts.module.named_parameters(remove_duplicate=False))
        kept = []
        for name in [name for name in parameters if name in self._due]:
            if self._has_values(name, parameters[name]):
                kept.append(name)
            else:
                self._fill(name, parameters[name], seed)
            del self._due[name]
        for name in parameters:
            self.settle(name)
        if kept:
            message = "Not initialized, since they were loaded, assigned or trained: %s."
            self._placement.layout.team.log(logging.INFO, message, some(kept))

    def _has_values(self, name: str, parameter: torch.Tensor) -> bool:
        (settled, attribute), due = self._record(name), self._due[name]
        # The count shows what went past this model, such as `module.load_state_dict`.
        return attribute in settled or (
            due.parameter is parameter and due.writes not in (None, parameter._version)
        )

    def _record(self, name: str) -> tuple[set[str], str]:
        path, _, attribute = name.rpartition(".")
        return _SETTLED.setdefault(self._parts.module.get_submodule(path), set()), attribute

    def _fill(self, name: str, parameter: torch.Tensor, seed: int) -> None:
        initializer, layout = self.initializers[name], self._placement.layout
        try:
            if is_lazy(parameter):
                raise ValueError("it has no shape yet. Call the module once, on loader.peek() for example.")
            # In at least float32, so that a model in half precision gets the same values, rounded.
            drawn_as = torch.promote_types(parameter.dtype, torch.float32)
            values = torch.zeros(layout.shape(parameter), dtype=drawn_as, device="cpu")
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(derived_seed(seed, 1, zlib.crc32(name.encode())))
                returned = initializer(values)
            values = values if returned is None else fitted(returned, values.shape, drawn_as)
        except ValueError as error:
            raise ValueError(f"{label(initializer)} cannot initialize {name!r}: {error}") from error
        layout.assign(parameter, values.to(parameter.dtype))


def _as_it_is(parameter: torch.Tensor) -> _Due:
    return _Due(parameter, None if is_lazy(parameter) else parameter._version)


def label(initializer: Initializer) -> str:
    return str(getattr(initializer, "__name__", None) or repr(initializer))
