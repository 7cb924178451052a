"""Getting rows from a reader that has a length.

_supply       a loader's stages for such a reader, up to the last transform
_stage        the read and exchange stages, which fill parcels
_fetcher      the calls to one reader; _lanes makes many at once, _persistence adds time-outs and retries
_stores       which readers go through a store; _packing turns their rows into its records
_skipping     leaving out unreadable samples; _skips_agreed tells the other ranks
"""
