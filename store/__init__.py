"""Where bytes live.

_ranks/         the processes of a job, and how they talk
_samples/       samples kept in the ranks' memory
_checkpoints/   Zarr checkpoints, which the trainer saves and loads
_mounts         whether a folder is on the host's own disk
_waits          marking where a thread waits for other ranks or a checkpoint
"""

import sys

if sys.platform == "win32":
    raise ImportError("Headrace needs fork and file locks, which Windows lacks. Run it under WSL.")

from ._ranks import Ranks, world
from ._samples._data_store import DataStore

__all__ = ["DataStore", "Ranks", "world"]

# Under a launcher, MPI starts with the import, so that a failure anywhere in a script ends the whole job.
world()
