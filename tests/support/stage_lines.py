"""Made-up intervals of a trainer, and a way to give trainers other clocks."""

from functools import partialmethod
from unittest.mock import patch

from headrace.pipeline import Interval, StageStatistics, Statistics
from headrace.pipeline._measuring._readings import Reading, StoreStatistics
from headrace.pipeline._verdict._advisor import Advisor
from headrace.pipeline._verdict._diagnosis import Evidence, Waits
from headrace.trainer._reporting import Reporter
from headrace.trainer._reporting._timing import Clocks


def statistics(*, samples=100, seconds=10.0, data=0.0, ranks=0.0, checkpoints=0.0, read=0.1, transform=0.1):
    """`data`, `ranks` and `checkpoints` are compute's waits, and `read` and `transform` their busy shares."""
    busy = {"order": 0.0, "read": read, "transform": transform, "compute": 1 - data}
    stages = {
        name: StageStatistics(name, 2, samples, 3072 * samples, share * seconds, (1 - share) * seconds)
        for name, share in busy.items()
    }
    advisor = Advisor(store=StoreStatistics(hits=1, misses=1, memory=7, bytes_exchanged=10 * samples))
    waits = Waits(ranks * seconds, checkpoints * seconds)
    return Statistics(Evidence(Reading(stages), Reading({}), advisor, waits))


def line(measured=None, **changes):
    return Interval(**{"time": 0.0, "step": 1, **(measured or statistics()).as_dict(), **changes})


def reporting_by(**clocks):
    """The trainers that are made meanwhile report by these `Clocks`."""
    return patch.object(Reporter, "__init__", partialmethod(Reporter.__init__, clocks=Clocks(**clocks)))
