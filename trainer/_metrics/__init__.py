"""The numbers that a step function returns, and what becomes of them.

_values             `Mean`, and one form for all kinds of value
_means              their exact means over a pass and over the ranks
_tallies            metrics that are not means
_evaluation_module  `Evaluation`, the mean as a layer
"""
