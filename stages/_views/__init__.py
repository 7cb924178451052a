"""Readers made of readers.

_view     their base, and the plan by which a batch's indices reach the readers under them
_subsets  `subset` and `split`
_joins    `concat` and `merge`
_windows  `windows`
"""
