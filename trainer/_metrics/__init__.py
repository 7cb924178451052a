"""The numbers that a step function returns, and what becomes of them.

_values             `Mean`, and one form for all kinds of value
_objective          what is minimised: scaled terms and L2
_means              their exact means over a pass
_shared_means       the same over several ranks
_tallies            metrics that are not means, with `_tally_state`
_evaluation_module  `Evaluation`, with `_rank_mean`
"""
