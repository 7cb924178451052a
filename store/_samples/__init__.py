"""Samples kept in the ranks' memory, as records of bytes. What the bytes mean is the loader's affair.

_data_store     `DataStore`, the user's settings, and one cache per reader and settings
_cache          fetching and serving one reader's records
_preload        reading everything before the first batch
_ownership      which samples are a rank's own; _filling reads each of them once
_shelves        finding a rank's records; _tiers has their memory and disk, and _files the nameless files
_scattered      many reads of such a file in one compiled call
_overflow       what to do when the samples do not fit in memory
_passes         gathering the rows of coming steps, a chunk at a time; _stretches holds those rows
_amplification  counting what is decoded in vain
_lasting        a source that keeps its records for later launches: _logs are its files, in a _cache_folder
_records        records in a packed buffer, and the source that they come from
"""
