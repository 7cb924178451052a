"""The processes of a job, and how they talk.

_group        `Ranks`, and `world()`
_launch       noticing a launcher, and starting MPI
_collectives  operations that all ranks of a group take part in
_peers        how the groups of one `split` talk to each other
_post         requests and replies between two ranks
_wire         those messages as MPI sends them
_once         work that rank 0 does for all
_endings      ending the job: together, or at once when a rank fails
_roll_call    naming the rank that keeps others waiting, and spreading word of a signal
_whereabouts  what a rank's script is doing
_watcher      a process that names the rank that has died
_host         this host's cores and memory
"""

from ._group import Ranks, once_per_job, world

__all__ = ["Ranks", "once_per_job", "world"]
