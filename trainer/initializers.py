"""First values for weights.

An initializer is any function that fills a tensor, as those of `torch.nn.init` do. It runs on the CPU, with
torch's generator seeded for that one weight and put back afterwards.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ._checks import fitted

__all__ = [
    "Constant",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "LeCunNormal",
    "LeCunUniform",
    "Normal",
    "NumpyFile",
    "Uniform",
    "Values",
]


@dataclass(frozen=True)
class Constant:
    """The same value everywhere."""

    value: float = 0.0

    def __call__(self, values: torch.Tensor) -> None:
        values.fill_(self.value)


class Values:
    """The given tensor, array or nested list, which has the weight's shape."""

    def __init__(self, values: Any) -> None:
        self._values = values.detach().clone() if isinstance(values, torch.Tensor) else np.array(values)

    def __call__(self, values: torch.Tensor) -> None:
        values.copy_(fitted(self._values, values.shape, values.dtype))

    def __repr__(self) -> str:
        return f"Values(shape={tuple(self._values.shape)})"


class NumpyFile:
    """The array in a `.npy` file, which has the weight's shape."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()

    def __call__(self, values: torch.Tensor) -> None:
        with self._path.open("rb") as file:
            try:
                array = np.lib.format.read_array(file, allow_pickle=False)
            except ValueError as error:
                raise ValueError(
                    f"the file is not an array of numbers ({error}). Write it with numpy.save."
                ) from None
        values.copy_(fitted(array, values.shape, values.dtype))

    def __repr__(self) -> str:
        return f"NumpyFile({str(self._path)!r})"


@dataclass(frozen=True)
class Uniform:
    """Uniform from `low` to `high`."""

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf:
            raise ValueError(f"{self} has no range to draw from. Pass finite bounds with low <= high.")

    def __call__(self, values: torch.Tensor) -> None:
        values.uniform_(self.low, self.high)


@dataclass(frozen=True)
class Normal:
    """Normal, with the standard deviation `std`."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.mean) and 0 <= self.std < math.inf):
            raise ValueError(f"{self} is no distribution. Pass a finite mean and a finite std of 0 or more.")

    def __call__(self, values: torch.Tensor) -> None:
        values.normal_(self.mean, self.std)


@dataclass(frozen=True)
class _ByFans:
    """Mean 0, and a variance that follows the numbers of inputs and outputs.

    As in torch, a weight's dimensions are outputs, inputs and then a kernel's, whose size multiplies both.
    """

    _gain: ClassVar[int]
    _counts_outputs: ClassVar[bool] = False
    _uniform: ClassVar[bool] = False

    def __call__(self, values: torch.Tensor) -> None:
        if values.ndim < 2:
            raise ValueError(
                f"its shape {tuple(values.shape)} has no inputs and outputs to scale by. Give biases and "
                "norms' weights another initializer, such as Constant, or a narrower pattern."
            )
        if values.numel():
            outputs, inputs, *kernel = values.shape
            fans = (inputs + outputs if self._counts_outputs else inputs) * math.prod(kernel)
            variance = self._gain / fans
            if self._uniform:
                values.uniform_(-math.sqrt(3 * variance), math.sqrt(3 * variance))
            else:
                values.normal_(0, math.sqrt(variance))


class GlorotNormal(_ByFans):
    """Normal, with the variance 2 / (inputs + outputs)."""

    _gain = 2
    _counts_outputs = True


class GlorotUniform(_ByFans):
    """Uniform, with the variance 2 / (inputs + outputs)."""

    _gain = 2
    _counts_outputs = True
    _uniform = True


class HeNormal(_ByFans):
    """Normal, with the variance 2 / inputs."""

    _gain = 2


class HeUniform(_ByFans):
    """Uniform, with the variance 2 / inputs."""

    _gain = 2
    _uniform = True


class LeCunNormal(_ByFans):
    """Normal, with the variance 1 / inputs."""

    _gain = 1


class LeCunUniform(_ByFans):
    """Uniform, with the variance 1 / inputs."""

    _gain = 1
    _uniform = True
