"""Tournaments: the trainers of one job meet in pairs, and each keeps the better model.

_tournament  `Tournament`: beginning and ending a call of `train` together, and the standings
_rounds      when a round is due, and playing or replaying it, as the training loop's `Interlude`
_match       scoring two models, and trading their state
_adoption    taking over a model, and mutating it
_journal     the rounds on disk, for a resume
_contest     the rules: who meets whom, and which scores are better
"""

from ._tournament import Tournament, among_trainers

__all__ = ["Tournament", "among_trainers"]
