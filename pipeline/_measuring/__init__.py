"""Where a run's time goes.

_meters      timing while a run goes on
_compute     the meter of the loop that takes the results
_probe       samples of the GIL and of the queue for a core
_latency     latencies in fixed buckets
_readings    what the meters have counted
_ledger      the totals over all runs
_statistics  snapshots of those totals
_trace       `trace`, and the spans that it records
_trace_file  those spans in the format that Perfetto opens
"""
