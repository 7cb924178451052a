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
_interruption what a signal changes
_retries      trying a call again
_stalls       logging work that takes too long
_buffers      large arrays whose memory is used again
_cargo        the size and name of an item
_measuring    where the time goes: meters, statistics and the trace
_verdict      the stage that limits a run, and what to change
_tuning       setting each stage's workers and prefetch
_checks       checks of arguments
"""

from ._measuring._readings import StageStatistics
from ._measuring._statistics import Statistics
from ._measuring._trace import trace
from ._pipeline import Pipeline
from ._stage import Stage

__all__ = ["Pipeline", "Stage", "StageStatistics", "Statistics", "trace"]
