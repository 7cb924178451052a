"""The schedulers of a model's optimizers, as one."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from ._optimizers import members

GivenSchedulers = LRScheduler | Mapping[str, LRScheduler] | Sequence[LRScheduler] | None


class Schedulers(LRScheduler):
    def __init__(self, named: dict[str, LRScheduler]) -> None:
        self._named = named

    def step(self, loss: Any = None) -> None:
        advance(self, counting=True, loss=loss)

    def get_last_lr(self) -> list[Any]:
        return [rate for member in self._named.values() for rate in member.get_last_lr()]

    def state_dict(self) -> dict[str, Any]:
        return {name: member.state_dict() for name, member in self._named.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, member in self._named.items():
            member.load_state_dict(state_dict[name])


def join_schedulers(given: GivenSchedulers, optimizer: Optimizer | None) -> LRScheduler | None:
    """What `Model` was given, as one scheduler."""
    if not isinstance(given, Mapping | list | tuple):
        if given is not None:
            _check_scheduler(given, optimizer)
        return given  # type: ignore[return-value]
    named = dict(given) if isinstance(given, Mapping) else {str(n): each for n, each in enumerate(given)}
    for name, member in named.items():
        _check_scheduler(member, optimizer)
        namesake = members(optimizer).get(name) if isinstance(given, Mapping) else None
        if namesake is not None and getattr(member, "optimizer", namesake) is not namesake:
            raise ValueError(
                f"The scheduler {name!r} belongs to another optimizer than {name!r}, so it would change the "
                "wrong rate. Make it from that optimizer."
            )
    if len(set(map(id, named.values()))) < len(named):
        raise ValueError("A scheduler is given twice, so it would advance twice as fast. Give it once.")
    return Schedulers(named) if named else None


def advance(scheduler: LRScheduler | None, *, counting: bool, loss: float | None = None) -> None:
    """Step those that count steps or epochs, and those that follow a validation's loss if there is one."""
    for member in each_scheduler(scheduler):
        if not isinstance(member, ReduceLROnPlateau):
            if counting:
                member.step()
        elif loss is not None:
            member.step(loss)


def follows_loss(scheduler: LRScheduler | None) -> bool:
    return any(isinstance(member, ReduceLROnPlateau) for member in each_scheduler(scheduler))


def settled_unit(scheduler: LRScheduler | None) -> str | None:
    """What it counts, where its kind leaves no doubt."""
    counting = [each for each in each_scheduler(scheduler) if not isinstance(each, ReduceLROnPlateau)]
    if not counting:
        return None if scheduler is None else "epoch"
    return "step" if all(isinstance(each, OneCycleLR | CyclicLR) for each in counting) else None


def check_schedule(scheduler: LRScheduler | None, by: str | None) -> None:
    if by not in ("step", "epoch", None):
        raise ValueError(f"schedule_by={by!r} is unknown. Pass 'step' or 'epoch'.")
    if scheduler is not None and by is None:
        raise ValueError(
            f"The scheduler ({scheduler_kind(scheduler)}) may count optimizer steps or epochs, and the wrong "
            "choice would ruin the learning rate. Pass schedule_by='step' or schedule_by='epoch'."
        )
    if any(isinstance(x, ReduceLROnPlateau) and x.mode == "max" for x in each_scheduler(scheduler)):
        raise ValueError(
            "ReduceLROnPlateau is given the validation loss, so with mode='max' it would lower the rate "
            "while training improves. Pass mode='min'."
        )


def each_scheduler(scheduler: LRScheduler | None) -> list[LRScheduler]:
    if isinstance(scheduler, Schedulers):
        return list(scheduler._named.values())
    return [] if scheduler is None else [scheduler]


def scheduler_kind(scheduler: LRScheduler) -> str:
    if isinstance(scheduler, Schedulers):
        return ", ".join(f"{name}: {type(member).__name__}" for name, member in scheduler._named.items())
    return type(scheduler).__name__


def _check_scheduler(scheduler: object, optimizer: Optimizer | None) -> None:
    if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *members(optimizer).values()):
        raise ValueError(
            "The scheduler belongs to an optimizer that is not the model's, so it would have no effect. "
            "Pass optimizer=scheduler.optimizer."
        )
