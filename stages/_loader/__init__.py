"""Where a loader stands, and how its loops get their batches.

_schedule  an order cut into batches, and batches into parcels, at the _pace that suits
_cursor    a loader's position and state
_feeds     running pipelines, handing out batches
_parking   a limit on the runs that wait between epochs
"""
