"""A user's plain function of one batch."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._data._columns import stack
from .._data._parcel import Parcel
from ._planes import pictures_to_arrays


def name_of(function: object) -> str:
    """The name of a function, or of an object's class."""
    return str(getattr(function, "__name__", type(function).__name__))


def refuse_coroutine(function: object, where: str) -> None:
    """Raise if calling `function` would only make a coroutine."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        raise TypeError(
            f"{where} is async, but transforms run on threads and nothing would await it. "
            "Use a plain def, or pass it to the loader in stages=[Stage(...)]."
        )


def returned_fields(result: object, unit: str) -> Mapping[str, Any]:
    """`result`, if it is a mapping as the function of a batch or of a sample must return."""
    if not isinstance(result, Mapping):
        what = "None" if result is None else f"a value of type {type(result).__name__}"
        raise TypeError(
            f"the function returned {what}, so the {unit} is lost. Return the {unit}: a dict of its fields."
        )
    return result


def run_function(function: Callable[[dict[str, Any]], Any], batch: Parcel) -> None:
    """Replace the columns of a one-batch parcel with what `function` makes of them."""
    given = {name: pictures_to_arrays(column) for name, column in batch.columns.items()}
    try:
        returned = function(dict(given))
    except (TypeError, AttributeError) as error:
        if "'dict'" in str(error):
            error.add_note(f"The function is given one batch, as a dict with the fields {list(given)}.")
        raise
    result = returned_fields(returned, "batch")
    batch.columns = {name: adopt(value, given.get(name)) for name, value in result.items()}


def adopt(value: Any, given: Any) -> Any:
    """`value` as a column of the parcel's own. What is not rows, such as a lone number, stays as it is."""
    if value is given and isinstance(value, np.ndarray):
        return value
    return stack(value) if isinstance(value, list) else snapshot(value)


def snapshot(value: Any) -> Any:
    """A copy of an array or tensor, which may view another field, or a buffer that will be filled again."""
    if isinstance(value, torch.Tensor):
        try:
            value = value.detach().numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, or on a device
            return value.detach().clone()
    if isinstance(value, np.ndarray):
        return np.array(value, value.dtype.newbyteorder("="), order="C")
    return value
