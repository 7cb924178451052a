"""What a run shows of itself: progress, metrics.jsonl, stages.jsonl, status.json and trace.json.

_reporter     `Reporter`, through which the loops tell all of this
_progress     the terminal
_metrics_log  metrics.jsonl
_run_log      bringing the ranks' intervals together, and keeping the files up to date
_watch        one rank's measurements of one loader, cut into intervals
_timing       the waits for ranks and checkpoints, and a GPU's time
_values       the loss and other values over an interval
_stragglers   finding a rank that holds up the rest
_stage_log    stages.jsonl, and its bound
_merging      one line out of several
_status       status.json
_tracing      one trace of all ranks
"""

from ._reporter import Reporter
from ._watch import StageWatch

__all__ = ["Reporter", "StageWatch"]
