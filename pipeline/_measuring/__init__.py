"""Where a run's time goes.

_readings  what is counted, and how counts are added and subtracted
_meters    timing a stage while a run goes on
_probe     samples of the GIL and of the queue for a core
_compute   the meter of the loop that takes the results, which reads all the others
_trace     `trace`: the spans that it records, and their file
"""
