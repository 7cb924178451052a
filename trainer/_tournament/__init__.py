"""Tournaments: the trainers of one job meet in pairs, and each keeps the better model.

_callback   `Tournament`
_meeting    beginning and ending a call of `train` together, and the standings
_rounds     when a round is due, and playing or replaying it
_selection  who meets whom, and which scores are better
_match      scoring two models, and trading their state
_adoption   taking over a model, and mutating it
_journal    the rounds on disk, for a resume
"""

from ._callback import Tournament
from ._meeting import among_trainers, rounds_of

__all__ = ["Tournament", "among_trainers", "rounds_of"]
