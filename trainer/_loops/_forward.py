"""Running a step function on this rank's share of a batch."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ...stages._internal import map_tensors, widest_float
from .._metrics._evaluation_module import LocalMeans
from .._metrics._values import Term, as_terms
from .._model._model import Step, model_core
from .._model._objective import PENALTY
from .._state._context import Context, record_of
from .._state._settings import Settings

Terms = dict[str, Term]


class Share(NamedTuple):
    """What this rank gives to `step`."""

    batch: Any
    size: int
    #: Whether the samples are another rank's, and so must count for nothing.
    borrowed: bool = False
    #: The L2 penalty of the weights that the batch meets.
    penalty: torch.Tensor | None = None


class Forward:
    """The forward passes of one context, in training and evaluation alike. All ranks call each method."""

    def __init__(self, context: Context, settings: Settings, *, training: bool) -> None:
        self._context = context
        self._record = record_of(context)
        self._core = core = model_core(context.model)
        self._layout, self._objective = core.layout, core.objective
        self._team, self._device, self._precision = settings.team, settings.device, settings.precision
        self._widest = widest_float(settings.device)
        self._training = training
        self._accumulating = training and settings.accumulate > 1

    def share(self, size: int) -> Share:
        """Of the context's batch, which has `size` samples on this rank."""
        share = Share(self._context.batch, size)
        if self._layout.coupled:
            share = self._with_samples(share)
        return share._replace(penalty=self._objective.penalty(self._layout)) if self._objective.l2 else share

    def outputs(self, share: Share, step: Step) -> Any:
        """Whatever the step returns, or None if there are no samples."""
        passes = partial(self._call, share, step)
        return self._layout.run(passes, borrowed=share.borrowed) if share.size else None

    def terms(self, share: Share, step: Step) -> Terms | None:
        """The step's values, or None if there are no samples. They are not counted yet."""
        passes = partial(self._terms_and_objective if self._objective.scales else self._terms, share, step)
        return self._layout.run(passes, borrowed=share.borrowed) if share.size else passes()

    def count(self, share: Share, terms: Terms | None) -> None:
        """Add a batch to the context's metrics."""
        if terms is None or share.borrowed:
            self._record.metrics.add({}, 0)
            return
        if share.penalty is not None:
            if PENALTY in terms:
                raise ValueError(f"step returned {PENALTY!r}, which would hide the value of l2. Rename it.")
            terms = {**terms, PENALTY: Term(share.penalty, share.size, share.size)}
        self._record.metrics.add(terms, share.size)

    def _call(self, share: Share, step: Step) -> Any:
        with LocalMeans(share.size):
            return self._precision.call(step, self._core.parts.given_module, share.batch)

    def _terms(self, share: Share, step: Step) -> Terms | None:
        if not share.size:
            return None
        returned, tallies = self._call(share, step), self._record.metrics.tallies
        if tallies is not None and isinstance(returned, Mapping):
            objects = self._core.metric_objects
            if not share.borrowed:
                tallies.stage({name: x for name, x in returned.items() if name in objects}, share.size)
            returned = {name: x for name, x in returned.items() if name not in objects}
        terms = as_terms(returned, share.size, self._widest)
        return {name: term._replace(weight=0) for name, term in terms.items()} if share.borrowed else terms

    def _terms_and_objective(self, share: Share, step: Step) -> Terms | None:
        terms, objective = self._terms(share, step), self._objective
        # An algorithm's other steps may have a loss of their own.
        is_own_step = self._training and step is self._context.model.step
        if terms is not None and is_own_step and objective.scales.keys().isdisjoint(terms):
            raise objective.lacking(list(objective.scales), terms)
        size, team = 0 if share.borrowed else share.size, self._team if self._training else None
        return objective.with_loss(terms, size, team, accumulating=self._accumulating)

    def _with_samples(self, share: Share) -> Share:
        """A rank with no samples borrows the first rank's that has some, to take part in the passes."""
        team, rank, doing = self._team, self._team.ranks.rank, "finding ranks without samples"
        filled = team.vote([each == rank and share.size > 0 for each in range(team.ranks.size)], doing)
        if all(filled) or not any(filled):
            return share
        lender = list(filled).index(True)
        own = share._replace(batch=_moved(share.batch, "cpu")) if rank == lender else None
        lent = team.meet(doing, own)[lender]
        assert lent is not None
        return share if share.size else Share(_moved(lent.batch, self._device), lent.size, borrowed=True)


def _moved(batch: Any, device: Any) -> Any:
    moved = map_tensors(lambda tensor: tensor.to(device), batch)
    if isinstance(batch, tuple | list) and hasattr(batch, "__dict__"):
        vars(moved).update(vars(batch))
    return moved
