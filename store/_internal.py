"""What the other folders may use of this one, beyond its public names."""

from ._checkpoints import CheckpointFolder, Saved
from ._checkpoints import _names as checkpoint_names
from ._checkpoints._decode import swap_states
from ._checkpoints._encode import Encoded, Spread, rows_held
from ._checkpoints._format import Damage, explained, local_part, make_folder, sync_folder
from ._checkpoints._names import Entry
from ._checkpoints._reader import read_checkpoint, read_stored_part
from ._checkpoints._stored import Stored, read_stored
from ._mounts import is_on_local_disk
from ._ranks import once_per_job
from ._ranks._collectives import Peers, Pending
from ._ranks._gloo import PATIENCE
from ._ranks._group import group_of
from ._ranks._host import usable_memory
from ._ranks._rendezvous import connect_to_store, serve_store
from ._ranks._roll_call import Circle
from ._ranks._world import as_ranks, ignore_default_group
from ._samples._amplification import Amplification
from ._samples._cache import Cache, Ticket
from ._samples._data_store import Lease, keep, let_go, registry, settings_of
from ._samples._files import READ_SINGLY
from ._samples._lasting import lasting
from ._samples._overflow import size_text
from ._samples._ownership import grouped
from ._samples._preload import preload
from ._samples._records import Bytes, Landing, Records, Source, Span, copy_soon
from ._samples._stretches import ROW_OVERHEAD, STRETCHES, Key
from ._waits import Kind, this_thread, waiting
