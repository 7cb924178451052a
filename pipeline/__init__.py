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
_meters       timing while a run goes on
_compute      the meter of the loop that takes the results
_probe        samples of the GIL and of the queue for a core
_loop_time    how much of its time a Trio loop is at work
_latency      latencies in fixed buckets
_collector    sparing calls in flight the garbage collector
_readings     what the meters have counted
_ledger       the totals over all runs
_statistics   snapshots of those totals
_load         how much each stage, the CPU and the GIL are needed
_advisor      why a stage is slow, and the setting that cures it
_diagnosis    the stage that limits a run, in a sentence
_tuning       measuring a stage's calls, and setting its workers and prefetch
_tuning_rule  how many workers those measurements call for
_trace        `trace`, and the spans that it records
_trace_file   those spans in the format that Perfetto opens
_checks       checks of arguments
"""

from ._pipeline import Pipeline
from ._readings import StageStatistics
from ._stage import Stage
from ._statistics import Statistics
from ._trace import trace

__all__ = ["Pipeline", "Stage", "StageStatistics", "Statistics", "trace"]
