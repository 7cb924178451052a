"""Samples kept in the ranks' memory, as records of bytes. What the bytes mean is the loader's affair.

_data_store  `DataStore`, the user's settings, and one cache per reader and settings
_cache       fetching and serving one reader's records
_preload     reading everything before the first batch
_ownership   which samples are a rank's own, and reading each of them once
_recent      the latest chunks of data that does not fit, and read amplification
_shelves     the memory and the disk that a rank's records lie in
_records     records in a packed buffer, and the source that they come from
"""
