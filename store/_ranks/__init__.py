"""The processes of a job, and how they talk.

_group        `Ranks`, the `Group` inside it, and `world()`
_launch       noticing a launcher, starting MPI, and aborting it
_host         this host's cores and memory, and how its ranks share them
_collectives  operations that all ranks of a group, or of several, take part in
_post         requests and replies between two ranks
_wire         those messages as MPI sends them
_once         work that rank 0 does for all
_own_waits    seeing that the script stands in an MPI call of its own
_roll_call    a thread that tells who has ended or had a signal, and names the rank that is late
_endings      ending the job: together, or at once when a rank fails
"""

from ._group import Ranks, once_per_job, world

__all__ = ["Ranks", "once_per_job", "world"]
