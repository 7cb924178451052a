"""Traces a loss of NaN to a missing value in a table."""

import math
from typing import Any

from ...stages import Loader
from ...stages._readers._many import _Files, _Renumbered
from ...stages._views._view import leaves
from .._context import Context


def refuse_missing_values(loader: Loader, context: Context) -> None:
    """Call with complete metrics. Whoever fills in or masks missing values has a real loss, and passes."""
    # The total, since the mean is also NaN when everything was masked.
    if math.isnan(context._metrics.total("loss")) and (place := _first_missing(loader._reader)):
        raise ValueError(
            f"the {context.mode} loss is NaN, and the data has missing values, which are read as NaN; "
            f"the first is in {place}. Fill them in (in the file, or with np.nan_to_num in a transform), "
            "leave their rows out with subset, or leave the column out of fields. If they are handled "
            "already, the loss has diverged: lower the learning rate."
        )


def _first_missing(reader: Any) -> str | None:
    for leaf in leaves(reader):
        if isinstance(leaf, _Files | _Renumbered):
            place = _first_missing(leaf._joined if isinstance(leaf, _Files) else leaf._reader)
        else:
            place = leaf._first_missing() if hasattr(leaf, "_first_missing") else None
        if place:
            return place
    return None
