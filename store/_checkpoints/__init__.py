"""Zarr checkpoints, in the format of docs/checkpoint-format.md.

_folder     `CheckpointFolder`: save, wait, and load the newest sound checkpoint
_names      which checkpoints a folder holds, and the renames that change that
_encode     a state tree to JSON and a list of arrays
_decode     the way back
_snapshot   copying those arrays into a kept buffer
_writer     the actor that makes a snapshot durable
_reader     reading and checking one checkpoint
_format     Zarr's metadata and chunk files, with their checksums
"""

from ._folder import CheckpointFolder
from ._reader import Saved

__all__ = ["CheckpointFolder", "Saved"]
