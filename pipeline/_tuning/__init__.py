"""Setting a stage's concurrency while it runs.

_knobs      measuring a stage's calls, and setting its workers and prefetch
_rule       how many workers those measurements call for
_loop_time  how much of its time a Trio loop is at work
_collector  sparing calls in flight the garbage collector
"""
