"""What the other folders may use of this one, beyond its public names."""

from ._checkpoints import CheckpointFolder, Saved
from ._checkpoints import _names as checkpoint_names
from ._checkpoints._disk import explained, make_folder
from ._checkpoints._encode import Encoded
from ._checkpoints._format import Damage, local_part, sync_folder
from ._checkpoints._names import Entry
from ._checkpoints._reader import read_checkpoint, read_stored_part
from ._checkpoints._swap import swap_states
from ._ranks import once_per_job
from ._ranks._collectives import Pending, pieces
from ._ranks._endings import exit_now
from ._ranks._group import Group, group_of
from ._ranks._host import usable_memory
from ._ranks._peers import Peers
from ._ranks._roll_call import Circle, RollCall
from ._samples._amplification import Amplification
from ._samples._cache import Cache
from ._samples._data_store import keep, settings_of
from ._samples._ownership import grouped
from ._samples._preload import preload
from ._samples._records import Bytes, Landing, Records, Span, copy_soon
from ._samples._registry import Lease, registry
from ._waits import Kind, this_thread, waiting
