"""Zarr checkpoints, in the format of docs/checkpoint-format.md.

_folder       `CheckpointFolder`: save, wait, and load the newest sound checkpoint
_shared       saving and loading when all ranks see one folder
_distributed  saving and loading when each rank has its own
_team         steps that all ranks take, and fail, together
_names        which checkpoints a folder holds, and the renames that change that
_encode       a state tree to JSON and a list of arrays
_decode       the way back
_swap         trading a state tree with another group of ranks
_layout       checking that the ranks' replicated trees match
_snapshot     copying this rank's share of those arrays into a kept buffer
_writer       making a snapshot durable
_reader       reading and checking one checkpoint
_damage       what a load does about a damaged one
_disk         durable folders, and what a failed write says
_format       Zarr's metadata and chunk files, with their checksums
"""

from ._folder import CheckpointFolder
from ._reader import Saved

__all__ = ["CheckpointFolder", "Saved"]
