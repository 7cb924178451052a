"""What a run shows of itself: progress, metrics.jsonl, stages.jsonl, status.json and trace.json.

_reporter     `Reporter`, through which the loops tell all of this. The other files know no model or context.
_terminal     progress, each pass's metrics and the last word
_metrics_log  metrics.jsonl
_run_log      bringing the ranks' intervals together, and judging them
_run_files    stages.jsonl and status.json
_whole_call   the verdict on all of a call's time
_stragglers   finding a rank that holds up the rest
_tracing      one trace of all ranks
_watch        one rank's measurements of one loader, cut into intervals
_timesheet    where the calling thread's time goes, however its work is nested
_timing       the clocks: when a report is due, and a GPU's time
_json_lines   a log that stays readable when its writer is killed
"""

from ._reporter import Reporter
from ._timesheet import Timesheet
from ._watch import StageWatch

__all__ = ["Reporter", "StageWatch", "Timesheet"]
