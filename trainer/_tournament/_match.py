"""Scoring models on the tournament data, and one pair's part in a round."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from ...store._internal import Peers, swap_states
from .._loops._evaluation import Evaluator, copy_to_host
from .._model._model import model_core
from .._state._context import Context
from .._state._course import Course
from .._team._signals import Signals
from ._adoption import training_state
from ._contest import Scores, beats


class Outcome(NamedTuple):
    own: Scores | None = None
    partners: Scores | None = None
    #: The partner's state, if it is to be adopted.
    adopted: dict[str, Any] | None = None


class Referee:
    """Leaves the model as it found it. All the trainer's ranks call each method together."""

    def __init__(self, evaluator: Evaluator, peers: Peers, metrics: Mapping[str, str]) -> None:
        # Callbacks and logs would take the partner's results for this trainer's.
        self._evaluator = evaluator.unobserved()
        self._team = evaluator.team
        self._peers = peers
        self._metrics = metrics

    def match(self, course: Course, partner: int) -> Outcome:
        """The partner calls this too. A signal waits until it is over."""
        layout = model_core(course.model).layout
        with course.buffers.as_leaders(self._team):
            weights = copy_to_host(layout.module_state())
            offered = self._swap(partner, weights)
            own = self._score(course, Signals())
            layout.load_module_state(offered)
            try:
                partners = self._score(course, Signals())
            finally:
                layout.load_module_state(weights)
        assert own is not None and partners is not None
        adopts = beats(partners, own, self._metrics)
        # The optimizer's state is often the larger part, so only an adopter is sent it.
        rest = self._swap(partner, training_state(course.model) if self._swap(partner, adopts) else None)
        return Outcome(own, partners, {"module": offered, **rest} if adopts else None)

    def score(self, course: Course, signals: Signals) -> Scores | None:
        """None, on a signal."""
        with course.buffers.as_leaders(self._team):
            return self._score(course, signals)

    def _score(self, course: Course, signals: Signals) -> Scores | None:
        model = course.model
        context = Context(model, "tournament")
        context.epoch, context.step = course.context.epoch, course.context.step
        buffers = model_core(model).layout.new_buffers()
        result = self._evaluator.evaluate(context, buffers, signals, None, logged=False)
        if result is None:
            return None
        numbers = [name for name, value in result.items() if isinstance(value, Real)]
        if missing := [name for name in self._metrics if name not in numbers]:
            raise ValueError(
                f"The tournament goes by {missing[0]!r}, but evaluation gives only the numbers {numbers}. "
                "Return it from step in eval mode, or pass Tournament other metrics."
            )
        # Rank 0's, so that rounding cannot lead a trainer's ranks to different verdicts.
        return self._team.meet("scoring a model", {name: result[name] for name in self._metrics})[0]

    def _swap(self, partner: int, state: object) -> Any:
        self._team.settle()
        return swap_states(self._peers, partner, state, f"trading models with trainer {partner}")
