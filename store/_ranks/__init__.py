"""The processes of a job, and how they talk.

_group        `Ranks`, and `world()`
_launch       noticing a launcher, and starting MPI
_collectives  operations that all ranks of a group take part in
_post         requests and replies between two ranks
_wire         those messages as MPI sends them
_endings      ending the job: together, or at once when a rank fails
_host         this host's cores and memory
"""

from ._group import Ranks, world

__all__ = ["Ranks", "world"]
