"""What the other folders may use of this one, beyond its public names."""

from . import _background as background
from ._actors import GATE, EndOfItems
from ._background import before_exit, submit
from ._bar import Bar
from ._buffers import allocate
from ._cargo import Cargo, measure, size_of
from ._checks import byte_count, whole_number
from ._consumer import Consumer, consumer
from ._handoff import Handoff, Witness
from ._host import Host, hosted, is_context_manager
from ._in_place import InPlace
from ._interruption import Haste, hurry, while_waiting
from ._life import Contexts
from ._measuring import _trace as tracing
from ._measuring._meters import Meter, current_meter
from ._measuring._readings import StoreStatistics, clues_of, plus
from ._measuring._trace import MOST_SPANS, Recording, Span, write_trace
from ._retries import check_timeout, log_retry, pauses, with_retries
from ._run import DEFAULT_MEMORY, Run, Wiring
from ._stage import OpenedStage, as_stages
from ._stalls import clue
from ._statistics import added, least_seconds, slowest_hook, verdict_in, with_start, with_waits
from ._tasks import closed_in_time, gather, is_async, is_cancellation, plain_nursery
from ._threads import EXIT_PATIENCE, PATIENCE, Threads, inline_executor
from ._tuning._governor import Tuning
from ._tuning._knobs import Knob, loop_clock, seconds_at_work
from ._tuning._rule import Bounds
from ._turn import Turn, give_up_on, is_stuck, stop_if_unwanted
from ._verdict._advisor import Advisor, Remedy
from ._verdict._diagnosis import NOTABLE, Scope, Waits, up_to
from ._verdict._load import MOST_GAIN, Load, enough
