"""Zarr v2 and v3 arrays and groups.

_open     from a path or URL to a reader
_storage  where the keys are: a folder or a zip file; _remote adds object stores and web servers
_nodes    the metadata of arrays and groups
_xarray   where xarray keeps dimensions and fill values
_array    reading chunks. Only this imports zarr-python, and only once an array is opened.
_forks    what a forked child does without TensorStore
_watch    whether the chunks that were read are still those of the store that was opened
"""

from ._open import is_zarr, open_zarr, open_zarr_url

__all__ = ["is_zarr", "open_zarr", "open_zarr_url"]
