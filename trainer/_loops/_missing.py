"""Traces a loss of NaN to a missing value in a table."""

import math

from ...stages import Loader
from ...stages._internal import core_of, first_missing
from .._state._context import Context


def refuse_missing_values(loader: Loader, context: Context) -> None:
    """Call with complete metrics. Whoever fills in or masks missing values has a real loss, and passes."""
    # The total, since the mean is also NaN when everything was masked.
    if math.isnan(context._metrics.total("loss")) and (place := first_missing(core_of(loader).reader)):
        raise ValueError(
            f"the {context.mode} loss is NaN, and the data has missing values, which are read as NaN; "
            f"the first is in {place}. Fill them in (in the file, or with np.nan_to_num in a transform), "
            "leave their rows out with subset, or leave the column out of fields. If they are handled "
            "already, the loss has diverged: lower the learning rate."
        )
