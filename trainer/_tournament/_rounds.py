"""The rounds of one call of `train`.

All ranks of the job meet for each round. A trainer that has finished, or had a signal, comes to the meetings
without playing until none plays any more, so no trainer waits for one that has left.
"""

import logging
from typing import Any

from ...store._internal import Peers, waiting
from .._loops._training import Interlude
from .._model._model import Model, model_core
from .._resuming._run_state import RunState
from .._state._context import Context, record_of
from .._state._course import Course
from .._team._signals import Signals
from ._adoption import adopt, mutate
from ._contest import Contest, Scores, draw_partners
from ._journal import Journal, last_finished_round
from ._match import Outcome, Referee

logger = logging.getLogger("headrace.tournament")


class Rounds(Interlude):
    """Making one is a meeting of all trainers, which settles where the tournament stands."""

    def __init__(
        self, contest: Contest, run: RunState, referee: Referee, peers: Peers, model: Model, signals: Signals
    ) -> None:
        self._contest = contest
        self._run, self._team = run, run.settings.team
        self._referee = referee
        self._peers = peers
        self._model = model
        self._signals = signals
        self._trainer = self._team.ranks.group
        self._seed = peers.meet("beginning a tournament", run.settings.seed)[0]
        folder = run.folder.path
        self._journal = None if folder is None else Journal(folder, self._team)
        #: This model's finished rounds, by their step. A checkpoint may be behind them.
        self._recorded = {} if self._journal is None else self._recover(self._journal)
        self._last_recorded = max(self._recorded, default=0)
        # Then the others went on alone.
        self.has_stopped = folder is not None and not run.is_new and contest.stopped_in == contest.call

    def is_due(self, context: Context) -> bool:
        step, contest = context.step, self._contest
        if record_of(context).stopping or step in (0, contest.played.get(self._model.name)):
            return False
        return step in self._recorded if step <= self._last_recorded else step % contest.steps == 0

    @waiting("tournament")
    def play(self, course: Course) -> bool | None:
        """Whether this trainer adopted another's model. None if a signal has put the round off."""
        core = model_core(self._model)
        core.weights.finish_reconciling()  # or its mean would overwrite an adopted model
        step = course.context.step
        played = self._replay(self._recorded[step]) if step in self._recorded else self._compete(course)
        if played is None:
            return None
        number, adopted = played
        if adopted is not None:
            course.own_settings = course.own_settings or core.parts.optimizer_settings()
            adopt(self._model, adopted)
            if (mutation := self._contest.mutation) is not None:
                key = [self._seed, number, 1 + self._trainer]
                mutate(self._model, mutation, key, self._run.settings.device)
        self._contest.played[self._model.name] = step
        return adopted is not None

    @waiting("tournament")
    def sit_out(self) -> Scores | None:
        """Wait until no trainer plays. Gives the final model's scores, unless a signal has cut that short."""
        self._run.folder.wait()  # so that no trainer's checkpoint is ever a whole call ahead of this one's
        course = self._run.course_of(self._model)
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
        afresh = all(self._peers.meet(doing, self._run.is_new))
        last = 0 if afresh else last_finished_round(self._peers.meet(doing, entries[-1] if entries else None))
        journal.forget_after(last)
        self._peers.meet(doing, None)
        self._contest.rounds = last
        return {x["step"]: x for x in entries if x["round"] <= last and x["model"] == self._model.name}

    def _compete(self, course: Course) -> tuple[int, dict[str, Any] | None] | None:
        players, signalled = self._gather(playing=True)
        if signalled:
            return None
        number, context = self._contest.rounds + 1, course.context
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
                self._run.folder.wait()  # for the checkpoint that makes an older adoption needless
            self._journal.write(entry, outcome.adopted)
        self._finish_round()
        if self._team.leads:
            logger.info("Trainer %d: %s", self._trainer, entry)
        return number, outcome.adopted

    def _replay(self, entry: dict[str, Any]) -> tuple[int, dict[str, Any] | None]:
        assert self._journal is not None
        adopted = self._journal.adopted_in(entry["round"]) if entry["adopted"] else None
        if entry["adopted"] and adopted is None and self._team.leads:
            logger.warning(
                "The model that trainer %d adopted in round %d is damaged or no longer kept in %s, so it "
                "goes on with its own, and will not end as an unbroken run would.",
                self._trainer,
                entry["round"],
                self._run.folder.path,
            )
        return entry["round"], adopted

    def _gather(self, *, playing: bool) -> tuple[list[int], bool]:
        """The trainers that have come to play, and whether any rank has had a signal."""
        doing, signals = "waiting for the other trainers", self._signals
        self._team.settle()
        self._peers.assemble(doing, lambda: signals.received)
        answers = self._peers.everyone.meet(doing, (self._trainer, playing, signals.received))
        received = next((signal for _, _, signal in answers if signal), None)
        signals.hear(received)
        return sorted({trainer for trainer, plays, _ in answers if plays}), received is not None

    def _finish_round(self) -> None:
        self._peers.assemble("finishing a round", lambda: None)
        self._contest.rounds += 1
