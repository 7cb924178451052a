"""Zarr checkpoints, in the format of docs/reference/checkpoints.md.

_folder       `CheckpointFolder`: save, wait, and load the newest sound checkpoint
_shared       saving and loading when all ranks see one folder
_visibility   seeing there what another host has just made
_distributed  saving and loading when each rank has its own
_team         the steps of a save or a load, which all ranks take, and fail, together
_names        which checkpoints a folder holds, and the renames that change that
_encode       a state tree to JSON and a list of arrays
_decode       the way back, also for a tree that another group of ranks trades
_snapshot     copying this rank's share of those arrays into a kept buffer, also from other ranks' shards
_reader       reading and checking one checkpoint
_stored       bytes and tensors that stay in its chunks until they are asked for
_format       Zarr's metadata and chunk files, with their checksums, written durably
"""

from ._folder import CheckpointFolder
from ._reader import Saved

__all__ = ["CheckpointFolder", "Saved"]
