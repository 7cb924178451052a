"""Getting rows from a reader that has a length.

_reading      the work of the read and exchange stages, which fill parcels
_fetcher      the calls to one reader; _lanes makes many at once, _persistence adds time-outs and retries
_asyncio      the loop for readers whose coroutines need asyncio
_stores       which readers go through a store; _packing turns their rows into its records
_identity     what names a reader's samples across launches, for a store's cache folder
_workers      how many calls are made at once
_pace         how many batches travel in one parcel
_services     what a loader answers other ranks about, and for how long
"""
