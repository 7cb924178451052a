"""A model's parameters by name.

What users hold:  `_weights` (all of them, or a group) and `_weight` (one)
Behind those:     `_state`, with what is frozen and being reconciled
What they do:     `_initialization`, `_reassigning` (to another optimizer), `_loading` (from `_files`)
"""
