"""LBANN's sample lists: text files that say which samples of which files make a data set.

_text      the list and its label file, parsed and checked against their own counts
_trainers  one list per trainer
_open      from the list's lines to a reader
_chosen    some rows of a file, as a reader
"""

from ._open import open_sample_list
from ._text import is_sample_list
from ._trainers import first_trainers_list

__all__ = ["first_trainers_list", "is_sample_list", "open_sample_list"]
