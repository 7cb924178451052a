"""Readers made of readers.

_view     their base, and the plan by which a batch's indices reach the readers under them
_subsets  `subset` and `split`
_joins    `concat` and `merge`
_windows  `windows`
_blocks   a field's rows in pieces that a store can keep, and tiles cut from those
_patches  `patches`
"""
