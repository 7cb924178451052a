"""Sources with no length, of which each rank has its own or takes a share.

_source        cutting a stream into parcels
_blocks        one pass's samples, a block at a time
_sharing       whether the ranks have one stream or one each; _prints compares their samples
_places        the cursor that remembers each rank's place, and the samples that stand in for a state
_leftovers     whether those are still wanted after a `break`; _traces tells what drawing has used up
_drawing       taking samples and states from the user's iterable; _kinds tells what that allows
_surroundings  what a torch `IterableDataset` finds around it: keyed generators and `get_worker_info`
_habits        what such a dataset does by itself, as its code shows
_hugging_face  splitting that library's streams, and what their states leave out
_tally         adding up the ranks' shares of each batch, which tells them the end
"""

from ._kinds import expects_loops_thread, is_stream
from ._source import StreamSource

__all__ = ["StreamSource", "expects_loops_thread", "is_stream"]
