"""The engine: stages joined by bounded channels. It knows nothing of torch, MPI or Zarr.

_pipeline     `Pipeline`, the public face
_stage        `Stage`, the description of one step
_run          one pass through the stages, and its supervisor
_actors       the Trio tasks behind the source and each stage
_mailbox      the ordered, bounded channel between two actors
_handoff      the compute actor, which hands results to a thread outside Trio
_in_place     its stand-in, where all the stages are plain calls on that thread
_consumer     calls that stages have the consumer's own thread make
_threads      worker threads for plain functions
_turn         one turn for the process, for calls that must not overlap
_life         an actor's start and stop, around a context manager
_host         holding a user's object open for all the runs that use it
_tasks        running coroutines side by side, without exception groups
_background   the thread that runs Trio for plain `for` loops
_interruption what a signal changes
_retries      trying a call again
_stragglers   threads that are still in a call when the program ends
_stalls       logging work that takes too long
_buffers      large arrays whose memory is used again
_bar          a progress bar that leaves `multiprocessing` alone
_cargo        the size and name of an item
_statistics   `Statistics`, a snapshot of the totals over all runs
_interval     `Interval`, the same figures as a log keeps them, and how those add up
_measuring    where the time goes: meters and the trace
_verdict      the stage that limits a run, and what to change
_tuning       setting each stage's workers and prefetch
_checks       checks of arguments
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ._interval import Interval
from ._measuring._readings import StageStatistics
from ._measuring._trace import trace
from ._statistics import Statistics

if TYPE_CHECKING:
    from ._pipeline import Pipeline
    from ._stage import Stage
else:

    def __getattr__(name):
        """These two load Trio and NumPy, for which a program that only reads logs should not wait."""
        if name not in ("Pipeline", "Stage"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"._{name.lower()}", __name__), name)

    def __dir__():
        return [*globals(), "Pipeline", "Stage"]


__all__ = ["Interval", "Pipeline", "Stage", "StageStatistics", "Statistics", "trace"]
