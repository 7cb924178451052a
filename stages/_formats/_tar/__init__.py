"""WebDataset shards: tar archives in which the files of one sample share a key, followed by an extension.

_archive  a tar's bytes, plain or compressed, within limits
_keys     where a file's key ends and its extension begins
_index    where each member of each sample lies
_shard    an indexed archive that is read at random
_members  the members with one extension, as a variable
_open     which members become which fields
"""

from ._archive import is_tar
from ._open import open_tar

__all__ = ["is_tar", "open_tar"]
