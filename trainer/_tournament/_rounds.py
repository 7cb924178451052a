"""The rounds of one call of `train`.

All ranks of the job meet for each round. A trainer that has finished, or had a signal, comes to the meetings
without playing until none plays any more, so no trainer waits for one that has left.
"""

import logging
from typing import Any

from ...store._internal import Peers
from .._loops._setup import Setup
from .._model._model import Model
from .._resuming._model_state import optimizer_settings
from .._state._context import Context
from .._state._course import Course
from .._team._signals import Signals
from ._adoption import adopt, mutate
from ._callback import Tournament
from ._journal import Journal, last_finished_round
from ._match import Outcome, Referee
from ._selection import Scores, draw_partners

logger = logging.getLogger("headrace.tournament")


class Rounds:
    """Making one is a meeting of all trainers, which settles where the tournament stands."""

    def __init__(
        self, tournament: Tournament, setup: Setup, peers: Peers, model: Model, call: str, signals: Signals
    ) -> None:
        self.call = call
        self._tournament = tournament
        self._setup = setup
        self._peers = peers
        self._model = model
        self._signals = signals
        self._trainer = setup.team.ranks.group
        self._referee = Referee(setup, peers, tournament._metrics)
        self._seed = peers.meet("beginning a tournament", setup.seed)[0]
        folder = setup.run.folder.path
        self._journal = None if folder is None else Journal(folder, setup.team)
        #: This model's finished rounds, by their step. A checkpoint may be behind them.
        self._recorded = {} if self._journal is None else self._recover(self._journal)
        self._last_recorded = max(self._recorded, default=0)
        #: Whether a callback stopped this call in an earlier launch, so that the others went on alone.
        self.has_stopped = folder is not None and not setup.run.is_new and tournament._stopped_in == call

    def is_due(self, context: Context) -> bool:
        step, tournament = context.step, self._tournament
        if context._stopping or step in (0, tournament._played.get(self._model.name)):
            return False
        return step in self._recorded if step <= self._last_recorded else step % tournament._steps == 0

    def play(self, course: Course) -> bool | None:
        """Whether this trainer adopted another's model. None if a signal has put the round off."""
        self._model.weights._finish_reconciling()  # or its mean would overwrite an adopted model
        step = course.context.step
        played = self._replay(self._recorded[step]) if step in self._recorded else self._compete(course)
        if played is None:
            return None
        number, adopted = played
        if adopted is not None:
            course.own_settings = course.own_settings or optimizer_settings(self._model)
            adopt(self._model, adopted)
            if (mutation := self._tournament._mutate) is not None:
                mutate(self._model, mutation, [self._seed, number, 1 + self._trainer], self._setup.device)
        self._tournament._played[self._model.name] = step
        return adopted is not None

    def sit_out(self) -> Scores | None:
        """Wait until no trainer plays. Gives the final model's scores, unless a signal has cut that short."""
        run = self._setup.run
        run.folder.wait()  # so that no trainer's checkpoint is ever a whole call ahead of this one's
        course = run.course_of(self._model)
        scores = None if course is None else self._referee.score(course, self._signals)
        while True:
            players, signalled = self._gather(playing=False)
            if not players:
                return None if signalled else scores
            if not signalled:
                self._finish_round()

    def _recover(self, journal: Journal) -> dict[int, dict[str, Any]]:
        doing, entries = "resuming a tournament", journal.read()
        # With no checkpoint anywhere the run starts afresh, perhaps from a script that has changed.
        afresh = all(self._peers.meet(doing, self._setup.run.is_new))
        last = 0 if afresh else last_finished_round(self._peers.meet(doing, entries[-1] if entries else None))
        journal.forget_after(last)
        self._peers.meet(doing, None)
        self._tournament._count = last
        return {x["step"]: x for x in entries if x["round"] <= last and x["model"] == self._model.name}

    def _compete(self, course: Course) -> tuple[int, dict[str, Any] | None] | None:
        players, signalled = self._gather(playing=True)
        if signalled:
            return None
        number, context = self._tournament._count + 1, course.context
        partner = draw_partners(players, self._seed, number).get(self._trainer)
        outcome = Outcome() if partner is None else self._referee.match(course, partner)
        entry = {
            "round": number,
            "players": len(players),
            "model": self._model.name,
            "epoch": context.epoch,
            "step": context.step,
            "partner": partner,
            "own_scores": outcome.own,
            "partner_scores": outcome.partners,
            "adopted": outcome.adopted is not None,
        }
        if self._journal is not None:
            if outcome.adopted is not None:
                self._setup.run.folder.wait()  # for the checkpoint that makes an older adoption needless
            self._journal.write(entry, outcome.adopted)
        self._finish_round()
        if self._setup.team.leads:
            logger.info("Trainer %d: %s", self._trainer, entry)
        return number, outcome.adopted

    def _replay(self, entry: dict[str, Any]) -> tuple[int, dict[str, Any] | None]:
        assert self._journal is not None
        adopted = self._journal.adopted_in(entry["round"]) if entry["adopted"] else None
        if entry["adopted"] and adopted is None and self._setup.team.leads:
            logger.warning(
                "The model that trainer %d adopted in round %d is damaged or no longer kept in %s, so it "
                "goes on with its own, and will not end as an unbroken run would.",
                self._trainer,
                entry["round"],
                self._setup.run.folder.path,
            )
        return entry["round"], adopted

    def _gather(self, *, playing: bool) -> tuple[list[int], bool]:
        """The trainers that have come to play, and whether any rank has had a signal."""
        doing, signals = "waiting for the other trainers", self._signals
        self._setup.team.settle()
        self._peers.assemble(doing, lambda: signals.received)
        answers = self._peers.everyone.meet(doing, (self._trainer, playing, signals.received))
        received = next((signal for _, _, signal in answers if signal), None)
        signals.hear(received)
        return sorted({trainer for trainer, plays, _ in answers if plays}), received is not None

    def _finish_round(self) -> None:
        self._peers.assemble("finishing a round", lambda: None)
        self._tournament._count += 1
