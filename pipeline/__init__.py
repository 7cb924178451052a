"""The engine: stages joined by bounded channels. It knows nothing of torch, MPI or Zarr.

_pipeline     `Pipeline`, the public face
_stage        `Stage`, the description of one step
_run          one pass through the stages, and its supervisor
_actors       the Trio tasks behind the source and each stage
_mailbox      the ordered, bounded channel between two actors
_handoff      the compute actor, which hands results to a thread outside Trio
_threads      worker threads for plain functions
_life         an actor's start and stop, around a user's object
_tasks        running coroutines side by side, without exception groups
_background   the thread that runs Trio for plain `for` loops
_buffers      large arrays whose memory is used again
_cargo        the size and name of an item
_meters       timing while a run goes on
_statistics   snapshots of those timings
_diagnosis    the stage that limits a run, and what to change
_checks       checks of arguments
"""

from ._pipeline import Pipeline
from ._stage import Stage
from ._statistics import StageStatistics, Statistics

__all__ = ["Pipeline", "Stage", "StageStatistics", "Statistics"]
