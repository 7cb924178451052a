"""The processes of a job, and how they talk.

_world        `world()`, and the ranks of a process group
_launch       what a launcher's variables say
_group        `Ranks`, and the `Group` and `Job` inside it
_host         this host's cores and memory, and how its ranks share them
_collectives  operations that all ranks of a group, or of several, take part in
_post         requests and replies between two ranks; _wire makes messages of them
_once         work that rank 0 does for all
_roll_call    a thread that tells who has ended or had a signal, and names the rank that is late
_own_waits    seeing that the script stands in a call of its own to an engine
_endings      ending the job: together, or at once when a rank fails
_comm         what all the above need from an engine
_mpi          one engine; _binding frees a rank that Open MPI has bound to one core
_gloo         the other; _rendezvous finds its ranks, and _mesh has its messages between two
"""

from ._group import Ranks
from ._world import once_per_job, world

__all__ = ["Ranks", "once_per_job", "world"]
