"""What is minimised: the sum of scaled terms, plus L2."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from .._checks import checked_scale
from .._layouts._layout import Layout
from .._layouts._optimizers import parameters_of
from .._metrics._values import Number, Term, checked_name, unless_zero, widened
from .._team._team import Team

#: The name that λ/2 · Σw² is reported under.
PENALTY = "l2_penalty"


class Objective:
    """The penalty enters no backward pass. Its gradient is added to the summed one, so it counts once."""

    def __init__(self, scales: Mapping[str, float] | None, l2: float) -> None:
        self.scales = {} if scales is None else _checked_scales(scales)
        self.l2 = checked_scale("l2", l2)
        if self.l2 < 0:
            raise ValueError(f"l2={l2} would reward large weights without limit. Pass 0 or more.")

    def with_loss(
        self, terms: dict[str, Term] | None, size: int, team: Team | None, *, accumulating: bool
    ) -> dict[str, Term] | None:
        """Add `loss` to the terms of `size` samples. In training, all ranks of `team` call this together."""
        own = self._select(terms) if terms is not None else None
        weights: Sequence[Number] = [size, *(term.weight for term in own)] if own else []
        if len(self.scales) > 1 and not accumulating and team is not None and team.several:
            summed = np.array([float(each) for each in weights] or [0.0] * (len(self.scales) + 1))
            team.start_sum(summed, "summing the weights of the objective's terms").wait()
            weights = summed.tolist()
        if terms is None or not own:
            return terms
        alike = len(own) == 1 or accumulating
        return {"loss": self._sum_of_alike(own) if alike else self._sum_of_any(own, size, weights), **terms}

    def reported(self, means: dict[str, float], weights: Mapping[str, float]) -> dict[str, float]:
        """The means of a pass, with `loss` as the objective of those means, which no batch size affects."""
        if "loss" not in means:
            return means
        loss = means["loss"]
        if self.scales and self.scales.keys() <= means.keys():
            parts = [scale * means[name] for name, scale in self.scales.items() if scale and weights[name]]
            loss = sum(parts) if any(weights[name] for name in self.scales) else math.nan
        return {**means, "loss": loss + means.get(PENALTY, 0.0) if self.l2 else loss}

    def penalty(self, layout: Layout) -> torch.Tensor:
        """λ/2 · Σw² of the trainable weights as they are now. All ranks call this together."""
        return layout.squared_norm(_penalised(layout.parts.module)) * (self.l2 / 2)

    def add_penalty_gradient(self, layout: Layout, optimizer: torch.optim.Optimizer) -> None:
        """Called once per optimizer step, when the gradients are complete."""
        if not self.l2:
            return
        stepping = set(map(id, parameters_of(optimizer)))
        with torch.no_grad():
            for weight in (each for each in _penalised(layout.parts.module) if id(each) in stepping):
                if weight.grad is None:
                    if layout.replicas(weight) is not None:
                        weight.grad = weight * self.l2
                elif weight.grad.is_sparse:
                    weight.grad = weight * self.l2 + weight.grad
                else:
                    weight.grad.add_(weight, alpha=self.l2)

    def _select(self, terms: dict[str, Term]) -> list[Term]:
        """The objective's terms; none for an algorithm's other steps, which have a loss of their own."""
        missing = [name for name in self.scales if name not in terms]
        if missing and len(missing) < len(self.scales):
            raise self.lacking(missing, terms)
        if not missing and "loss" in terms:
            raise ValueError(
                f"step returned a 'loss', but the loss is the objective of {list(self.scales)}, so it would "
                "go unused. Return it under another name, and give that a scale in objective."
            )
        return [] if missing else [terms[name] for name in self.scales]

    def lacking(self, missing: Sequence[str], terms: Mapping[str, Term]) -> ValueError:
        return ValueError(
            f"step returned {list(terms)} but not {list(missing)}, so the objective is incomplete. Return "
            "every term for every batch, and Mean(0, 0) for one that does not apply."
        )

    def _sum_of_alike(self, terms: list[Term]) -> Term:
        first = terms[0]
        for name, term in zip(list(self.scales)[1:], terms[1:], strict=True):
            if term.weight != first.weight:
                raise ValueError(
                    f"The objective's terms {next(iter(self.scales))!r} and {name!r} have the weights "
                    f"{float(first.weight):g} and {float(term.weight):g} in one batch, so one accumulated "
                    "gradient cannot be exact for both. Pass accumulate=1, or give the terms equal weights."
                )
        total = self._scaled_sum([widened(term.values).sum() * term.repeats for term in terms])
        return Term(total, 1, first.weight)

    def _sum_of_any(self, terms: list[Term], size: int, weights: Sequence[Number]) -> Term:
        """A mean over the local samples. Weighed by samples over the ranks, it is the global objective."""
        samples, *global_weights = weights
        parts = []
        for term, weight in zip(terms, global_weights, strict=True):
            factor = unless_zero(term.weight, samples / unless_zero(weight, weight, otherwise=1), otherwise=0)
            part = widened(term.values).sum() / (max(size, 1) / term.repeats) * factor
            # A total of zero weight may be anything, NaN included.
            parts.append(torch.where(factor != 0, part, 0) if isinstance(factor, torch.Tensor) else part)
        return Term(self._scaled_sum(parts), max(size, 1), size)

    def _scaled_sum(self, parts: list[torch.Tensor]) -> torch.Tensor:
        # A term that is switched off may be infinite, and zero times that is NaN.
        first, *rest = (
            part * scale for part, scale in zip(parts, self.scales.values(), strict=True) if scale
        )
        return sum(rest, first)


def _penalised(module: torch.nn.Module) -> list[torch.Tensor]:
    return [each for each in module.parameters() if each.requires_grad and not is_lazy(each)]


def _checked_scales(scales: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(scales, Mapping):
        raise TypeError(f"objective is {scales!r}. Pass a dict of scales, such as {{'mse': 1.0, 'kl': 0.1}}.")
    checked = {
        checked_name(name, "objective has a term"): checked_scale(f"objective[{name!r}]", scale)
        for name, scale in scales.items()
    }
    if taken := checked.keys() & {"loss", PENALTY}:
        raise ValueError(f"objective has a term {min(taken)!r}, which the trainer reports itself. Rename it.")
    if not any(checked.values()):
        raise ValueError(f"objective={scales!r} leaves nothing to minimise. Give some term a scale.")
    return checked
