"""Where bytes live.

_checkpoints/   Zarr checkpoints, which the trainer saves and loads
"""

__all__: list[str] = []
