"""Samples kept in the ranks' memory, as records of bytes. What the bytes mean is the loader's affair.

_data_store     `DataStore`, the user's settings
_registry       one cache per reader and settings, the same on every rank
_cache          fetching and serving one reader's records
_filling        reading each of a rank's own samples once
_ownership      which rank keeps which sample
_shelves        where a rank's records lie; _tiers are the memory and the disk beneath
_records        records in a packed buffer
_recent         the latest chunks of data that does not fit
_preload        reading everything before the first batch
_amplification  noticing that far more is read than used
"""
