"""A loader's wiring and lifetime. Read `_core`, then `_stages`.

_loader      `Loader`; _options holds its arguments, and _from_torch answers those of `DataLoader`
_core        the owner of its runs and worker processes; _feeds hands out one run's batches
_cursor      where it stands, and its state; _indexed_cursor adds the run's batch sizes and mixture
_indexed     the source over a reader with a length; _schedule cuts its order into parcels
_lookahead   telling a store that is too small which rows will come; _foresight warns if that will be slow
_streams     the source over a stream
_stages      the stages after either source; _placement says which of them use worker processes
_skipping    leaving out unreadable samples; _skips_agreed tells the other ranks
_sampler     what scripts read of a `DataLoader`'s; _other_trainers refuses those that need an adapter
_advice      what the verdict advises
_moments     a field's mean and deviation, through a loader
"""
