"""Running a step function on this rank's share of a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..stages._batch import Delivery
from ..stages._tensors import map_tensors
from ._context import Context
from ._evaluation_module import LocalMeans
from ._setup import Setup
from ._values import Term

Step = Callable[[Any, Any], Any]


class Share(NamedTuple):
    """What this rank gives to `step`."""

    batch: Any
    size: int
    #: Whether the samples are another rank's, and so must count for nothing.
    borrowed: bool = False


def begin_batch(setup: Setup, context: Context, delivery: Delivery) -> Share:
    context.batch = delivery.batch
    setup.call("on_batch_begin", context)
    share = Share(context.batch, delivery.size)
    return _with_samples(setup, share) if context.model._layout.coupled else share


def run_step(setup: Setup, context: Context, share: Share, step: Step) -> dict[str, Term] | None:
    """The step's values, or None if there are no samples. It does not count them."""
    if share.size == 0:
        return None
    model = context.model
    with setup.precision.autocast(), LocalMeans(share.size):
        terms = model._objective.terms(step(model._callable, share.batch), share.size)
    return {name: term._replace(weight=0) for name, term in terms.items()} if share.borrowed else terms


def count(context: Context, share: Share, terms: dict[str, Term] | None) -> None:
    """Add a batch to the context's metrics."""
    if terms is None or share.borrowed:
        context._metrics.add({}, 0)
    else:
        context._metrics.add(terms, share.size)


def _with_samples(setup: Setup, share: Share) -> Share:
    """A rank with no samples borrows those of the first that has some, to take part in the model's passes."""
    team, doing = setup.team, "finding ranks without samples"
    filled = team.vote([rank == team.ranks.rank and share.size > 0 for rank in range(team.ranks.size)], doing)
    if all(filled) or not any(filled):
        return share
    lender = list(filled).index(True)
    own = share._replace(batch=_moved(share.batch, "cpu")) if team.ranks.rank == lender else None
    lent = team.meet(doing, own)[lender]
    assert lent is not None
    return share if share.size else Share(_moved(lent.batch, setup.device), lent.size, borrowed=True)


def _moved(batch: Any, device: Any) -> Any:
    moved = map_tensors(lambda tensor: tensor.to(device), batch)
    if isinstance(batch, tuple | list) and hasattr(batch, "__dict__"):
        vars(moved).update(vars(batch))
    return moved
