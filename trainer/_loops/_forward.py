"""Running a step function on this rank's share of a batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ...stages._internal import Delivery, map_tensors
from .._metrics._evaluation_module import LocalMeans
from .._metrics._values import Term, as_terms
from .._model._model import Model
from .._model._objective import PENALTY
from .._state._context import Context
from ._setup import Setup

Step = Callable[[Any, Any], Any]


class Share(NamedTuple):
    """What this rank gives to `step`."""

    batch: Any
    size: int
    #: Whether the samples are another rank's, and so must count for nothing.
    borrowed: bool = False
    #: The L2 penalty of the weights that the batch meets.
    penalty: torch.Tensor | None = None


def begin_batch(setup: Setup, context: Context, delivery: Delivery) -> Share:
    context.batch = delivery.batch
    setup.call("on_batch_begin", context)
    model, share = context.model, Share(context.batch, delivery.size)
    if model._layout.coupled:
        share = _with_samples(setup, share)
    return share._replace(penalty=model._objective.penalty()) if model._objective.l2 else share


def call_step(setup: Setup, model: Model, share: Share, step: Step) -> Any:
    """Call it within the layout's `run`."""
    with LocalMeans(share.size):
        return setup.precision.call(step, model._callable, share.batch)


def run_step(
    setup: Setup, context: Context, share: Share, step: Step, *, training: bool = True
) -> dict[str, Term] | None:
    """The step's values, or None if there are no samples. It does not count them. All ranks call it."""
    model = context.model
    passes = partial(_terms, setup, context, share, step)
    if model._objective.scales:
        passes = partial(_terms_and_objective, setup, context, share, step, training)
    return model._layout.run(passes, borrowed=share.borrowed) if share.size else passes()


def count(context: Context, share: Share, terms: dict[str, Term] | None) -> None:
    """Add a batch to the context's metrics."""
    if terms is None or share.borrowed:
        context._metrics.add({}, 0)
        return
    if share.penalty is not None:
        if PENALTY in terms:
            raise ValueError(f"step returned {PENALTY!r}, which would hide the value of l2. Rename it.")
        terms = {**terms, PENALTY: Term(share.penalty, share.size, share.size)}
    context._metrics.add(terms, share.size)


def _terms(setup: Setup, context: Context, share: Share, step: Step) -> dict[str, Term] | None:
    if not share.size:
        return None
    model, tallies = context.model, context._metrics.tallies
    returned = call_step(setup, model, share, step)
    if tallies is not None and isinstance(returned, Mapping):
        if not share.borrowed:
            tallies.stage({name: x for name, x in returned.items() if name in model._metrics}, share.size)
        returned = {name: x for name, x in returned.items() if name not in model._metrics}
    terms = as_terms(returned, share.size)
    return {name: term._replace(weight=0) for name, term in terms.items()} if share.borrowed else terms


def _terms_and_objective(
    setup: Setup, context: Context, share: Share, step: Step, training: bool
) -> dict[str, Term] | None:
    terms, objective = _terms(setup, context, share, step), context.model._objective
    # An algorithm's other steps may have a loss of their own.
    is_own_step = training and step is context.model.step
    if terms is not None and is_own_step and objective.scales.keys().isdisjoint(terms):
        raise objective.lacking(list(objective.scales), terms)
    size, team = 0 if share.borrowed else share.size, setup.team if training else None
    return objective.with_loss(terms, size, team, accumulating=training and setup.accumulate > 1)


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
