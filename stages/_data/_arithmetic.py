"""Arithmetic that the transforms leave for the device, so that uint8 crosses the bus in place of float32."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ._columns import Array


class Operation(NamedTuple):
    """One float32 operation. Each is rounded by itself, as in NumPy, so the device gets the same bits."""

    #: The name of a tensor's method.
    method: Literal["sub_", "mul_", "div_"]
    operand: Array

    @classmethod
    def of(cls, method: Literal["sub_", "mul_", "div_"], operand: ArrayLike) -> "Operation":
        return cls(method, np.array(operand, np.float32))


#: For each field that is still uint8, what to do once its values are float32.
Owed: TypeAlias = dict[str, list[Operation]]
