"""LBANN's sample lists: text files that say which samples of which files make a data set.

_text   finding a trainer's list, and parsing it and its label file
_open   from the list's lines to a reader
"""

from ._open import open_sample_list
from ._text import first_trainers_list, is_sample_list

__all__ = ["first_trainers_list", "is_sample_list", "open_sample_list"]
