"""Tokens for language models. Opening takes no time or memory for each token or row.

_open      `tokens`: from what a user names to runs
_rows      a run, cut into the rows of a reader
_flat      bare tokens, `.npy` and llm.c's files
_megatron  Megatron's `.bin` with its `.idx`
_lists     a column of token lists, in Parquet, Arrow or a Hugging Face dataset. It alone imports pyarrow.
_runs      what all of those are: tokens end to end, of which pieces can be read
"""

from ._open import tokens

__all__ = ["tokens"]
