"""How fast a run goes and why: stages.jsonl, status.json and trace.json.

_run_log      `RunLog`, which brings the ranks' intervals together and keeps the files up to date
_watch        one rank's measurements of one loader, cut into intervals
_timing       the waits for ranks and checkpoints, and a GPU's time
_values       the loss and other values over an interval
_stragglers   finding a rank that holds up the rest
_stage_log    stages.jsonl, and its bound
_merging      one line out of several
_status       status.json
_tracing      one trace of all ranks
"""

from ._run_log import RunLog
from ._watch import StageWatch

__all__ = ["RunLog", "StageWatch"]
