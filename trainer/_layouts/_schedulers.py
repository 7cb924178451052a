"""The schedulers of a model's optimizers, as one."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ._optimizers import members

GivenSchedulers = LRScheduler | Mapping[str, LRScheduler] | Sequence[LRScheduler] | None


class Schedulers(LRScheduler):
    def __init__(self, named: dict[str, LRScheduler]) -> None:
        self._named = named

    def step(self, loss: Any = None) -> None:
        for member in self._named.values():
            if isinstance(member, ReduceLROnPlateau):
                member.step(loss)
            else:
                member.step()

    def get_last_lr(self) -> list[Any]:
        return [rate for member in self._named.values() for rate in member.get_last_lr()]

    def state_dict(self) -> dict[str, Any]:
        return {name: member.state_dict() for name, member in self._named.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, member in self._named.items():
            member.load_state_dict(state_dict[name])


class _FollowingTheLoss(Schedulers, ReduceLROnPlateau):  # type: ignore[misc]
    """A member needs the validation loss, which the trainer hands to schedulers of this type."""


def join_schedulers(given: GivenSchedulers, optimizer: Optimizer | None, by: str) -> LRScheduler | None:
    """What `Model` was given, as one scheduler."""
    if by not in ("step", "epoch"):
        raise ValueError(f"schedule_by={by!r} is unknown. Pass 'step' or 'epoch'.")
    if not isinstance(given, Mapping | list | tuple):
        if given is not None:
            _check_scheduler(given, optimizer, by)
        return given  # type: ignore[return-value]
    named = dict(given) if isinstance(given, Mapping) else {str(n): each for n, each in enumerate(given)}
    for name, member in named.items():
        _check_scheduler(member, optimizer, by)
        namesake = members(optimizer).get(name) if isinstance(given, Mapping) else None
        if namesake is not None and getattr(member, "optimizer", namesake) is not namesake:
            raise ValueError(
                f"The scheduler {name!r} belongs to another optimizer than {name!r}, so it would change the "
                "wrong rate. Make it from that optimizer."
            )
    if len(set(map(id, named.values()))) < len(named):
        raise ValueError("A scheduler is given twice, so it would advance twice as fast. Give it once.")
    following = any(isinstance(member, ReduceLROnPlateau) for member in named.values())
    return (_FollowingTheLoss if following else Schedulers)(named) if named else None


def each_scheduler(scheduler: LRScheduler | None) -> list[LRScheduler]:
    if isinstance(scheduler, Schedulers):
        return list(scheduler._named.values())
    return [] if scheduler is None else [scheduler]


def scheduler_kind(scheduler: LRScheduler) -> str:
    if isinstance(scheduler, Schedulers):
        return ", ".join(f"{name}: {type(member).__name__}" for name, member in scheduler._named.items())
    return type(scheduler).__name__


def _check_scheduler(scheduler: object, optimizer: Optimizer | None, by: str) -> None:
    if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *members(optimizer).values()):
        raise ValueError(
            "The scheduler belongs to an optimizer that is not the model's, so it would have no effect. "
            "Pass optimizer=scheduler.optimizer."
        )
    if isinstance(scheduler, ReduceLROnPlateau) and by != "epoch":
        raise ValueError(
            "ReduceLROnPlateau follows the validation loss, which is known once per epoch. "
            "Pass schedule_by='epoch'."
        )
