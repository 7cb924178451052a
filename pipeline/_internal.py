"""What the other folders may use of this one, beyond its public names."""

from . import _background as background
from ._actors import EndOfItems
from ._background import before_exit, submit
from ._buffers import allocate
from ._cargo import Cargo, size_of
from ._checks import byte_count, whole_number
from ._handoff import Handoff
from ._interruption import hurry, patience, while_waiting
from ._life import Life
from ._measuring import _trace as tracing
from ._measuring._meters import Meter, current_meter
from ._measuring._readings import StoreStatistics, plus
from ._measuring._trace import MOST_SPANS, Recording
from ._measuring._trace_file import Span, write_trace
from ._retries import check_timeout, log_retry, pauses, with_retries
from ._run import DEFAULT_MEMORY, Run, Wiring
from ._stage import OpenedStage, altered, as_stages
from ._stalls import clue
from ._tasks import closed_in_time, gather, is_async, is_cancellation, plain_nursery, sole_error
from ._threads import EXIT_PATIENCE, PATIENCE, Threads, inline_executor, on_engine_thread
from ._tuning._knobs import Knob, Tuning, loop_clock
from ._tuning._loop_time import seconds_at_work
from ._tuning._rule import Bounds
from ._verdict._advisor import Advisor, Remedy
from ._verdict._load import Load, enough

__all__ = [
    "DEFAULT_MEMORY",
    "EXIT_PATIENCE",
    "MOST_SPANS",
    "PATIENCE",
    "Advisor",
    "Bounds",
    "Cargo",
    "EndOfItems",
    "Handoff",
    "Knob",
    "Life",
    "Load",
    "Meter",
    "OpenedStage",
    "Recording",
    "Remedy",
    "Run",
    "Span",
    "StoreStatistics",
    "Threads",
    "Tuning",
    "Wiring",
    "allocate",
    "altered",
    "as_stages",
    "background",
    "before_exit",
    "byte_count",
    "check_timeout",
    "closed_in_time",
    "clue",
    "current_meter",
    "enough",
    "gather",
    "hurry",
    "inline_executor",
    "is_async",
    "is_cancellation",
    "log_retry",
    "loop_clock",
    "on_engine_thread",
    "patience",
    "pauses",
    "plain_nursery",
    "plus",
    "seconds_at_work",
    "size_of",
    "sole_error",
    "submit",
    "tracing",
    "while_waiting",
    "whole_number",
    "with_retries",
    "write_trace",
]
