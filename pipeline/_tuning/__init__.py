"""Setting a stage's concurrency while it runs.

_rule       how many workers a window of calls asks for
_knobs      measuring calls in such windows, and the clocks for that
_collector  sparing calls in flight the garbage collector
_governor   setting a stage's workers and prefetch from its knobs
"""
